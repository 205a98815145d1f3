"""Rewrites a service config so that it fits the schema, and reports each change.

A client skips a key that it does not know, and rejects the whole config over one bad value.
grpc-go is the laxer about letter case and durations, and gRPC core about quoted numbers.
"""

import operator
from copy import copy
from difflib import get_close_matches
from functools import reduce
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from midplan.base.documents import KeyPath
from midplan.base.errors import suggest
from midplan.lint import schema
from midplan.lint.findings import Client, Finding, Kind

# Where each kind of object stands in a config. The 0 stands for any index.
_MODELS: dict[KeyPath, type[schema.Model]] = {
    (): schema.ServiceConfig,
    ("methodConfig", 0): schema.MethodConfig,
    ("methodConfig", 0, "name", 0): schema.MethodName,
    ("methodConfig", 0, "retryPolicy"): schema.RetryPolicy,
    ("retryThrottling",): schema.RetryThrottling,
    ("healthCheckConfig",): schema.HealthCheckConfig,
}
# Keys that other implementations act on, each with a key that it belongs beside.
_UNSUPPORTED = {"hedgingpolicy": "retryPolicy", "perattemptrecvtimeout": "maxAttempts"}


def respell(raw: Any) -> tuple[dict[str, Any], list[Finding]]:
    """A copy of `raw` in every client's spelling, and what had to change.

    A list item beyond repair becomes None, so that later findings keep the file's indices.
    """
    if not isinstance(raw, dict):
        return {}, [Finding(Kind.INVALID, (), str(schema.invalid(raw, "Write an object, in { }.")))]
    keys = _KeySpeller()
    config, findings = keys.respell(raw, ()), keys.findings
    # grpc-go checks retryThrottling only beside a methodConfig, so a sample keeps that too.
    base: dict[str, Any] = {"methodConfig": []} if "methodConfig" in config else {}
    for error in _errors(config):
        path = error["loc"]
        if error["type"] in ("missing", "too_short"):
            example = schema.show(_required_at(path[:-1])[str(path[-1])])
            message = f"gRPC requires {path[-1]}. Add it, such as {example}."
            findings.append(Finding(Kind.INVALID, keys.as_written(path[:-1]), message))
            _correct(config, path, None)
        else:
            fault, sample = _fault(error), base | _sample(path, error["input"])
            findings.append(Finding(fault.kind, keys.as_written(path), str(fault), sample))
            _correct(config, path, fault.correction)
    for entry in filter(None, config.get("methodConfig", ())):
        if retry := entry.get("retryPolicy"):
            codes = list(filter(None, retry["retryableStatusCodes"]))
            retry["retryableStatusCodes"] = codes or ["UNAVAILABLE"]
    return config, findings


def _errors(config: dict[str, Any]) -> list[ErrorDetails]:
    try:
        schema.ServiceConfig.model_validate(config)
    except ValidationError as error:
        return error.errors()
    return []


def _fault(error: ErrorDetails) -> schema.BadValue:
    if error["type"] == "list_type":
        return schema.invalid(error["input"], "Write a list, in [ ].")
    if error["type"] == "model_type":
        return schema.invalid(error["input"], "Write an object, in { }.")
    fault: schema.BadValue = error["ctx"]["error"]
    return fault


def _correct(config: dict[str, Any], path: KeyPath, correction: Any) -> None:
    """Without a correction, a required key gets its example and any other key is removed."""
    parent, key = reduce(operator.getitem, path[:-1], config), path[-1]  # type: ignore[arg-type]
    if correction is not None or isinstance(key, int):
        parent[key] = correction  # type: ignore[index]
    elif key in (required := _required_at(path[:-1])):
        parent[key] = required[key]
    else:
        del parent[key]


def _sample(path: KeyPath, value: Any) -> Any:
    """The smallest config that has `value` at `path`, and nothing else wrong."""
    if not path:
        return value
    parent, key = path[:-1], path[-1]
    if isinstance(key, int):
        return _sample(parent, [value])
    # A method needs its service, and grpc-go does not check an entry that has no name.
    naming = {"name": [{}], "service": "a.Service"}
    context = {other: item for other, item in naming.items() if other in _fields_at(parent)}
    return _sample(parent, context | _required_at(parent) | {key: value})


def _fields_at(path: KeyPath) -> dict[str, FieldInfo]:
    """The keys of the object that belongs at `path`, or nothing if no object belongs there."""
    model = _MODELS.get(tuple(0 if isinstance(step, int) else step for step in path), schema.Model)
    return {str(field.alias): field for field in model.model_fields.values()}


def _required_at(path: KeyPath) -> dict[str, Any]:
    fields = _fields_at(path).items()
    return {key: copy(field.examples[0]) for key, field in fields if field.examples}


class _KeySpeller:
    """Gives each key the schema's spelling, since pydantic matches keys only exactly."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._written: dict[KeyPath, str] = {}

    def as_written(self, path: KeyPath) -> KeyPath:
        return tuple(self._written.get(path[: i + 1], step) for i, step in enumerate(path))

    def respell(self, value: Any, path: KeyPath) -> Any:
        """Returns a copy, because corrections are made in place and YAML aliases share values."""
        if isinstance(value, list):
            return [self.respell(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, dict) or not _fields_at(path):
            return value
        spelt: dict[str, Any] = {}
        for written, item in value.items():
            where = (*self.as_written(path), str(written))
            key = self._meant(where, list(_fields_at(path)))
            # Both clients take null for an absent key, except that gRPC core rejects these two.
            if item is None and key == "loadBalancingConfig":
                finding = Finding(Kind.SPELLING, where, "Remove this empty key.", {key: None})
                self.findings.append(finding)
            if key is None or (item is None and key != "methodConfig"):
                continue
            if key in spelt:
                message = f"{key} is given twice. grpc-go reads both, and gRPC core only {key}."
                self.findings.append(Finding(Kind.INVALID, where, message))
                continue
            self._written[(*path, key)] = str(written)
            spelt[key] = self.respell(item, (*path, key))
        return spelt

    def _meant(self, path: KeyPath, keys: list[str]) -> str | None:
        """The one of `keys` that the last step of `path` was meant to be."""
        written, folded = str(path[-1]), {key.casefold(): key for key in keys}
        if written in keys:
            return written
        if key := folded.get(written.casefold()):
            message = f"Only Go reads the key {written}. Write {key}."
            self.findings.append(Finding(Kind.SPELLING, path, message, harmless_in=Client.GO))
            return key
        if _UNSUPPORTED.get(written.casefold()) in keys:
            message = f"gRPC core and grpc-go both ignore {written}. Remove it."
            self.findings.append(Finding(Kind.IGNORED_KEY, path, message))
            return None
        message = f"gRPC ignores the key {written[:80]}. {suggest(written, keys)}"
        self.findings.append(Finding(Kind.IGNORED_KEY, path, message))
        close = get_close_matches(written[:200].casefold(), folded, n=1, cutoff=0.8)
        return folded[close[0]] if close else None
