"""The shape of a service config, and a reader that respells one so that every client takes it.

A client skips a key that it does not know, and rejects the whole config over a value that it does
not like. grpc-go is the laxer about letter case and durations, and gRPC core about quoted numbers.
"""

import json
import math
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
from midplan.lint.findings import Client, Finding, Kind

MAX_ATTEMPTS = 5
_MAX_SECONDS = 315_576_000_000
_MAX_BYTES = 2**32 - 1
_MILLISECOND = Decimal("0.001")
_CODES = {code.value[0]: code.name for code in grpc.StatusCode}


@dataclass(frozen=True)
class Object:
    fields: dict[str, "Shape"]
    # Keys that gRPC insists on, each with the value that a repair gives it.
    required: dict[str, Any] = field(default_factory=dict)
    # Keys that other implementations act on.
    unsupported: tuple[str, ...] = ()

    def meant(self, written: str) -> str | None:
        """The key that `written` spells in any letter case, or nearly spells."""
        folded = {key.casefold(): key for key in self.fields}
        close = get_close_matches(written[:200].casefold(), folded, n=1, cutoff=0.8)
        return folded[close[0]] if close else None


@dataclass(frozen=True)
class Array:
    item: "Shape"


@dataclass(frozen=True)
class Nearest:
    """The value that every client takes, in place of a right one that gRPC core cannot hold."""

    value: Any
    reason: str


# A function returns the value as every client spells it, or raises ValueError with the fix.
Shape = Object | Array | Callable[[Any], Any]


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError("Write a name")
    return value


def _boolean(value: Any) -> bool:
    if str(value).casefold() not in ("true", "false"):
        raise ValueError("Write true or false")
    return str(value).casefold() == "true"


def _seconds(value: Any) -> Decimal:
    text = value if isinstance(value, str) else ""
    if re.fullmatch(r"\+?([0-9]{1,12}(\.[0-9]{0,9})?|\.[0-9]{1,9})s", text):
        return Decimal(text[:-1])
    try:
        return Decimal(str(parse_duration(text)))
    except ValueError:
        return Decimal(0)


def _duration(value: Any) -> str:
    seconds = _seconds(value)
    if seconds > _MAX_SECONDS:
        raise ValueError(f"Write a time of {_MAX_SECONDS}s or less")
    if seconds < _MILLISECOND:
        raise ValueError('Write a time of 0.001s or more, such as "0.1s" or "600s"')
    portable = re.fullmatch(r"[0-9]+(\.[0-9]{1,9})?s", value)
    return str(value) if portable else f"{seconds.normalize():f}s"


def _timeout(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"0+(\.0{1,9})?s", value):
        raise ValueError(
            "gRPC core takes it for no timeout, and grpc-go ends every call at once. "
            'Write a time such as "600s"'
        )
    return _duration(value)


def _backoff(value: Any) -> str | Nearest:
    if 0 < _seconds(value) < _MILLISECOND:
        return Nearest("0.001s", "gRPC core counts in whole milliseconds")
    return _duration(value)


def _number(value: Any) -> int | float:
    """The number in `value`, quoted or not. Anything else is NaN, which is in no range."""
    text = str(value).strip()
    if re.fullmatch(r"\+?[0-9]{1,19}", text):
        return int(text)
    if re.fullmatch(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        return float(text)
    return math.nan


def _whole(value: Any, low: int, high: int) -> int:
    number = _number(value)
    if not low <= number <= high or number % 1:
        raise ValueError(f"Write a whole number from {low} to {high}")
    return int(number)


def _attempts(value: Any) -> int:
    return _whole(value, 1, 2**31 - 1)


def _size(value: Any) -> int | Nearest:
    if _MAX_BYTES < _number(value) < 2**63:
        return Nearest(_MAX_BYTES, "gRPC core holds a message's size in 32 bits")
    return _whole(value, 0, _MAX_BYTES)


def _multiplier(value: Any) -> float:
    # gRPC core holds it in a 32-bit float.
    if not 1e-37 <= (number := _number(value)) <= 1e38:
        raise ValueError("Write a number above 0, such as 2")
    return number


def _max_tokens(value: Any) -> int | Nearest:
    if not 0 < (number := _number(value)) <= 1000:
        raise ValueError("Write a number above 0, up to 1000")
    if number % 1:
        reason = "The schema in gRFC A6 allows a fraction, but gRPC core reads only whole numbers"
        return Nearest(math.ceil(number), reason)
    return int(number)


def _token_ratio(value: Any) -> float:
    # gRPC core holds thousandths in a 32-bit integer.
    if not 0.001 <= (number := _number(value)) <= 1_000_000:
        raise ValueError("Write a number from 0.001 to 1000000")
    return number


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
        "maxAttempts": _attempts,
        "initialBackoff": _backoff,
        "maxBackoff": _backoff,
        "backoffMultiplier": _multiplier,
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
        "timeout": _timeout,
        "maxRequestMessageBytes": _size,
        "maxResponseMessageBytes": _size,
        "retryPolicy": _RETRY_POLICY,
    },
    unsupported=("hedgingPolicy",),
)
SERVICE_CONFIG = Object(
    {
        "methodConfig": Array(_METHOD_CONFIG),
        "retryThrottling": Object(
            {"maxTokens": _max_tokens, "tokenRatio": _token_ratio},
            required={"maxTokens": 10, "tokenRatio": 0.1},
        ),
        "healthCheckConfig": Object({"serviceName": _text}),
        "loadBalancingPolicy": _opaque,
        "loadBalancingConfig": _opaque,
        "connectionScaling": _opaque,
    }
)


