"""Builds a container's command line and environment. It inherits none of the agent's variables."""

import os
import re
from collections.abc import Mapping, Sequence

from midplan.cluster.agent.process import ProcessSpec
from midplan.cluster.agent.sandbox import Sandbox, SetupError
from midplan.cluster.agent.spec import ContainerSpec, EnvSource, Reference


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replaces `$(NAME)` if NAME is known, and `$$` with one dollar sign, as Kubernetes does."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda found: "$" if found[1] is None else variables.get(found[1], found[0]),
        text,
    )


async def build_process_spec(
    container: ContainerSpec, entrypoint: Sequence[str], sandbox: Sandbox
) -> ProcessSpec:
    if container.restart_policy:
        raise SetupError("the local cluster has no sidecars or per-container restartPolicy")
    variables = await _variables(container, sandbox)

    def resolve(words: Sequence[str]) -> list[str]:
        return [expand(sandbox.rewrite(container, word), variables) for word in words]

    argv = [*(resolve(container.command) or entrypoint), *resolve(container.args)]
    if not argv:
        raise SetupError("no command specified")
    defaults = {"PATH": sandbox.node.settings.path, "HOME": str(sandbox.home)}
    # Since Go 1.24 a listener uses Multipath TCP, whose sockets a partition cannot filter.
    defaults["GODEBUG"] = "multipathtcp=0"
    if kubeconfig := sandbox.kubeconfig(container):
        defaults["KUBECONFIG"] = str(kubeconfig)
    folder = sandbox.rewrite(container, container.working_dir) or str(sandbox.home)
    return ProcessSpec(argv, defaults | variables, folder)


async def _variables(container: ContainerSpec, sandbox: Sandbox) -> dict[str, str]:
    variables: dict[str, str] = {}
    for source in container.env_from:
        if reference := source.secret_ref or source.config_map_ref:
            values = await _values(container, sandbox, reference, secret=bool(source.secret_ref))
            variables |= {source.prefix + name: value for name, value in values.items()}
    for variable in container.env:
        if variable.value_from is None:
            variables[variable.name] = expand(sandbox.rewrite(container, variable.value), variables)
        elif (value := await _value_from(container, sandbox, variable.value_from)) is not None:
            variables[variable.name] = value
    return variables


async def _value_from(container: ContainerSpec, sandbox: Sandbox, source: EnvSource) -> str | None:
    if source.field_ref:
        return sandbox.field(source.field_ref.field_path)
    reference = source.secret_key_ref or source.config_map_key_ref
    if reference is None:
        raise SetupError(f"the local cluster has no {', '.join(source.model_extra or ())}")
    secret = bool(source.secret_key_ref)
    value = (await _values(container, sandbox, reference, secret=secret)).get(reference.key)
    if value is None and not reference.optional:
        kind = "Secret" if secret else "ConfigMap"
        raise SetupError(f"couldn't find key {reference.key} in {kind} {reference.name}")
    return value


async def _values(
    container: ContainerSpec, sandbox: Sandbox, reference: Reference, *, secret: bool
) -> dict[str, str]:
    data = await sandbox.read(reference.name, secret=secret, optional=reference.optional)
    values = {key: os.fsdecode(value) for key, value in data.items()}
    # A secret that happens to look like a path must arrive as it is.
    return values if secret else {k: sandbox.rewrite(container, v) for k, v in values.items()}
