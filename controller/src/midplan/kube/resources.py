"""Keys, resources and selectors, which address objects, and the built-in resources in use."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from urllib.parse import quote

Json = dict[str, Any]


class Key(NamedTuple):
    """The namespace is empty for a cluster-scoped object."""

    namespace: str
    name: str

    @classmethod
    def of(cls, raw: Json) -> Self:
        return cls(raw["metadata"].get("namespace", ""), raw["metadata"]["name"])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


@dataclass(frozen=True)
class Resource:
    api_version: str
    kind: str
    plural: str

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        parts = ["/apis" if "/" in self.api_version else "/api", self.api_version]
        if namespace:
            parts += ["namespaces", _segment(namespace)]
        parts += [self.plural, _segment(name), subresource]
        return "/".join(part for part in parts if part)


@dataclass(frozen=True)
class Selection:
    """Selects objects for a list or a watch. The default is every object, with every field."""

    namespace: str = ""
    labels: str = ""
    fields: str = ""
    metadata_only: bool = False

    def query(self) -> dict[str, str]:
        pairs = {"labelSelector": self.labels, "fieldSelector": self.fields}
        return {name: value for name, value in pairs.items() if value}


EVERYTHING = Selection()


def _segment(name: str) -> str:
    # Names come from users' specs, and must not be able to steer a request to another path.
    return quote(name, safe=":") if name.strip(".") else name.replace(".", "%2E")


CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps")
CRDS = Resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
EVENTS = Resource("v1", "Event", "events")
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases")
NAMESPACES = Resource("v1", "Namespace", "namespaces")
NODES = Resource("v1", "Node", "nodes")
PODS = Resource("v1", "Pod", "pods")
SECRETS = Resource("v1", "Secret", "secrets")
SERVICE_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts")
