"""Gives text from a ConfigMap or Secret the type that the module declares for its variable.

Variables reach tofu in a JSON file, where `${` is plain text and a string is always a string.
`-var` and `TF_VAR_` would parse text by its type, but they would also show secrets on the command
line, or hand them to every provisioner. So the runner asks tofu for the types, and converts.
"""

import json
import re
from collections.abc import Sequence

from midplan.proto.v1.runner_pb2 import Variable
from midplan.runner import exact_json
from midplan.runner.failures import bad_input
from midplan.runner.tofu import Tofu

# JSON or HCL for a collection starts with a bracket or a comment, unless it is null.
_COLLECTION = re.compile(r"[\[{#]|//|/\*|null$")
_NUMBER_OR_BOOL = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false")


async def convert_text(variables: Sequence[Variable], tofu: Tofu) -> list[Variable]:
    """Returns a replacement for each variable whose text tofu could not convert by itself."""
    latest = {variable.name: variable for variable in variables}
    texts = {
        name: value
        for name, variable in latest.items()
        if isinstance(value := exact_json.loads(variable.json_value), str) and _may_be_typed(value)
    }
    # Asking for the types costs a tofu process, which most runs do not need.
    types = await tofu.variable_types() if texts else {}
    converted = []
    for name, text in texts.items():
        match types.get(name):
            case "number" | "bool":
                json_value = json.dumps(_trim(text).lower())
            case [kind, *_]:
                json_value = await _collection_as_json(name, kind, _trim(text), tofu)
            case _:
                continue
        converted.append(Variable(name=name, json_value=json_value, secret=latest[name].secret))
    return converted


def _may_be_typed(text: str) -> bool:
    # tofu converts "3" and "true", but not "3\n" or "True".
    plain = _trim(text).lower()
    return bool(_COLLECTION.match(plain) or (plain != text and _NUMBER_OR_BOOL.fullmatch(plain)))


def _trim(text: str) -> str:
    return text.removeprefix("\ufeff").strip()


async def _collection_as_json(name: str, kind: str, text: str, tofu: Tofu) -> str:
    try:
        exact_json.loads(text)
    except (ValueError, RecursionError):
        if (evaluated := await tofu.hcl_to_json(text)) is None:
            raise bad_input(
                f"variable {name[:200]!r} has the type {kind}, but its text is neither JSON nor a "
                'constant in HCL. Write it like ["a", "b"] or {"key": "value"}'
            ) from None
        return evaluated
    return text
