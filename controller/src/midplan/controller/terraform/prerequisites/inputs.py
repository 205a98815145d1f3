"""Everything that a run depends on, read once: source, variables, files and back end."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from midplan.kube import Client
from midplan.kube.resources import SECRETS
from midplan.proto.v1.runner_pb2 import BackendSetting, InitRequest, MappedFile

from ..resource.spec import Spec
from ..resource.status import Basis, Goal, Terraform
from ..resource.templates import check_syntax
from ..resource.transitions import Stalled, Waiting
from .backend import backend_hcl
from .certificates import Keys
from .copies import Contents
from .environment import Environment, read_environment
from .references import References
from .sources import Source, read_source
from .variables import as_text, read_bytes, read_text, read_variables, variable_sources


@dataclass(frozen=True)
class Inputs:
    source: Source
    init: InitRequest = field(repr=False)
    environment: Environment
    used: Contents = field(repr=False)
    keys: Keys = field(repr=False)
    basis: Basis
    """Its digest of the module is empty, because only the runner can tell that."""
    goal: Goal


async def read_inputs(kube: Client, tf: Terraform, keys: Keys) -> Inputs:
    _refuse_other_namespaces(tf)
    spec, references = tf.spec, References(kube, tf)
    for check in spec.health_checks:
        check_syntax(check.address or check.url or "")
    source = await read_source(kube, references, tf)
    variables, secrets_in_values = await read_variables(references, spec)
    environment = await read_environment(kube, tf, keys)
    init = InitRequest(
        path=spec.path,
        workspace=spec.workspace,
        backend_hcl=backend_hcl(tf),
        backend_settings=await _backend_settings(references, spec),
        variables=variables,
        var_files=spec.tf_vars_files,
        mapped_files=await _mapped_files(references, spec),
        cli_config=await _cli_config(references, spec),
        secrets=environment.secrets + secrets_in_values,
        upgrade=spec.upgrade_on_init is True,
        upgrade_if_required=spec.upgrade_on_init is None,
    )
    basis = _basis(spec, init, environment, keys)
    destroy, generation = spec.destroy or tf.deleting, tf.metadata.generation
    inputs = keys.digest(source.digest, basis.settings, basis.variables, destroy)
    goal = Goal(
        generation=generation,
        revision=source.revision,
        inputs=inputs[:32],
        request=keys.digest(inputs, source.revision, generation, tf.requested_at)[:32],
        secrets=keys.digest(references.used[SECRETS], environment.secrets)[:32],
        destroy=destroy,
    )
    return Inputs(source, init, environment, references.used, keys, basis, goal)


def _basis(spec: Spec, init: InitRequest, environment: Environment, keys: Keys) -> Basis:
    values = [(variable.name, variable.json_value) for variable in init.variables]
    backend = init.backend_hcl, [(each.name, each.value) for each in init.backend_settings]
    files = [(file.location, file.path, file.content.hex()) for file in init.mapped_files]
    options = spec.path, spec.workspace, spec.targets, spec.tf_vars_files
    return Basis(
        module="",
        settings=keys.digest(backend, files, options)[:32],
        variables=keys.digest(values, init.cli_config)[:32],
        environment=environment.digest,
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


async def _cli_config(references: References, spec: Spec) -> str:
    if not (ref := spec.cli_config_secret_ref):
        return ""
    data = await references.read("Secret", ref.name, _is_cli_config)
    if data is None:
        raise Waiting("VarsGenerationFailed", f"Waiting for Secret {ref.name}: create it.")
    if len(data) != 1:
        message = f"The Secret {ref.name} must have exactly one key that ends in .tfrc."
        raise Stalled("InvalidCliConfig", message)
    (text,) = as_text(data, "Secret", ref.name).values()
    return text


def _is_cli_config(key: str) -> bool:
    return key.lower().endswith((".tfrc", ".tofurc"))


def _refuse_other_namespaces(tf: Terraform) -> None:
    for ref in tf.spec.source_ref, tf.spec.cli_config_secret_ref, *tf.spec.depends_on:
        if ref and ref.namespace and ref.namespace != tf.metadata.namespace:
            message = (
                f"{ref.namespace}/{ref.name} is in another namespace. A namespace is the trust "
                f"boundary, so refer only to objects in {tf.metadata.namespace}."
            )
            raise Stalled("AccessDenied", message)
