"""`midplan up`, `midplan down` and `midplan manifests`."""

from __future__ import annotations

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, echo

from midplan.cli import options

if TYPE_CHECKING:
    from midplan.controller.manifests import Install

Directory = Annotated[Path, Option("--dir", metavar="DIR", help="The cluster's folder.")]
AllowChaos = Annotated[bool, Option("--allow-chaos", help="Let runners honour MIDPLAN_CHAOS.")]


def up(
    directory: Directory = Path(".midplan"),
    policy: options.Policy = None,
    allow_chaos: AllowChaos = False,
    cluster: options.Cluster = None,
) -> None:
    """Start a cluster with the controller ready. It runs until `midplan down`."""
    import asyncio

    from midplan.cli import playground
    from midplan.testbed.settings import TestbedSettings

    settings, install = TestbedSettings.load(cluster=cluster), _install(policy, allow_chaos)
    _say(f"Starting a {settings.cluster or 'local'} cluster...")
    asyncio.run(playground.up(directory, install, settings, _say))
    root = shlex.quote(str(directory.resolve()))
    echo(f"Ready, under the policy {install.policy.name}. To use it, and then to stop it:\n")
    echo(f'  export KUBECONFIG={root}/kubeconfig PATH={root}/bin:"$PATH"')
    echo(f"  midplan down --dir {root}")


def down(directory: Directory = Path(".midplan")) -> None:
    """Stop the cluster that `midplan up` started."""
    import asyncio

    from midplan.cli import playground

    echo(asyncio.run(playground.down(directory, _say)))


def manifests(
    policy: options.Policy = None,
    image: Annotated[str | None, Option(help="The controller's image.")] = None,
    runner_image: Annotated[str | None, Option(help="The runner's image.")] = None,
    runner_namespace: Annotated[
        list[str] | None, Option(help="Where to make tf-runner. Repeatable. Default: default.")
    ] = None,
    replicas: Annotated[int, Option(min=1, help="One leads, and the rest stand by.")] = 1,
    allow_chaos: AllowChaos = False,
) -> None:
    """Print the YAML that installs the controller, with any of its variables that are set."""
    from dataclasses import replace

    import yaml

    from midplan.controller import manifests

    install = _install(policy, allow_chaos, runner_image)
    install = replace(
        install,
        image=image or install.image,
        runner_namespaces=runner_namespace or install.runner_namespaces,
        replicas=replicas,
    )
    # The round trip through JSON copies shared parts, which YAML would print as anchors.
    objects = json.loads(json.dumps(manifests.manifests(install)))
    echo(yaml.safe_dump_all(objects, sort_keys=False), nl=False)


def _say(line: str) -> None:
    echo(line, err=True)


def _install(policy: str | None, allow_chaos: bool, runner_image: str | None = None) -> Install:
    from midplan.controller.manifests import Install
    from midplan.controller.settings import ControllerSettings

    settings = ControllerSettings.load(
        policy=policy, allow_chaos=allow_chaos or None, runner_image=runner_image
    )
    home = [settings.namespace or "default"]
    return Install(
        settings.resolved_policy(), runner_namespaces=home, variables=settings.variables()
    )