def respell(raw: Any) -> tuple[dict[str, Any], list[Finding]]:
    """A copy of `raw` in every client's spelling, and what had to change.

    An array item beyond repair becomes None, so that later findings keep the file's indices.
    """
    reader = _Reader(has_entries=isinstance(raw, dict) and "methodconfig" in map(_fold, raw))
    return reader.read(raw, SERVICE_CONFIG, ()) or {}, reader.findings


class _Reader:
    def __init__(self, *, has_entries: bool) -> None:
        # grpc-go checks retryThrottling only beside a methodConfig, so a sample keeps that too.
        self._base: dict[str, Any] = {"methodConfig": []} if has_entries else {}
        self.findings: list[Finding] = []

    def read(self, value: Any, shape: Shape, path: KeyPath) -> Any:
        try:
            if isinstance(shape, Object):
                return self._object(value, shape, path)
            if isinstance(shape, Array):
                return self._array(value, shape, path)
            spelt = shape(value)
        except ValueError as fix:
            self._report_value(
                Kind.INVALID, path, value, f"{_show(value)} is not valid here. {fix}."
            )
            return None
        if isinstance(spelt, Nearest):
            message = f"{spelt.reason}. Write {_show(spelt.value)}, not {_show(value)}."
            self._report_value(Kind.CLIENTS_DIFFER, path, value, message)
            return spelt.value
        if spelt != value or type(spelt) is not type(value):
            message = f"Write {_show(spelt)}, not {_show(value)}."
            self._report_value(Kind.SPELLING, path, value, message)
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
            # Both clients take null for an absent key, except that gRPC core rejects these two.
            if item is None and key == "loadBalancingConfig":
                self._report_value(Kind.SPELLING, (str(written),), None, "Remove this empty key.")
            if key is None or (item is None and key != "methodConfig"):
                continue
            if key in spelt:
                message = f"{key} is given twice. grpc-go reads both, and gRPC core only {key}."
                self._report(Kind.INVALID, (*path, str(written)), message)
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
            message = f"Only Go reads the key {written}. Write {key}."
            self.findings.append(Finding(Kind.SPELLING, path, message, harmless_in=Client.GO))
            return key
        if written.casefold() in map(str.casefold, shape.unsupported):
            message = f"gRPC core and grpc-go both ignore {written}. Remove it."
            self._report(Kind.IGNORED_KEY, path, message)
            return None
        hint = suggest(written, shape.fields)
        self._report(Kind.IGNORED_KEY, path, f"gRPC ignores the key {written[:80]}. {hint}")
        return shape.meant(written)

    def _report(self, kind: Kind, path: KeyPath, message: str) -> None:
        self.findings.append(Finding(kind, path, message))

    def _report_value(self, kind: Kind, path: KeyPath, value: Any, message: str) -> None:
        sample = self._base | _sample(value, SERVICE_CONFIG, path) if path else None
        self.findings.append(Finding(kind, path, message, sample))


def _sample(value: Any, shape: Shape, path: KeyPath) -> Any:
    """The least that `shape` can be with `value` at `path`, and nothing else wrong."""
    if not path:
        return value
    if isinstance(shape, Array):
        return [_sample(value, shape.item, path[1:])]
    assert isinstance(shape, Object)
    # The path has the file's own spelling of each key.
    key = shape.meant(str(path[0]))
    assert key is not None
    # A method needs its service, and grpc-go does not check an entry that has no name.
    naming = {"name": [{}], "service": "a.Service"}
    context = {other: item for other, item in naming.items() if other in shape.fields}
    return context | shape.required | {key: _sample(value, shape.fields[key], path[1:])}


def _fold(key: Any) -> str:
    return str(key).casefold()


def _show(value: Any) -> str:
    return json.dumps(value, default=str, skipkeys=True)[:60]
