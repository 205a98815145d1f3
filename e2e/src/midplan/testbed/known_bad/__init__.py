"""Code that is wrong on purpose, for scenarios. Do not copy it."""
