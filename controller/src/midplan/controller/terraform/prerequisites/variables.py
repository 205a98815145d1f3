"""A run's variables, from `values`, `vars` and `varsFrom`. Each overrides the one before."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from midplan.proto.v1.runner_pb2 import Variable

from ..resource.spec import Spec, VarsFrom
from ..resource.templates import MissingValue, references_in, render
from ..resource.transitions import Stalled, Waiting
from .references import References

_REASON = "VarsGenerationFailed"


def variable_sources(spec: Spec) -> Iterator[VarsFrom]:
    """Yields the objects that hold variables. A `valueFrom` counts as a `varsFrom` of one key."""
    for variable in spec.vars:
        source = variable.value_from
        if source and (ref := source.secret_key_ref or source.config_map_key_ref):
            kind = "Secret" if source.secret_key_ref else "ConfigMap"
            keys = [f"{ref.key}:{variable.name}"]
            yield VarsFrom.model_validate(ref.wire() | {"kind": kind, "varsKeys": keys})
    yield from spec.vars_from


async def read_variables(references: References, spec: Spec) -> tuple[list[Variable], list[str]]:
    """Returns the variables, and the text from Secrets that may have been put into `values`."""
    values: dict[str, tuple[Any, bool]] = {}
    inputs, paths = {}, list(references_in(spec.values))
    for secret in spec.read_inputs_from_secrets:
        # A reference to the Secret itself has no key, and takes them all.
        if named := [path[1:2] for path in paths if path[0] == secret.as_]:
            keys = [key for (key,) in named] if all(named) else []
            inputs[secret.as_] = await read_text(references, "Secret", secret.name, keys)
    used: list[str] = []
    if spec.values is not None:
        try:
            values["values"] = render(spec.values, inputs, used), False
        except MissingValue as missing:
            message = f"Waiting for {missing} in spec.values: add it to readInputsFromSecrets."
            raise Waiting(_REASON, message) from None
    values |= {v.name: (v.value, False) for v in spec.vars if not v.value_from}
    for source in variable_sources(spec):
        renames = [entry.partition(":") for entry in source.vars_keys]
        keys = [key for key, _, _ in renames]
        data = await read_text(references, source.kind, source.name, keys, optional=source.optional)
        for key, name in [(key, name) for key, _, name in renames] or [(key, "") for key in data]:
            if key in data:
                values[name or key] = data[key], source.kind == "Secret"
    variables = [
        Variable(name=name, json_value=json.dumps(value, sort_keys=True), secret=secret)
        for name, (value, secret) in sorted(values.items())
    ]
    return variables, used


async def read_bytes(
    references: References, kind: str, name: str, keys: Sequence[str] = (), optional: bool = False
) -> dict[str, bytes]:
    """Returns the given keys of a ConfigMap or Secret, or all of its keys if none is given."""
    data = await references.read(kind, name, lambda key: not keys or key in keys)
    if not optional:
        if data is None:
            raise Waiting(_REASON, f"Waiting for {kind} {name}: create it.")
        if missing := [key for key in keys if key not in data]:
            raise Waiting(
                _REASON, f"Waiting for {kind} {name} to have the key {missing[0]}: add it."
            )
    return data or {}


async def read_text(
    references: References, kind: str, name: str, keys: Sequence[str] = (), optional: bool = False
) -> dict[str, str]:
    return as_text(await read_bytes(references, kind, name, keys, optional), kind, name)


def as_text(data: dict[str, bytes], kind: str, name: str) -> dict[str, str]:
    try:
        return {key: value.decode() for key, value in data.items()}
    except UnicodeDecodeError:
        message = f"The {kind} {name} holds a value that is not UTF-8 text. Encode it in base64."
        raise Stalled(_REASON, message) from None
