"""Everything that a run depends on, read once: source, variables, files and back end."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field

from midplan.kube import Client, Json
from midplan.kube.resources import SECRETS
from midplan.proto.v1.runner_pb2 import BackendSetting, InitRequest, MappedFile

from ..resource.spec import Spec
from ..resource.status import Goal, Terraform
from ..resource.templates import check_syntax
from ..resource.transitions import Stalled
from .backend import backend_hcl
from .certificates import Keys
from .references import References
from .sources import Artifact, Files, read_source
from .variables import read_bytes, read_text, read_variables, variable_sources


@dataclass(frozen=True)
class Inputs:
    source: Files | Artifact
    init: InitRequest = field(repr=False)
    secrets_in_environment: list[str] = field(repr=False)
    references: References
    keys: Keys = field(repr=False)
    goal: Goal


async def read_inputs(kube: Client, tf: Terraform, keys: Keys) -> Inputs:
    _refuse_other_namespaces(tf)
    spec, references = tf.spec, References(kube, tf)
    for check in spec.health_checks:
        check_syntax(check.address or check.url or "")
    source = await read_source(kube, references, tf)
    variables, secrets_in_values = await read_variables(references, spec)
    secrets_in_environment = await _secrets_in_environment(kube, tf)
    init = InitRequest(
        path=spec.path,
        workspace=spec.workspace,
        backend_hcl=backend_hcl(tf),
        backend_settings=await _backend_settings(references, spec),
        variables=variables,
        var_files=spec.tf_vars_files,
        mapped_files=await _mapped_files(references, spec),
        cli_config=await _cli_config(references, spec),
        secrets=secrets_in_environment + secrets_in_values,
        upgrade=spec.upgrade_on_init is True,
        upgrade_if_required=spec.upgrade_on_init is None,
    )
    goal = _goal(tf, source, init, keys)
    return Inputs(source, init, secrets_in_environment, references, keys, goal)


def _goal(tf: Terraform, source: Files | Artifact, init: InitRequest, keys: Keys) -> Goal:
    destroy, generation = tf.spec.destroy or tf.deleting, tf.metadata.generation
    values = [(variable.name, variable.json_value) for variable in init.variables]
    facts = [source.digest, init.path, init.workspace, init.backend_hcl, values, destroy]
    settings = [(setting.name, setting.value) for setting in init.backend_settings]
    files = [(file.location, file.path, file.content.hex()) for file in init.mapped_files]
    # These count only if one is set, so that plan IDs made by midplan 0.1.0 stay valid.
    if any(optional := [tf.spec.targets, tf.spec.tf_vars_files, settings, files]):
        facts += optional
    inputs = keys.digest(*facts)
    request = keys.digest(inputs, source.revision, generation, tf.requested_at, init.cli_config)
    return Goal(
        generation=generation,
        revision=source.revision,
        inputs=inputs[:32],
        request=request[:32],
        destroy=destroy,
    )


def referred_to(spec: Spec) -> Iterator[tuple[str, str]]:
    """Yields the kind and name of each object whose change is a reason to reconcile."""
    yield spec.source_ref.kind, spec.source_ref.name
    yield from ((source.kind, source.name) for source in variable_sources(spec))
    yield from ((source.kind, source.name) for source in spec.backend_configs_from)
    yield from (("Terraform", dependency.name) for dependency in spec.depends_on)
    yield from (("Secret", secret.name) for secret in spec.read_inputs_from_secrets)
    yield from (("Secret", mapping.secret_ref.name) for mapping in spec.file_mappings)
    for secret in filter(None, [spec.cli_config_secret_ref, spec.write_outputs_to_secret]):
        yield "Secret", secret.name


async def _backend_settings(references: References, spec: Spec) -> list[BackendSetting]:
    settings = []
    for ref in spec.backend_configs_from:
        data = await read_text(references, ref.kind, ref.name, ref.keys, ref.optional)
        for name, value in sorted(data.items()):
            settings.append(BackendSetting(name=name, value=value, secret=ref.kind == "Secret"))
    return settings


async def _mapped_files(references: References, spec: Spec) -> list[MappedFile]:
    files = []
    for mapping in spec.file_mappings:
        ref = mapping.secret_ref
        data = await read_bytes(references, "Secret", ref.name, [ref.key])
        location = MappedFile.HOME if mapping.location == "home" else MappedFile.WORKSPACE
        files.append(MappedFile(location=location, path=mapping.path, content=data[ref.key]))
    return files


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


async def _cli_config(references: References, spec: Spec) -> str:
    if not (ref := spec.cli_config_secret_ref):
        return ""
    data = await read_text(references, "Secret", ref.name)
    files = [text for name, text in data.items() if name.lower().endswith((".tfrc", ".tofurc"))]
    if len(files) != 1:
        message = f"The Secret {ref.name} must have exactly one key that ends in .tfrc."
        raise Stalled("InvalidCliConfig", message)
    return files[0]


def _refuse_other_namespaces(tf: Terraform) -> None:
    for ref in tf.spec.source_ref, tf.spec.cli_config_secret_ref, *tf.spec.depends_on:
        if ref and ref.namespace and ref.namespace != tf.metadata.namespace:
            message = (
                f"{ref.namespace}/{ref.name} is in another namespace. A namespace is the trust "
                f"boundary, so refer only to objects in {tf.metadata.namespace}."
            )
            raise Stalled("AccessDenied", message)
