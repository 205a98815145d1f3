"""The verbs of the Kubernetes API. Each retries transient failures until its deadline.

A write that was reported as failed may still commit. So `create` names its object before the first
attempt, and a late `update` or `patch` is harmless as long as it carries the resourceVersion.
"""

import asyncio
import json
import random
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import aiohttp

from midplan.kube.credentials import CredentialSource
from midplan.kube.errors import (
    AlreadyExists,
    ApiError,
    NotFound,
    Unavailable,
    Unreachable,
    error_from,
)
from midplan.kube.resources import EVERYTHING, Json, Key, Resource, Selection
from midplan.kube.transport import Request, Transport, read_lines

PAGE_SIZE = 500


@dataclass(frozen=True)
class Listing:
    items: list[Json]
    resource_version: str


@dataclass(frozen=True)
class Client:
    """`connect` makes a client. `timeout` is the deadline of each call, with its retries."""

    transport: Transport
    timeout: float = 30.0
    before_write: Callable[[], None] = lambda: None
    rng: random.Random = field(default_factory=random.Random)

    def guarded(self, check: Callable[[], None]) -> Self:
        """Returns a client that calls `check` before each attempt at a write. `check` may raise."""
        return replace(self, before_write=check)

    async def get(self, resource: Resource, key: Key) -> Json:
        return await self.request(Request("GET", _path(resource, key)))

    async def find(self, resource: Resource, key: Key) -> Json | None:
        try:
            return await self.get(resource, key)
        except NotFound:
            return None

    async def pages(
        self, resource: Resource, selection: Selection = EVERYTHING
    ) -> AsyncIterator[Listing]:
        """Yields one consistent list, page by page. Each page has a deadline of its own."""
        path, accept = resource.path(selection.namespace), _accept(selection, "List")
        query = selection.query() | {"limit": str(PAGE_SIZE)}
        while True:
            page = await self.request(Request("GET", path, query, accept=accept))
            yield Listing(page.get("items") or [], page["metadata"]["resourceVersion"])
            if not (token := page["metadata"].get("continue")):
                return
            query = query | {"continue": token}

    async def list(self, resource: Resource, selection: Selection = EVERYTHING) -> Listing:
        pages = [page async for page in self.pages(resource, selection)]
        return Listing([item for page in pages for item in page.items], pages[0].resource_version)

    async def watch(
        self, resource: Resource, selection: Selection, resource_version: str, seconds: int = 60
    ) -> AsyncGenerator[tuple[str, Json]]:
        """Yields ("OPENED", {}), and then each event as (type, object). A watch is not retried.

        The server is asked to end the watch after `seconds`, so a longer silence means that the
        connection is dead.
        """
        query = selection.query() | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": resource_version,
            "timeoutSeconds": str(seconds),
        }
        request = Request(
            "GET", resource.path(selection.namespace), query, accept=_accept(selection)
        )
        async with self.transport.open(request, seconds + self.timeout / 2) as response:
            yield "OPENED", {}
            async for line in read_lines(response.content):
                event = _parse(line)
                if event["type"] == "ERROR":
                    raise error_from(event["object"].get("code", 500), event["object"])
                yield event["type"], event["object"]

    async def create(self, resource: Resource, body: Json) -> Json:
        """Returns the new object, even if an attempt that seemed to fail had created it."""
        metadata = body["metadata"]
        if "name" not in metadata:  # The server would generate another name for each attempt.
            metadata = metadata | {"name": metadata["generateName"][:55] + secrets.token_hex(4)}
        body = _with_type_meta(resource, body) | {"metadata": metadata}
        key, failures = Key.of(body), list[ApiError]()
        try:
            request = Request("POST", resource.path(key.namespace), body=body)
            return await self.request(request, failures.append)
        except AlreadyExists:
            if not any(map(_may_have_committed, failures)):
                raise
            return await self.get(resource, key)

    async def update(self, resource: Resource, body: Json, subresource: str = "") -> Json:
        path = _path(resource, Key.of(body), subresource)
        return await self.request(Request("PUT", path, body=_with_type_meta(resource, body)))

    async def patch(
        self, resource: Resource, key: Key, patch: Json | Sequence[Json], subresource: str = ""
    ) -> Json:
        """A dict is a merge patch, and a list is a JSON Patch."""
        kind = "merge" if isinstance(patch, dict) else "json"
        path = _path(resource, key, subresource)
        return await self.request(
            Request("PATCH", path, {}, patch, f"application/{kind}-patch+json")
        )

    async def apply(self, resource: Resource, body: Json, manager: str = "midplan") -> Json:
        """Does a server-side apply, which takes over any field that another manager owns."""
        query = {"fieldManager": manager, "force": "true"}
        path, body = _path(resource, Key.of(body)), _with_type_meta(resource, body)
        return await self.request(
            Request("PATCH", path, query, body, "application/apply-patch+yaml")
        )

    async def delete(
        self,
        resource: Resource,
        key: Key,
        *,
        uid: str | None = None,
        grace: int | None = None,
        version: str | None = None,
    ) -> bool:
        """Returns False if the object was already gone.

        Raises Conflict if `uid` or `version` is given, and the object has a different one.
        """
        options: Json = {"propagationPolicy": "Background", "gracePeriodSeconds": grace}
        preconditions = {"uid": uid, "resourceVersion": version}
        if uid or version:
            options["preconditions"] = {name: v for name, v in preconditions.items() if v}
        try:
            await self.request(Request("DELETE", _path(resource, key), body=options))
        except NotFound:
            return False
        return True

    async def delete_collection(self, resource: Resource, selection: Selection) -> None:
        """Deletes the objects that match.

        A request that timed out can commit later, and then deletes whatever matches at that time.
        So the selection must not match any object that may be created afterwards.
        """
        await self.request(Request("DELETE", resource.path(selection.namespace), selection.query()))

    async def read_text(self, path: str, **query: str) -> str:
        """Gets a response that is not JSON, such as a pod's log."""
        body = await self._send(Request("GET", path, query, accept="*/*"), bytes, lambda _: None)
        return str(body.decode(errors="replace"))

    async def request(
        self, request: Request, on_retry: Callable[[ApiError], None] = lambda _: None
    ) -> Json:
        """Sends a request that no other method covers, such as an eviction."""
        reply: Json = await self._send(request, _parse, on_retry)
        return reply

    async def _send(
        self, request: Request, parse: Callable[[bytes], Any], on_retry: Callable[[ApiError], None]
    ) -> Any:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.timeout
        attempts = 0
        reloaded_credentials = False
        while True:
            if request.method != "GET":
                self.before_write()
            try:
                # An attempt gets at most half of the time, so that one dead connection leaves time
                # to try another.
                timeout = min(deadline - clock(), self.timeout / 2)
                return parse(await self._attempt(request, timeout))
            except ApiError as error:
                if error.status == 401 and not reloaded_credentials:
                    # The token may have been rotated. The next attempt loads it again.
                    reloaded_credentials = True
                elif not isinstance(error, Unavailable):
                    raise
                backoff = self.rng.uniform(0.5, 1) * 0.1 * 2 ** min(attempts, 5)
                pause = error.retry_after + backoff
                if clock() + pause >= deadline:
                    raise
                on_retry(error)
            attempts += 1
            await asyncio.sleep(pause)

    async def _attempt(self, request: Request, timeout: float) -> bytes:
        # The server is told the timeout too, so that it does not commit long after we give up.
        query = {**request.query, "timeout": f"{max(1, round(timeout * 1000))}ms"}
        try:
            async with (
                asyncio.timeout(timeout),
                self.transport.open(replace(request, query=query), timeout) as response,
            ):
                return await response.read()
        except TimeoutError:
            cause = f"{request.method} {request.path}: no answer in {timeout:.3g}s"
            raise Unavailable(0, cause) from None


