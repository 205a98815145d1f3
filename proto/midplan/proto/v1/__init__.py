"""Stubs generated from runner.proto by `make proto`."""
