"""Turns a target file's `install` into the objects that it would create."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from midplan.base.errors import UsageError
from midplan.cluster.tools import ToolFailed
from midplan.kube import Json
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.file.keys import InstallStep
from midplan.testbed.stage import Stage
from midplan.testbed.workload.objects import CRD, parse_objects, read_objects

TIMEOUT = 600.0
"""The limit on one run of `kubectl`, `helm` or the file's `prepare`."""


@dataclass(frozen=True)
class Rendered:
    keys: InstallStep
    release: str
    objects: list[Json]
    """Even cluster-scoped objects may have a namespace here, which the API server ignores."""


async def render(stage: Stage, file: TargetFile) -> list[Rendered]:
    """Renders each step of the file's `install`, or raises UsageError."""
    steps = []
    for index, keys in enumerate(file.keys.install):
        release = keys.release or _release_name(keys.helm or "")
        try:
            objects = await _objects(stage, file, keys, release)
        except (ToolFailed, UsageError) as error:
            raise file.document.error(("install", index), str(error)) from None
        if not objects:
            raise file.document.error(("install", index), "has no objects. Check its path")
        for each in objects:
            if each["kind"] not in (CRD, "Namespace") and not each["metadata"].get("namespace"):
                each["metadata"]["namespace"] = keys.namespace
        steps.append(Rendered(keys, release, objects))
    return steps


@contextmanager
def helm_arguments(file: TargetFile, keys: InstallStep, release: str) -> Iterator[list[str]]:
    """Yields the arguments of `helm template` and `helm install`, to run in the file's folder."""
    chart = str(local) if (local := file.folder / str(keys.helm)).exists() else str(keys.helm)
    arguments = [release, chart, f"--namespace={keys.namespace}"]
    if keys.version:
        arguments.append(f"--version={keys.version}")
    with tempfile.TemporaryDirectory(prefix="midplan-values-") as folder:
        for index, values in enumerate(keys.values):
            path = Path(folder, f"{index}.json")
            if not isinstance(values, str):
                path.write_text(json.dumps(values))
            arguments.append(f"--values={values if isinstance(values, str) else path}")
        yield arguments


async def _objects(stage: Stage, file: TargetFile, keys: InstallStep, release: str) -> list[Json]:
    cluster = stage.cluster

    async def output(command: list[str | Path]) -> list[Json]:
        text = await cluster.tools().run(*command, timeout=TIMEOUT, folder=file.folder)
        return parse_objects(text, f"the output of {Path(command[0]).name}")

    if keys.helm:
        with helm_arguments(file, keys, release) as arguments:
            version = json.loads(await cluster.kube.read_text("/version"))["gitVersion"]
            flags = "--include-crds", "--no-hooks", f"--kube-version={version}"
            return await output(await cluster.helm_command("template", *arguments, *flags))
    if keys.kustomize:
        return await output(await cluster.kubectl_command("kustomize", "--", keys.kustomize))
    if re.match("https?://", name := str(keys.manifests)):
        with tempfile.TemporaryDirectory(prefix="midplan-install-") as folder:
            Path(folder, "kustomization.yaml").write_text(json.dumps({"resources": [name]}))
            return await output(await cluster.kubectl_command("kustomize", folder))
    paths = [path := file.folder / name]
    if path.is_dir():
        paths = sorted(each for each in path.iterdir() if each.suffix in (".yaml", ".yml", ".json"))
    return [each for path in paths for each in read_objects(path)]


def _release_name(chart: str) -> str:
    name = re.sub(r"(-v?\d.*)?\.tgz$|[:@].*", "", Path(chart).name.lower())
    return re.sub(r"[^a-z0-9]+", "-", name)[:50].strip("-") or "operator"
