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
    namespace: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Where to install what names no namespace. Default: operator-system for a chart, "
            "and otherwise default.",
        ),
    ] = None,
    done: Annotated[
        str | None, Option(metavar="SIGN", help="What shows that the work is done, if you know.")
    ] = None,
    workers: Annotated[
        str | None, Option(metavar="LABELS", help="The pods that do the work, if you know.")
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

    from midplan.cli.live import routed_if_possible, stage_for
    from midplan.testbed.external.init.draft import draft
    from midplan.testbed.external.init.learn import learn
    from midplan.testbed.external.init.write import FILL_IN, target_text
    from midplan.testbed.settings import TestbedSettings

    options.check_target(resource, None, context, cluster)
    options.check_writable(output)
    if output.exists():
        raise UsageError(f"{output} is there already. Remove it, or name another with --output")
    settings = TestbedSettings.load(cluster=cluster or os.environ.get("MIDPLAN_CLUSTER") or "kind")
    folder = output.parent
    keys = {
        "images": dict(_image(each, folder) for each in image or ()),
        "install": _steps(install or [], values or [], namespace, folder),
        "setup": [_relative(each, folder) for each in setup or ()],
        "resource": _relative(resource, folder),
        "done": done,
        "workers": workers,
    }
    given: Json = {key: value for key, value in keys.items() if value}
    draft(given, wait, output)  # A mistake is found before a cluster is made.
    place = ["--context", context] if context else ["--cluster", str(settings.cluster)]
    next_command = shlex.join(["midplan", "matrix", *place, "--target", str(output)])

    async def main() -> None:
        where = options.kube_context(context, False, None)
        async with (
            stage_for(settings, where, our_images=False) as plain,
            routed_if_possible(plain, wanted=not context) as stage,
        ):
            known, file, seen = await learn(stage, given, wait, output)
            options.save(output, text := target_text(known, file, seen, next_command))
            echo(f"{text}\nWrote {output}. What the run did not show is marked {FILL_IN}.")

    asyncio.run(main())


def schema() -> None:
    """Print the JSON Schema of target files, for an editor."""
    from midplan.testbed.external.file.keys import json_schema

    echo(json.dumps(json_schema(), indent=1))


def _steps(
    sources: list[str], values: list[Path], namespace: str | None, folder: Path
) -> list[Json]:
    steps: list[Json] = []
    for source in sources:
        path, name = Path(source), source if "://" in source else _relative(Path(source), folder)
        step: Json = {"manifests": name}
        if source.startswith("oci://") or path.suffix == ".tgz" or (path / "Chart.yaml").exists():
            step = {"helm": name, "namespace": "operator-system"}
        elif any(path.glob("[kK]ustomization*")):
            step = {"kustomize": name}
        steps.append(step | {"namespace": namespace} if namespace else step)
    charts = [step for step in steps if "helm" in step]
    if values and not charts:
        raise UsageError("--values goes with a Helm chart. Name one with --install")
    if namespace and not steps:
        raise UsageError("--namespace says where to install. Name what to install with --install")
    for chart in charts if values else ():
        chart["values"] = [_relative(each, folder) for each in values]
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
