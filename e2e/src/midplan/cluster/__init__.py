"""Kubernetes clusters to run experiments on: one interface, and the back ends behind it.

The names load on first use. The Kubernetes client takes a second to import, and the keeper,
`binaries` and `stop_cluster` have no use for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Cluster",
    "ExistingCluster",
    "LocalCluster",
    "SpareNode",
    "Unsupported",
    "existing_cluster",
    "kind_cluster",
    "local_cluster",
    "stop_cluster",
]

_HOMES = {
    "Cluster": "interface",
    "SpareNode": "interface",
    "Unsupported": "interface",
    "ExistingCluster": "existing",
    "existing_cluster": "existing",
    "kind_cluster": "kind.start",
    "LocalCluster": "local.cluster",
    "local_cluster": "local.start",
    "stop_cluster": "local.directory",
}

if TYPE_CHECKING:
    from midplan.cluster.existing import ExistingCluster, existing_cluster
    from midplan.cluster.interface import Cluster, SpareNode, Unsupported
    from midplan.cluster.kind.start import kind_cluster
    from midplan.cluster.local.cluster import LocalCluster
    from midplan.cluster.local.directory import stop_cluster
    from midplan.cluster.local.start import local_cluster
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
