"""Finds out what a write would change, before it is applied.

The API server is asked, by a dry run of the same bytes. So the answer is the same for an update, a
patch of any type and an apply, in JSON or in protobuf, and midplan decodes none of them.
"""

import asyncio
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from midplan.chaos.api_proxy.calls import Call
from midplan.chaos.api_proxy.server import Send
from midplan.chaos.api_proxy.upstream import end_to_end
from midplan.chaos.points import ANNOTATIONS, WRITE_VERBS, Write
from midplan.kube import ApiError, Client, Json
from midplan.kube.transport import Request

NO_CHANGE = "writes that change nothing, or are refused"
_NOT_STATE = {"leases": "Leases", "events": "Events"}
_KEPT_BY_SERVER = ("resourceVersion", "generation", "managedFields")
_STATE_KEY = re.compile(r"phase|stat(e|us)|reason|stage|step", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z]{1,40}")
_LOOKS = 3

Path = tuple[str, ...]


async def preview(call: Call, send: Send, kube: Client) -> Write | None:
    """Returns None if the call is no write. `kube` reads the object, which the caller may not."""
    verb, place = call.verb, call.place
    if verb not in WRITE_VERBS or not place.resource:
        return None
    write = Write(verb, place.resource, place.name, place.subresource)
    if call.built_in and place.resource in _NOT_STATE:
        return replace(write, left_out=_NOT_STATE[place.resource])
    only_asks = place.resource.endswith("reviews") or place.subresource == "token"
    if "dryRun" in call.query or (call.built_in and only_asks):
        return replace(write, left_out=NO_CHANGE)
    if verb == "create" and place.subresource:
        return write
    if verb in ("update", "patch"):
        changes = await _changes(call, send, kube)
        guarded = verb == "update" or b"resourceVersion" in call.content
        write = replace(write, changes=changes, guarded=guarded)
        return write if changes else replace(write, left_out=NO_CHANGE)
    if verb == "create":
        made = await _dry_run(call, send)
        metadata = (made or _as_json(call.content)).get("metadata") or {}
        generated = metadata.get("generateName")
        write = replace(write, name=f"{generated}*" if generated else str(metadata.get("name", "")))
        return write if made else replace(write, left_out=NO_CHANGE)
    # A delete is never tried, because the server ignores dryRun in the query if there is a body.
    found = await _read(call, kube)
    doomed = found.get("items", [found] if found else [])
    if all(each["metadata"].get("deletionTimestamp") for each in doomed or ()):
        return replace(write, left_out=NO_CHANGE)
    return write


async def _changes(call: Call, send: Send, kube: Client) -> tuple[str, ...]:
    for _ in range(_LOOKS):  # Another's write between the two would be taken for this one's.
        before, after = await asyncio.gather(_read(call, kube), _dry_run(call, send))
        if not (before and after):
            return ("created",) if after else ()
        if len({each["metadata"].get("resourceVersion") for each in (before, after)}) == 1:
            break
    return changes_between(before, after)


def changes_between(before: Json, after: Json) -> tuple[str, ...]:
    """Names what differs, the most telling first. No value is kept but a word such as a phase."""
    old, new = dict(_leaves(before, ())), dict(_leaves(after, ()))
    secret = after.get("kind") == "Secret"
    names = {
        _name(path, old.get(path), new.get(path), secret)
        for path in old | new
        if old.get(path) != new.get(path)
        and not (path[0] == "metadata" and path[1] in _KEPT_BY_SERVER)
    }
    return tuple(sorted(names, key=_rank))


def _rank(name: str) -> tuple[object, ...]:
    return "=" not in name, "." in name, name == ANNOTATIONS, name


def _name(path: Path, old: Any, new: Any, secret: bool) -> str:
    if path == ("metadata", "finalizers"):
        return "+finalizer" if len(new or ()) > len(old or ()) else "-finalizer"
    if path[0] == "metadata":
        return path[1]
    if secret:
        return path[0]
    name = ".".join(path[:2])
    if isinstance(new, str) and _STATE_KEY.search(path[-1]) and _WORD.fullmatch(new):
        short = [key for key in path if key not in ("status", "conditions")]
        name = f"{'.'.join(short) or 'status'}={new}"
    return re.sub(r"[^\w.=-]", "_", name, flags=re.ASCII)[:100]


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if path[-1:] == ("conditions",) and isinstance(value, list):
        value = {str(each.get("type")): each for each in value if isinstance(each, dict)}
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(part, (*path, key))
    else:
        yield path, value


async def _dry_run(call: Call, send: Send) -> Json:
    """Returns the object as the write would leave it, or {} if the write would be refused."""
    headers = end_to_end(call.headers)
    headers.update({"Accept": "application/json", "Accept-Encoding": "identity"})
    target = f"{call.target}{'&' if '?' in call.target else '?'}dryRun=All"
    reply = await send(replace(call, target=target, headers=headers))
    return _as_json(reply.content) if reply.status < 300 else {}


async def _read(call: Call, kube: Client) -> Json:
    selectors = {name: text for name, text in call.query.items() if name.endswith("Selector")}
    try:
        return await kube.request(Request("GET", call.target.partition("?")[0], selectors))
    except ApiError:
        return {}


def _as_json(content: bytes) -> Json:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):
        return {}
