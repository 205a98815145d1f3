"""Turns a target file's `install` into the objects that it would create."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from midplan.base.errors import UsageError
from midplan.cluster.discovery import api_versions, versions_defined
from midplan.cluster.interface import Cluster
from midplan.cluster.tools import ToolFailed
from midplan.kube import Json
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.file.keys import InstallStep
from midplan.testbed.workload.objects import CRD, parse_objects, read_objects

_TIMEOUT = 600.0


async def run_tool(cluster: Cluster, file: TargetFile, words: Sequence[str | Path]) -> str:
    """Runs `kubectl`, `helm` or the file's `prepare` in the file's folder."""
    return await cluster.tools().run(*words, timeout=_TIMEOUT, folder=file.folder)


async def render(cluster: Cluster, file: TargetFile) -> list[list[Json]]:
    """Returns the objects of each step of the file's `install`, or raises UsageError.

    For a chart this is a forecast, since a chart can depend on what the steps before it do. If such
    a chart cannot be rendered yet, it has no objects here, and its turn will tell.

    Even cluster-scoped objects may have a namespace here, which the API server ignores.
    """
    steps: list[list[Json]] = []
    for index, keys in enumerate(file.keys.install):
        try:
            earlier = [each for step in steps for each in step]
            steps.append(await render_step(cluster, file, index, earlier))
        except UsageError:
            if not (keys.helm and earlier):
                raise
            steps.append([])
    return steps


async def render_step(
    cluster: Cluster, file: TargetFile, index: int, earlier: Sequence[Json] = ()
) -> list[Json]:
    """A chart is told of the cluster's APIs, and of those that the `earlier` objects will add."""
    keys = file.keys.install[index]
    try:
        objects = await _objects(cluster, file, keys, earlier)
    except (ToolFailed, UsageError) as error:
        raise file.document.error(("install", index), str(error)) from None
    if not objects:
        raise file.document.error(("install", index), "has no objects. Check its path")
    return _in_namespace(objects, keys.namespace)


async def released_objects(cluster: Cluster, file: TargetFile, keys: InstallStep) -> list[Json]:
    """Returns what an installed chart has made, apart from its hooks and its `crds` folder."""
    words = "manifest", release_name(keys), f"--namespace={keys.namespace}"
    text = await run_tool(cluster, file, await cluster.helm_command("get", *words))
    return _in_namespace(parse_objects(text, "the output of helm"), keys.namespace)


def _in_namespace(objects: list[Json], namespace: str) -> list[Json]:
    for each in objects:
        if each["kind"] not in (CRD, "Namespace") and not each["metadata"].get("namespace"):
            each["metadata"]["namespace"] = namespace
    return objects


@contextmanager
def helm_arguments(file: TargetFile, keys: InstallStep) -> Iterator[list[str]]:
    """Yields the arguments of `helm template` and `helm install`, to run in the file's folder."""
    chart = str(local) if (local := file.folder / str(keys.helm)).exists() else str(keys.helm)
    arguments = [release_name(keys), chart, f"--namespace={keys.namespace}"]
    if keys.version:
        arguments.append(f"--version={keys.version}")
    with ExitStack() as files:
        for values in keys.values:
            path = values if isinstance(values, str) else files.enter_context(json_file(values))
            arguments.append(f"--values={path}")
        yield arguments


@contextmanager
def json_file(value: object, name: str = "file.json") -> Iterator[Path]:
    """Yields a file that holds the value, alone in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="midplan-install-") as folder:
        path = Path(folder, name)
        path.write_text(json.dumps(value))
        yield path


async def _chart_objects(
    cluster: Cluster, file: TargetFile, keys: InstallStep, earlier: Sequence[Json]
) -> list[Json]:
    version = json.loads(await cluster.kube.read_text("/version"))["gitVersion"]
    apis = (await api_versions(cluster.kube)).union(*map(versions_defined, earlier))
    flags = ["--include-crds", "--no-hooks", f"--kube-version={version}"]
    flags += [f"--api-versions={each}" for each in sorted(apis)]
    with helm_arguments(file, keys) as arguments:
        command = await cluster.helm_command("template", *arguments, *flags)
        text = await run_tool(cluster, file, command)
    # Every object follows a `---`. Before the first, Helm may report on pulling the chart.
    _, _, documents = f"\n{text}".partition("\n---")
    return parse_objects(documents, "the output of helm")


async def _objects(
    cluster: Cluster, file: TargetFile, keys: InstallStep, earlier: Sequence[Json]
) -> list[Json]:
    async def output(command: list[str | Path]) -> list[Json]:
        text = await run_tool(cluster, file, command)
        return parse_objects(text, f"the output of {Path(command[0]).name}")

    if keys.helm:
        return await _chart_objects(cluster, file, keys, earlier)
    if keys.kustomize:
        return await output(await cluster.kubectl_command("kustomize", "--", keys.kustomize))
    if re.match("https?://", name := str(keys.manifests)):
        with json_file({"resources": [name]}, "kustomization.yaml") as path:
            return await output(await cluster.kubectl_command("kustomize", path.parent))
    paths = [path := file.folder / name]
    if path.is_dir():
        paths = sorted(each for each in path.iterdir() if each.suffix in (".yaml", ".yml", ".json"))
    return [each for path in paths for each in read_objects(path)]


def release_name(keys: InstallStep) -> str:
    name = re.sub(r"(-v?\d.*)?\.tgz$|[:@].*", "", Path(keys.helm or "").name.lower())
    return keys.release or re.sub(r"[^a-z0-9]+", "-", name)[:50].strip("-") or "operator"
