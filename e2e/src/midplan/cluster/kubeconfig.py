"""The shape of a kubeconfig with one context."""

from collections.abc import Mapping

import yaml

CONTEXT = "midplan-local"


def render_kubeconfig(cluster: Mapping[str, str], user: Mapping[str, str], namespace: str) -> str:
    name = CONTEXT
    context = {"cluster": name, "user": name, "namespace": namespace}
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": dict(cluster)}],
            "users": [{"name": name, "user": dict(user)}],
            "contexts": [{"name": name, "context": context}],
            "current-context": name,
        }
    )
