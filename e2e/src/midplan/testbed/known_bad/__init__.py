"""Code that is wrong on purpose, for scenarios and negative controls. Do not copy it."""
