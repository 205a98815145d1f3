"""A Kubernetes API client with typed errors, deadlines, retries and watches.

No other package of midplan imports the `kubernetes` library.
"""

from midplan.kube import resources
from midplan.kube.client import Client, Listing, connect
from midplan.kube.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    Expired,
    NotFound,
    Unavailable,
)
from midplan.kube.models import Meta, Model, Node, Object, Pod
from midplan.kube.resources import Json, Key, Resource, Selection

__all__ = [
    "AlreadyExists",
    "ApiError",
    "Client",
    "Conflict",
    "Expired",
    "Json",
    "Key",
    "Listing",
    "Meta",
    "Model",
    "Node",
    "NotFound",
    "Object",
    "Pod",
    "Resource",
    "Selection",
    "Unavailable",
    "connect",
    "resources",
]
