"""A call to the API server, in the server's own terms, and the reply to one."""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

from midplan.kube import Json

_PATH = re.compile(
    r"/(?:api|apis/[^/]+)/[^/]+"
    r"(?:/namespaces/(?P<namespace>[^/]+)(?=/(?!status$|finalize$)[^/]))?"
    r"/(?P<resource>[^/]+)(?:/(?P<name>[^/]+)(?:/(?P<subresource>[^/]+).*)?)?/?"
)
_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_CONNECTIONS = ("exec", "attach", "portforward", "proxy")


class Place(NamedTuple):
    """Every part is empty for a path that names no resource, such as /version."""

    namespace: str = ""
    resource: str = ""
    name: str = ""
    subresource: str = ""


@dataclass(frozen=True, eq=False)
class Call:
    method: str
    path: str
    query: Mapping[str, str]
    target: str = field(repr=False)
    """The path and the query, as they were sent."""
    headers: Mapping[str, str] = field(repr=False)
    content: bytes = field(repr=False)

    @property
    def body(self) -> str:
        return self.content.decode(errors="replace")

    @property
    def accept(self) -> str:
        return self.headers.get("Accept", "")

    @property
    def watch(self) -> bool:
        return self.query.get("watch", "").lower() in ("true", "1")

    @cached_property
    def place(self) -> Place:
        found = _PATH.fullmatch(self.path)
        return Place(**found.groupdict("")) if found else Place()

    @property
    def built_in(self) -> bool:
        """Whether the API group is one of Kubernetes's own."""
        return bool(re.match(r"/api/|/apis/[^./]+(\.k8s\.io)?/", self.path))

    @property
    def verb(self) -> str:
        """The verb as RBAC has it, or `connect` for a call that goes on to a pod or a node."""
        if self.place.subresource in _CONNECTIONS:
            return "connect"
        if self.method == "DELETE" and not self.place.name:
            return "deletecollection"
        read = "watch" if self.watch else "get" if self.place.name else "list"
        return _VERBS.get(self.method, read)

    @property
    def token(self) -> str:
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""

    @cached_property
    def pod_uid(self) -> str:
        """The UID of the pod that the token is bound to. The API server checks the signature."""
        with suppress(ValueError, LookupError, TypeError):
            claims = json.loads(base64.urlsafe_b64decode(self.token.split(".")[1] + "=="))
            return str(claims["kubernetes.io"]["pod"]["uid"])
        return ""

    @property
    def from_go(self) -> bool:
        """client-go's user agent can be changed, but Go's transport asks for gzip alone."""
        agent = self.headers.get("User-Agent", "")
        if re.search("okhttp|fabric8|java", agent, re.IGNORECASE):  # So does OkHttp.
            return False
        return ") kubernetes/" in agent or self.headers.get("Accept-Encoding") == "gzip"


@dataclass(frozen=True)
class Reply:
    status: int
    content: bytes = field(default=b"", repr=False)
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, status: int, document: Json, **headers: str) -> Self:
        content = json.dumps(document).encode() + b"\n"
        return cls(status, content, {"Content-Type": "application/json", **headers})


def status_object(code: int, reason: str, message: str) -> Json:
    kind = {"kind": "Status", "apiVersion": "v1", "status": "Failure"}
    return kind | {"code": code, "reason": reason, "message": message}


def failure(code: int, reason: str, message: str, **headers: str) -> Reply:
    return Reply.of(code, status_object(code, reason, message), **headers)


RESET = Reply(0)
"""The connection is reset, and nothing is answered."""
