"""The Terraform reconciler. Start reading at `reconciler.TerraformReconciler.reconcile`."""
