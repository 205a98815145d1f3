"""The reference controller: the Terraform reconciler, the janitor, and their wiring."""
