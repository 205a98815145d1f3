"""This package defines what an experiment records, and judges it. It needs no cluster."""
