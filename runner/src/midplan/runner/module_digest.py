"""A digest of the part of a source that a module uses. An approval holds for as long as it does.

A plan does not show a provisioner, or a script that one runs, so the files themselves must count.
The rest of the source must not, because GitOps users store the approval there.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from midplan.proto.v1.runner_pb2 import InitRequest
from midplan.runner.source_tree import relative_path

_CONFIGURATION = (".tf", ".tofu", ".tf.json", ".tofu.json")
_UPWARD_PATH = re.compile(r"(?<![\w.])\.\.(?![\w.])(?:/[\w.@+-]+)*")
_APPROVAL = re.compile(
    rb"""^[ \t]*approvePlan:[ \t]*(["']?)(plan-\w+|auto|disable|)\1[ \t]*(#.*)?\r?(\n|\Z)""", re.M
)
_LOCKED_VERSION = re.compile(rb"^provider .*|^[ \t]*version .*", re.M)


def module_digest(source: Path, init: InitRequest, skip: Path | None = None) -> str:
    """After `tofu init`, this covers remote modules and the versions of providers too."""
    source, names = source.resolve(), (init.path, *(name.lstrip("/") for name in init.var_files))
    module, *files = (Path(os.path.realpath(source / relative_path(name))) for name in names)
    waiting, seen = [module, *files], {skip.resolve()} if skip else set()
    digests: dict[str, str] = {}
    while waiting:
        each = waiting.pop()
        # Unlike Path's own methods, lexists does not raise on a name that is too long.
        if each in seen or not each.is_relative_to(source) or not os.path.lexists(each):
            continue
        seen.add(each)
        name = str(each.relative_to(source))
        if each.is_symlink():
            digests[name] = str(each.readlink())
            waiting.append(Path(os.path.realpath(each)))
        elif each.is_dir():
            waiting += _children(each)
        elif each.is_file():
            digests[name] = _digest(each)
            if each.name.endswith(_CONFIGURATION):
                waiting += _reached_from(each, module)
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _children(folder: Path) -> list[Path]:
    """Leaves out what differs from one `tofu init` to the next."""
    if folder.name == ".terraform":
        return [each for each in (folder / "modules").glob("*") if each.is_dir()]
    return [each for each in folder.iterdir() if each.name != ".git"]


def _digest(file: Path) -> str:
    if file.name == ".terraform.lock.hcl":  # Its hashes depend on the runner's architecture.
        return hashlib.sha256(b"".join(_LOCKED_VERSION.findall(file.read_bytes()))).hexdigest()
    if file.suffix.lower() in (".yaml", ".yml"):
        return hashlib.sha256(_APPROVAL.sub(b"", file.read_bytes())).hexdigest()
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()


def _reached_from(file: Path, module: Path) -> Iterator[Path]:
    """Yields what each path with `..` in the file may name, from its own folder or the root's.

    A path that is completed at run time, such as "../envs/${var.name}", counts as its whole folder.
    """
    text = file.read_text(errors="replace")
    for match in _UPWARD_PATH.finditer(text):
        path = match[0]
        if text.startswith(("$", "%", "*"), match.end()):
            path = path.rpartition("/")[0] or path
        for folder in file.parent, module:
            yield Path(os.path.realpath(folder / path))
