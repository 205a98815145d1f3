"""The Terraform resource: its spec, its status, and how the status changes and is written."""
