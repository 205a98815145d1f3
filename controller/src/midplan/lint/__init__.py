"""Checks the service configs and policies that users write, in YAML, JSON or Go source."""
