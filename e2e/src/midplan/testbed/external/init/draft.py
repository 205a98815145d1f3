"""Makes a target file of the options of `midplan init`, so that the usual code can install it."""

from collections.abc import Sequence
from pathlib import Path

from midplan.base.documents import Document
from midplan.base.errors import UsageError
from midplan.kube import Json
from midplan.testbed.external.file import TargetFile

_OPTIONS = {"images": "--image", "resource": "RESOURCE"}


class _Options(Document):
    """No file exists yet, so a mistake is reported under the option that holds it."""

    def error(self, path: Sequence[str | int], message: str) -> UsageError:
        key = str(path[0])
        option = _OPTIONS.get(key, f"--{key}")
        if key == "install" and isinstance(index := next(iter(path[1:]), None), int):
            option += f" {next(iter(self.value[key][index].values()))}"
        return UsageError(f"{option}: {message}")


def draft(given: Json, wait: str, output: Path) -> TargetFile:
    """The workers are only checked, since the run has yet to show when they are busy."""
    keys = {"version": 2, "done": "create", "wait": wait} | given
    TargetFile(_Options(str(output), keys | {"busy": "create"}))
    keys.pop("workers", None)
    return TargetFile(_Options(str(output), keys))
