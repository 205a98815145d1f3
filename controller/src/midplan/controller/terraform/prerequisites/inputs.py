"""Everything that a run depends on, read once: source, variables, back end and CLI config."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from midplan.kube import Client, Json
from midplan.kube.resources import CONFIG_MAPS, SECRETS
from midplan.proto.v1.runner_pb2 import InitRequest, Variable

from ..resource.spec import Spec, VarsFrom
from ..resource.status import Goal, Terraform
from ..resource.transitions import Stalled, Waiting
from .backend import backend_hcl
from .certificates import Keys
from .sources import Artifact, Files, read_source


@dataclass(frozen=True)
class Inputs:
    source: Files | Artifact
    init: InitRequest = field(repr=False)
    keys: Keys = field(repr=False)
    goal: Goal


async def read_inputs(kube: Client, tf: Terraform, keys: Keys) -> Inputs:
    _refuse_other_namespaces(tf)
    source = await read_source(kube, tf)
    init = InitRequest(
        path=tf.spec.path,
        workspace=tf.spec.workspace,
        backend_hcl=backend_hcl(tf),
        variables=await _variables(kube, tf),
        cli_config=await _cli_config(kube, tf),
        secrets=await _secrets_in_environment(kube, tf),
    )
    destroy = tf.spec.destroy or tf.deleting
    values = [(variable.name, variable.json_value) for variable in init.variables]
    inputs = keys.digest(
        source.digest, init.path, init.workspace, init.backend_hcl, values, destroy
    )
    generation = tf.metadata.generation
    request = keys.digest(inputs, source.revision, generation, tf.requested_at, init.cli_config)
    goal = Goal(
        generation=generation,
        revision=source.revision,
        inputs=inputs[:32],
        request=request[:32],
        destroy=destroy,
    )
    return Inputs(source, init, keys, goal)


def references(spec: Spec) -> Iterator[tuple[str, str]]:
    """Yields the kind and name of each object whose change is a reason to reconcile."""
    yield spec.source_ref.kind, spec.source_ref.name
    yield from ((source.kind, source.name) for source in _variable_sources(spec))
    yield from (("Terraform", dependency.name) for dependency in spec.depends_on)
    for secret in filter(None, [spec.cli_config_secret_ref, spec.write_outputs_to_secret]):
        yield "Secret", secret.name


def _variable_sources(spec: Spec) -> Iterator[VarsFrom]:
    """Yields the objects that hold variables. A `valueFrom` counts as a `varsFrom` of one key."""
    for variable in spec.vars:
        source = variable.value_from
        if source and (ref := source.secret_key_ref or source.config_map_key_ref):
            kind = "Secret" if source.secret_key_ref else "ConfigMap"
            keys = [f"{ref.key}:{variable.name}"]
            yield VarsFrom.model_validate(ref.wire() | {"kind": kind, "varsKeys": keys})
    yield from spec.vars_from


async def _variables(kube: Client, tf: Terraform) -> list[Variable]:
    values = {v.name: (v.value, False) for v in tf.spec.vars if not v.value_from}
    for source in _variable_sources(tf.spec):
        data = await _data(kube, tf, source.kind, source.name, optional=source.optional)
        for entry in source.vars_keys or data:
            key, _, name = entry.partition(":")
            if key in data:
                values[name or key] = data[key], source.kind == "Secret"
            elif not source.optional:
                message = f"Waiting for {source.kind} {source.name} to have the key {key}: add it."
                raise Waiting("VarsGenerationFailed", message)
    return [
        Variable(name=name, json_value=json.dumps(value, sort_keys=True), secret=secret)
        for name, (value, secret) in sorted(values.items())
    ]


async def _secrets_in_environment(kube: Client, tf: Terraform) -> list[str]:
    """The runner must redact these values, but cannot tell which variables came from Secrets."""
    pod, found = tf.spec.runner_pod_template.spec, []
    refs = [_part(_part(variable, "valueFrom"), "secretKeyRef") for variable in pod.env]
    for ref in filter(None, refs + [_part(source, "secretRef") for source in pod.env_from or ()]):
        raw = await kube.find(SECRETS, tf.sibling(str(ref.get("name")))) or {}
        values = (text for key, text in raw.get("data", {}).items() if ref.get("key", key) == key)
        found += [base64.b64decode(text).decode(errors="replace") for text in values]
    return found


def _part(whole: Json, name: str) -> Json:
    """A malformed part is ignored here, because the API server names it when it refuses the pod."""
    return part if isinstance(part := whole.get(name), dict) else {}


async def _cli_config(kube: Client, tf: Terraform) -> str:
    if not (ref := tf.spec.cli_config_secret_ref):
        return ""
    data = await _data(kube, tf, "Secret", ref.name, optional=False)
    files = [text for name, text in data.items() if name.lower().endswith((".tfrc", ".tofurc"))]
    if len(files) != 1:
        message = f"The Secret {ref.name} must have exactly one key that ends in .tfrc."
        raise Stalled("InvalidCliConfig", message)
    return files[0]


async def _data(
    kube: Client, tf: Terraform, kind: str, name: str, optional: bool
) -> dict[str, str]:
    raw = await kube.find(SECRETS if kind == "Secret" else CONFIG_MAPS, tf.sibling(name))
    if raw is None and not optional:
        raise Waiting("VarsGenerationFailed", f"Waiting for {kind} {name}: create it.")
    data: dict[str, str] = (raw or {}).get("data") or {}
    if kind != "Secret":
        return data
    try:
        return {key: base64.b64decode(value).decode() for key, value in data.items()}
    except UnicodeDecodeError:
        message = f"The Secret {name} holds a value that is not UTF-8 text. Encode it in base64."
        raise Stalled("VarsGenerationFailed", message) from None


def _refuse_other_namespaces(tf: Terraform) -> None:
    for ref in tf.spec.source_ref, tf.spec.cli_config_secret_ref, *tf.spec.depends_on:
        if ref and ref.namespace and ref.namespace != tf.metadata.namespace:
            message = (
                f"{ref.namespace}/{ref.name} is in another namespace. A namespace is the trust "
                f"boundary, so refer only to objects in {tf.metadata.namespace}."
            )
            raise Stalled("AccessDenied", message)
