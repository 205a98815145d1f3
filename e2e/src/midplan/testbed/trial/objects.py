"""Records the objects at the end of a step, in a form that can be compared and holds no secret."""

import base64
import hmac
import json
import re
import secrets
from collections.abc import Iterator
from typing import Any, Self

from midplan.cluster.discovery import APIResource
from midplan.kube import ApiError, Json, Resource, Selection
from midplan.testbed.history.entries import SeenObject
from midplan.testbed.history.steps import KEEP_PODS_RUNNING
from midplan.testbed.stage import Sandbox, together
from midplan.testbed.workload.objects import NAMESPACE

_NOT_STATE = ("Event", "Lease", "Endpoints", "EndpointSlice", "ControllerRevision")
"""These kinds follow from other objects, or only tell who is alive."""
_NOT_READABLE = (403, 404, 405)
_LONGEST_SHOWN = 60
_SHORTEST_SECRET = 4
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.:+Z-]*|\b[12]\d{9}(\d{3})*(\.\d+)?\b")
_DIGEST_KEY = secrets.token_bytes()
"""Only runs of one process are compared, so the key is not saved, and no digest can be guessed."""


class EndStates:
    def __init__(self, sandbox: Sandbox, kinds: list[Resource]) -> None:
        self._sandbox, self._kinds = sandbox, kinds
        self._older: set[str] = set()
        self._secrets: set[str] = set()
        """Every value that a Secret has held, since a copy of one may outlive it."""

    @classmethod
    async def starting_now(cls, sandbox: Sandbox, served: list[APIResource]) -> Self:
        """Of an object that is there already, only the name will be recorded."""
        kinds = (e.resource for e in served if e.namespaced and {"list", "create"} <= set(e.verbs))
        states = cls(sandbox, [kind for kind in kinds if kind.kind not in _NOT_STATE])
        states._older = set(await states._list())
        return states

    async def look(self) -> list[SeenObject]:
        found = await self._list()
        for secret in (each for each in found.values() if each["kind"] == "Secret"):
            texts = (_decoded(value).strip() for value in (secret.get("data") or {}).values())
            self._secrets |= {text for text in texts if len(text) >= _SHORTEST_SECRET}
        seen = (self._seen(each) for each in found.values() if self._is_state(each, found))
        return sorted(seen, key=lambda each: (each.kind, each.name))

    def redact(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "[secret]")
        return text

    async def _list(self) -> dict[str, Json]:
        """Returns, by UID, the objects of the trial's namespace and the workers outside it."""
        sandbox = self._sandbox

        async def of_kind(kind: Resource) -> list[Json]:
            try:
                listing = await sandbox.kube.list(kind, Selection(sandbox.namespace))
            except ApiError as error:
                if error.status not in _NOT_READABLE:
                    raise
                return []
            return [each | {"kind": kind.kind} for each in listing.items]

        outside = [pod for pod in sandbox.workers() if pod.key.namespace != sandbox.namespace]
        lists = await together(*map(of_kind, self._kinds))
        lists.append([pod.wire() | {"kind": "Pod"} for pod in outside])
        return {each["metadata"]["uid"]: each for objects in lists for each in objects}

    def _is_state(self, one: Json, found: dict[str, Json]) -> bool:
        """Leaves out what Kubernetes keeps by itself, and what it is about to remove."""
        owners = {owner["kind"] for owner in one["metadata"].get("ownerReferences") or ()}
        managed = owners & {*KEEP_PODS_RUNNING} or ("Job" in owners and _has_finished(one))
        if (one["kind"] == "Pod" and managed) or (one["kind"] == "ReplicaSet" and owners):
            return False
        return not self._is_doomed(one, found, set())

    def _is_doomed(self, one: Json, found: dict[str, Json], below: set[str]) -> bool:
        """The garbage collector can be half a minute late for a new kind, so it is not waited for.

        Nor is a pod's end, which a lost node never confirms.
        """
        metadata = one["metadata"]
        if metadata.get("deletionTimestamp"):
            return one["kind"] == "Pod" and not (_has_finished(one) and metadata.get("finalizers"))
        if metadata["uid"] in below:
            return False
        owners, listed = metadata.get("ownerReferences"), {kind.kind for kind in self._kinds}
        here = metadata["namespace"] == self._sandbox.namespace
        return bool(here and owners) and all(
            self._is_doomed(found[owner["uid"]], found, below | {metadata["uid"]})
            if owner["uid"] in found
            else owner["kind"] in listed
            for owner in owners
        )

    def _seen(self, one: Json) -> SeenObject:
        metadata, kind, namespace = one["metadata"], one["kind"], self._sandbox.namespace
        body = {key: one[key] for key in one.keys() - {"apiVersion", "kind", "metadata"}}
        if kind in ("Pod", "Job"):  # A second attempt differs in where it runs, or in its number.
            body = {"status": {"phase": one["status"].get("phase", "")}}
        fields = {}
        for path, value in sorted(_leaves(body, ""), key=lambda leaf: leaf[0]):
            text = value if isinstance(value, str) else json.dumps(value)
            if kind == "Secret" and path.startswith("data."):
                text = _decoded(text)
            public = kind == "ConfigMap" or path.startswith("status.") or not isinstance(value, str)
            shown = public and len(text) <= _LONGEST_SHOWN and self.redact(text) == text
            text = _TIME.sub("TIME", text.replace(namespace, NAMESPACE))
            fields[path.replace(namespace, NAMESPACE)] = text if shown else _digest(text)
        return SeenObject(
            kind=kind,
            name=metadata["name"].replace(namespace, NAMESPACE),
            owner=next((owner["kind"] for owner in metadata.get("ownerReferences") or ()), ""),
            labels=sorted(metadata.get("labels") or ()),
            fields=None if metadata["uid"] in self._older else fields,
        )


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            name = str(key).replace(".", "\\.")
            yield from _leaves(part, f"{path}.{name}" if path else name)
    else:
        yield path, value


def _has_finished(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _decoded(data: str) -> str:
    return base64.b64decode(data).decode(errors="backslashreplace")


def _digest(text: str) -> str:
    return "#" + hmac.new(_DIGEST_KEY, text.encode(errors="replace"), "sha256").hexdigest()[:10]
