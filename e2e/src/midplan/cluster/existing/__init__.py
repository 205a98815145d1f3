"""The back end for a user's own cluster, which a kube context names."""

from midplan.cluster.existing.cluster import ExistingCluster, existing_cluster

__all__ = ["ExistingCluster", "existing_cluster"]
