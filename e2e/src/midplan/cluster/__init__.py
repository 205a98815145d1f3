"""Kubernetes clusters to run experiments on: one `interface`, and the back ends behind it."""
