"""The kind back end: real kubelets, in containers of the user's Docker engine.

`kind_cluster` is in `start`, and loads the Kubernetes client. Asking whether kind can be used
does not.
"""

from midplan.cluster.kind.tools import kind_unavailable

__all__ = ["kind_unavailable"]
