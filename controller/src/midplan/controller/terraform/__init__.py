"""The Terraform controller. Start reading at `Reconciler.reconcile` in reconciler.py."""
