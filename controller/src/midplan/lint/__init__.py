"""Checks the service configs and policies that users write. `midplan.link` does not need it."""
