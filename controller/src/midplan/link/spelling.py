"""The shape of a service config, and a reader that respells one as grpcio needs it.

grpcio skips a key that it does not know, and fails every call over a value that it does not like.
Go's gRPC is laxer about both letter case and numbers, so a config copied from Go meets each fate.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

import grpc

from midplan.base.documents import KeyPath
from midplan.base.durations import parse_duration
from midplan.base.errors import suggest
from midplan.link.findings import Finding, Kind

MAX_ATTEMPTS = 5
_CODES = {code.value[0]: code.name for code in grpc.StatusCode}


@dataclass(frozen=True)
class Object:
    fields: dict[str, "Shape"]
    # Keys that gRPC insists on, each with the value that a repair gives it.
    required: dict[str, Any] = field(default_factory=dict)
    # Keys that other implementations act on.
    unsupported: tuple[str, ...] = ()


@dataclass(frozen=True)
class Array:
    item: "Shape"


# A function returns the value as grpcio spells it, or raises ValueError with the fix.
Shape = Object | Array | Callable[[Any], Any]


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError("Write a name")
    return value


def _boolean(value: Any) -> bool:
    if str(value).casefold() not in ("true", "false"):
        raise ValueError("Write true or false")
    return str(value).casefold() == "true"


def _duration(value: Any) -> str:
    text = value if isinstance(value, str) else ""
    if re.fullmatch(r"\+?([0-9]{1,10}(\.[0-9]{0,9})?|\.[0-9]{1,9})s", text):
        seconds = Decimal(text[:-1])
    else:
        try:
            seconds = Decimal(str(parse_duration(text)))
        except ValueError:
            seconds = Decimal(0)
    if seconds < Decimal("0.001"):
        raise ValueError('Write a time of 0.001s or more, such as "0.1s" or "600s"')
    return text if re.fullmatch(r"[0-9]+(\.[0-9]{1,9})?s", text) else f"{seconds.normalize():f}s"


def _number(kind: type[int] | type[float], low: float, high: float) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        # Protobuf's JSON, and so grpcio, lets a number be quoted.
        plain = re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", str(value))
        if not plain or not low <= float(value) <= high or (kind is int and float(value) % 1):
            raise ValueError(f"Write a {'whole ' * (kind is int)}number from {low} to {high}")
        return int(float(value)) if kind is int and plain[1] else value

    return read


def _status_code(value: Any) -> str:
    name = _CODES.get(value, "") if type(value) is int else str(value).upper()
    if name not in _CODES.values():
        raise ValueError(f"It is not a status code. {suggest(name, _CODES.values())}"[:-1])
    return name


def _opaque(value: Any) -> Any:
    """For settings that have no bearing on a worker's death. grpcio alone judges them."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("Write only what JSON can hold") from None
    return value


_RETRY_POLICY = Object(
    {
        "maxAttempts": _number(int, 1, 2**31 - 1),
        "initialBackoff": _duration,
        "maxBackoff": _duration,
        "backoffMultiplier": _number(float, 0.001, 1_000_000),
        "retryableStatusCodes": Array(_status_code),
    },
    required={
        "maxAttempts": 4,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"],
    },
    unsupported=("perAttemptRecvTimeout",),
)
_METHOD_CONFIG = Object(
    {
        "name": Array(Object({"service": _text, "method": _text})),
        "waitForReady": _boolean,
        "timeout": _duration,
        "maxRequestMessageBytes": _number(int, 0, 2**32 - 1),
        "maxResponseMessageBytes": _number(int, 0, 2**32 - 1),
        "retryPolicy": _RETRY_POLICY,
    },
    unsupported=("hedgingPolicy",),
)
SERVICE_CONFIG = Object(
    {
        "methodConfig": Array(_METHOD_CONFIG),
        "retryThrottling": Object(
            {"maxTokens": _number(int, 1, 1000), "tokenRatio": _number(float, 0.001, 1000)},
            required={"maxTokens": 10, "tokenRatio": 0.1},
        ),
        "healthCheckConfig": Object({"serviceName": _text}),
        "loadBalancingPolicy": _opaque,
        "loadBalancingConfig": _opaque,
        "connectionScaling": _opaque,
    }
)


def respell(raw: Any) -> tuple[dict[str, Any], list[Finding]]:
    """A copy of `raw` in grpcio's spelling, and what had to change.

    An array item beyond repair becomes None, so that later findings keep the file's indices.
    """
    reader = _Reader()
    return reader.read(raw, SERVICE_CONFIG, ()) or {}, reader.findings


class _Reader:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def read(self, value: Any, shape: Shape, path: KeyPath) -> Any:
        try:
            if isinstance(shape, Object):
                return self._object(value, shape, path)
            if isinstance(shape, Array):
                return self._array(value, shape, path)
            spelt = shape(value)
        except ValueError as fix:
            self._report(Kind.INVALID, path, f"{_show(value)} is not valid here. {fix}.")
            return None
        if spelt != value or type(spelt) is not type(value):
            message = f"Python's gRPC rejects the spelling {_show(value)}. Write {_show(spelt)}."
            self._report(Kind.SPELLING, path, message)
        return spelt

    def _array(self, value: Any, shape: Array, path: KeyPath) -> list[Any]:
        if not isinstance(value, list):
            raise ValueError("Write a list, in [ ]")
        return [self.read(item, shape.item, (*path, i)) for i, item in enumerate(value)]

    def _object(self, value: Any, shape: Object, path: KeyPath) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError("Write an object, in { }")
        spelt: dict[str, Any] = {}
        for written, item in value.items():
            key = self._key(str(written), shape, path)
            # gRPC takes null for an absent key, except for this one.
            if key is None or (item is None and key != "methodConfig"):
                continue
            if key in spelt:
                self._report(Kind.INVALID, (*path, str(written)), f"{key} is given twice.")
            else:
                spelt[key] = self.read(item, shape.fields[key], (*path, str(written)))
        for key, default in shape.required.items():
            if spelt.get(key, []) == []:
                message = f"gRPC requires {key}. Add it, such as {_show(default)}."
                self._report(Kind.INVALID, path, message)
            given = spelt.get(key)
            spelt[key] = (
                list(filter(None, given)) if isinstance(given, list) else given
            ) or default
        return {key: item for key, item in spelt.items() if item is not None}

    def _key(self, written: str, shape: Object, parent: KeyPath) -> str | None:
        """The key that `written` was meant to be."""
        if written in shape.fields:
            return written
        path, folded = (*parent, written), {key.casefold(): key for key in shape.fields}
        if key := folded.get(written.casefold()):
            self._report(Kind.SPELLING, path, f"Only Go reads the key {written}. Write {key}.")
            return key
        if written.casefold() in map(str.casefold, shape.unsupported):
            self._report(Kind.IGNORED_KEY, path, f"Python's gRPC ignores {written}. Remove it.")
            return None
        hint = suggest(written, shape.fields)
        self._report(Kind.IGNORED_KEY, path, f"gRPC ignores the key {written[:80]}. {hint}")
        close = get_close_matches(written[:200].casefold(), folded, n=1, cutoff=0.8)
        return folded[close[0]] if close else None

    def _report(self, kind: Kind, path: KeyPath, message: str) -> None:
        self.findings.append(Finding(kind, path, message))


def _show(value: Any) -> str:
    return json.dumps(value, default=str, skipkeys=True)[:60]