@asynccontextmanager
async def connect(
    kubeconfig: Path | None = None, context: str | None = None, *, timeout: float = 30.0
) -> AsyncIterator[Client]:
    """Yields a client that uses `kubeconfig`, or $KUBECONFIG, or the pod's service account."""
    # The pool has no limit, because watches keep their connections and would starve other calls.
    async with (
        aclosing(CredentialSource(kubeconfig, context)) as credentials,
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"User-Agent": "midplan"},
            skip_auto_headers=["Accept-Encoding"],
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as session,
    ):
        await credentials.get()
        yield Client(Transport(session, credentials), timeout)


def _path(resource: Resource, key: Key, subresource: str = "") -> str:
    # An empty name addresses the whole collection, and the server decodes an escaped slash.
    if key.name in ("", ".", "..") or "/" in key.name or "/" in key.namespace:
        raise NotFound(404, f"no {resource.kind} can be named {str(key)[:300]!r}")
    return resource.path(*key, subresource)


def _may_have_committed(error: ApiError) -> bool:
    never_processed = isinstance(error, Unreachable) or error.status == 429
    return isinstance(error, Unavailable) and not never_processed


def _with_type_meta(resource: Resource, body: Json) -> Json:
    return {"apiVersion": resource.api_version, "kind": resource.kind} | body


def _accept(selection: Selection, suffix: str = "") -> str:
    if selection.metadata_only:
        return f"application/json;as=PartialObjectMetadata{suffix};g=meta.k8s.io;v=v1"
    return "application/json"


def _parse(body: bytes) -> Json:
    try:
        parsed: Json = json.loads(body)
    except ValueError:
        raise Unavailable(0, "the API server's answer was not JSON") from None
    return parsed
