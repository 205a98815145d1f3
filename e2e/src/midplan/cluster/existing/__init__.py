"""Someone's real cluster, named by a kube context."""

from midplan.cluster.existing.cluster import ExistingCluster, existing_cluster

__all__ = ["ExistingCluster", "existing_cluster"]
