"""The node agent: the local cluster's stand-in for a kubelet and a container runtime."""
