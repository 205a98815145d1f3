"""Reads a state file: which state it is, and what its resources hold."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from midplan.proto.v1.runner_pb2 import State
from midplan.runner import exact_json
from midplan.runner.plan import Json
from midplan.runner.redaction import secrets_in_value

_SHORTEST_VALUE = 4


def describe(state: Json, module: Path) -> State:
    return State(
        lineage=state.get("lineage", ""),
        serial=int(state["serial"].text) if "serial" in state else 0,
        has_resources=any(instances(state)),
        secret=_secret_of(module),
    )


def instances(state: Json) -> Iterator[tuple[str, Json]]:
    """Yields the address and the attributes of each managed resource."""
    for resource in state.get("resources") or ():
        if resource["mode"] == "managed":
            names = resource.get("module"), resource["type"], resource["name"]
            address = ".".join(filter(None, names))
            for instance in resource["instances"]:
                key = instance.get("index_key")
                index = "" if key is None else f"[{exact_json.dumps(key)}]"
                yield address + index, instance.get("attributes") or {}


def old_values(state: Json) -> Callable[[str], list[str]]:
    """Returns a function that lists what the resource at an address holds, apart from its ID."""
    by_address = cache(lambda: dict(instances(state)))

    def values(address: str) -> list[str]:
        held = secrets_in_value(by_address().get(address, {}) | {"id": None})
        return [value for value in held if len(value) >= _SHORTEST_VALUE]

    return values


def _secret_of(module: Path) -> str:
    """Reads the settings that `tofu init` ended up with, however they were given."""
    data, workspace = module / ".terraform", "default"
    with suppress(FileNotFoundError):
        workspace = (data / "environment").read_text().strip()
    with suppress(FileNotFoundError):
        backend = json.loads((data / "terraform.tfstate").read_bytes()).get("backend") or {}
        if backend.get("type") == "kubernetes":
            config = backend["config"]
            namespace = config["namespace"] or "default"
            return f"{namespace}/tfstate-{workspace}-{config['secret_suffix']}"
    return ""
