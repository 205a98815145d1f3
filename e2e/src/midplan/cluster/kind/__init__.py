"""The kind back end: real kubelets, in containers of the user's Docker engine."""

NAME = "midplan"
"""The name of the kind cluster."""
