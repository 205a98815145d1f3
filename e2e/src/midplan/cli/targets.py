"""`midplan init` and `midplan schema`, which help with writing a target file."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from midplan.base.errors import UsageError
from midplan.cli import options

if TYPE_CHECKING:
    from midplan.kube import Json
    from midplan.testbed.external.file import TargetFile
    from midplan.testbed.stage import Stage


def init(
    resource: Annotated[Path, Argument(help="A file with the object that gives it work.")],
    install: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Repeatable. A Helm chart, a kustomization or manifests."),
    ] = None,
    values: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Repeatable. Values for the chart.")
    ] = None,
    image: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=FOLDER[#STAGE]]",
            help="Repeatable. An image to load from Docker, or to build from that folder.",
        ),
    ] = None,
    setup: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Repeatable. Objects to create first.")
    ] = None,
    output: Annotated[Path, Option(metavar="FILE", help="It must be new.")] = Path("target.yaml"),
    wait: Annotated[str, Option(metavar="DURATION", help="The longest the run may take.")] = "5m",
    cluster: Annotated[
        str | None, Option(metavar="NAME", help="Default: kind. [MIDPLAN_CLUSTER]")
    ] = None,
    context: options.Context = None,
) -> None:
    """Watch one ordinary run of a resource, and write a target file for its operator."""
    import asyncio

    from midplan.base.durations import parse_duration
    from midplan.cli.live import stage_for
    from midplan.testbed.external.init.observe import observe
    from midplan.testbed.external.init.write import target_text
    from midplan.testbed.settings import TestbedSettings

    options.check_target(resource, None, context, cluster)
    options.check_writable(output)
    if output.exists():
        raise UsageError(f"{output} is there already. Remove it, or name another with --output")
    try:
        parse_duration(wait)
    except ValueError as error:
        raise UsageError(f"--wait: {error}") from None
    settings = TestbedSettings.load(cluster=cluster or os.environ.get("MIDPLAN_CLUSTER") or "kind")
    folder = output.parent
    keys = {
        "images": dict(_image(each, folder) for each in image or ()),
        "install": _steps(install or [], values or [], folder),
        "setup": [_relative(each, folder) for each in setup or ()],
        "resource": _relative(resource, folder),
    }
    given: Json = {key: value for key, value in keys.items() if value}
    # This call only validates, so that a mistake is found before a cluster is made.
    _draft(given, wait, output)

    async def main() -> None:
        where = options.kube_context(context, False, None)
        async with stage_for(settings, where, our_images=False) as stage:
            known = given | await _only_namespace(stage, _draft(given, wait, output))
            seen = await observe(stage, _draft(known, wait, output))
            options.save(output, text := target_text(known, seen, shlex.quote(str(output))))
            echo(f"{text}\nWrote {output}")

    asyncio.run(main())


def schema() -> None:
    """Print the JSON Schema of target files, for an editor."""
    from midplan.testbed.external.file.keys import json_schema

    echo(json.dumps(json_schema(), indent=1))


def _draft(given: Json, wait: str, output: Path) -> TargetFile:
    """Returns a target file with a placeholder for the sign that `init` has yet to infer."""
    from midplan.testbed.external.file import TargetFile

    return TargetFile(json.dumps({"version": 2, **given, "done": "create", "wait": wait}), output)


async def _only_namespace(stage: Stage, file: TargetFile) -> Json:
    """Returns the `namespace` key for an operator that has no cluster-wide rights, since it can
    serve only its own namespace.
    """
    from midplan.kube import Key
    from midplan.testbed.external.render import render
    from midplan.testbed.workload.objects import runs_pods

    objects = [each for step in await render(stage.cluster, file) for each in step]
    homes = [Key.of(each).namespace for each in objects if runs_pods(each)]
    wide = any(each["kind"] == "ClusterRoleBinding" for each in objects)
    return {"namespace": homes[0]} if homes and not wide else {}


def _steps(sources: list[str], values: list[Path], folder: Path) -> list[Json]:
    steps: list[Json] = []
    for source in sources:
        path, name = Path(source), source if "://" in source else _relative(Path(source), folder)
        if source.startswith("oci://") or path.suffix == ".tgz" or (path / "Chart.yaml").exists():
            files = [_relative(each, folder) for each in values]
            step = {"helm": name, "namespace": "operator-system"}
            steps.append(step | {"values": files} if files else step)
        elif any(path.glob("[kK]ustomization*")):
            steps.append({"kustomize": name})
        else:
            steps.append({"manifests": name})
    if values and not any("helm" in step for step in steps):
        raise UsageError("--values goes with a Helm chart. Name one with --install")
    return steps


def _image(text: str, folder: Path) -> tuple[str, Json]:
    name, _, source = text.partition("=")
    context, _, stage = source.partition("#")
    build = {"build": _relative(Path(context), folder)} if source else {}
    return name, build | ({"target": stage} if stage else {})


def _relative(path: Path, folder: Path) -> str:
    if not path.exists():
        raise UsageError(f"there is no {path}. Check the path")
    return os.path.relpath(path.resolve(), folder.resolve())
