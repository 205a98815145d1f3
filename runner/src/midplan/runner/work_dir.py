"""The runner's work folder: the uploaded source, and the files that Init adds.

The runner's own files lie beside the source, where no upload can name them. Every method blocks.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from midplan.proto.v1.runner_pb2 import InitRequest, MappedFile, Variable
from midplan.runner.failures import bad_input
from midplan.runner.source_tree import relative_path, write_error

_OVERRIDE = re.compile(r"(.*_)?override\.(tf|tofu)(\.json)?", re.DOTALL)


class WorkDir:
    def __init__(self, work_dir: Path, home: Path) -> None:
        self._home = home
        self.source = work_dir / "source"
        self._private = work_dir / "private"
        self.spool = self._private / "upload"
        self.candidate = self._private / "candidate"
        self.plan = self._private / "saved.tfplan"
        self.variables = self._private / "variables.tfvars.json"
        self.cli_config = self._private / "cli.tfrc"
        self.backend_override: Path | None = None
        self._scratch = self._private / "scratch"
        self._added_by_init: list[Path] = []

    def clear(self) -> None:
        self._undo_init()
        for folder in (self.source, self._private):
            remove(folder)
            folder.mkdir(mode=0o700)

    def configure(self, request: InitRequest) -> Path:
        """Writes what `tofu init` needs, and returns the root module's folder."""
        module = self.source / relative_path(request.path)
        if not os.path.isdir(module):  # noqa: PTH112 - Path.is_dir raises on a name too long
            raise bad_input(
                f"the source has no folder {request.path!r}. Set the path to the root module's"
            )
        _refuse_template(module)
        self.write_variables(request.variables)
        self.cli_config.write_text(request.cli_config, encoding="utf-8")
        # tofu would take its back end and workspace from this folder, even if it was uploaded.
        remove(module / ".terraform")
        self._undo_init()
        for file in request.mapped_files:
            self._write_mapped_file(file, module)
        self.backend_override = None
        if request.backend_hcl.strip():
            override = self.backend_override = module / _last_override_name(module)
            override.write_text(f"terraform {{\n{request.backend_hcl}\n}}\n", encoding="utf-8")
            self._added_by_init.append(override)
        return module

    def write_variables(self, variables: Sequence[Variable]) -> None:
        """Writes JSON, in which tofu reads `${...}` as text. The last variable of a name wins."""
        values = {variable.name: variable.json_value for variable in variables}
        pairs = (f"{json.dumps(name)}: {value}" for name, value in values.items())
        self.variables.write_text("{" + ",\n".join(pairs) + "}\n", encoding="utf-8")

    def find_var_file(self, name: str) -> Path:
        file = self.source / relative_path(name.lstrip("/"))
        if not os.path.isfile(file):  # noqa: PTH113 - Path.is_file raises on a name too long
            raise bad_input(
                f"the source has no tfvars file {name[:200]!r}. "
                "Give its path from the top of the source, not from the module"
            )
        return file

    def write_scratch_module(self, expression: str) -> Path:
        """Writes a module whose one variable, `value`, is set to the HCL expression."""
        self._scratch.mkdir(exist_ok=True)
        (self._scratch / "main.tf").write_text('variable "value" { type = any }\n', "utf-8")
        tfvars = f"value = (\n{expression}\n)\n"
        (self._scratch / "terraform.tfvars").write_text(tfvars, "utf-8", errors="replace")
        return self._scratch

    @contextmanager
    def local_back_end(self, module: Path, state: Path) -> Iterator[Path]:
        """For the length of the block, the module's back end is a copy of the file `state`.

        Yields a folder for TF_DATA_DIR, so that the real back end's settings stay as they are.
        """
        data, override = self._private / "local", module / _last_override_name(module)
        try:
            data.mkdir()
            shutil.copyfile(state, data / "copy.tfstate")
            for installed in "modules", "providers":
                (module / ".terraform" / installed).mkdir(parents=True, exist_ok=True)
            (data / "modules").symlink_to(module / ".terraform" / "modules")
            path = json.dumps(str(data / "copy.tfstate"), ensure_ascii=False)
            override.write_text(f'terraform {{\nbackend "local" {{ path = {path} }}\n}}\n', "utf-8")
            yield data
        finally:
            remove(override)
            remove(data)

    def _write_mapped_file(self, file: MappedFile, module: Path) -> None:
        folder = {MappedFile.WORKSPACE: module, MappedFile.HOME: self._home}.get(file.location)
        path = relative_path(file.path.lstrip("/"))
        if folder is None or not path.parts:
            raise bad_input("a mapped file lacks its location or its path. Give it both")
        target = folder / path
        try:
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # If the name is a link, writing to it would change the file that it points to.
            target.unlink(missing_ok=True)
            target.touch(mode=0o600)
            self._added_by_init.append(target)
            target.write_bytes(file.content)
        except OSError as error:
            raise write_error(file.path, error) from None

    def _undo_init(self) -> None:
        while self._added_by_init:
            remove(self._added_by_init.pop())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _refuse_template(module: Path) -> None:
    """tofu-controller renders main.tf.tpl. A plan without it would destroy what it declares."""
    if (module / "main.tf.tpl").exists():
        raise bad_input(
            "the module has a main.tf.tpl, and midplan does not render Go templates. "
            "Replace it with a main.tf, which can read var.values"
        )


def _last_override_name(module: Path) -> str:
    """tofu merges override files in order of name, so ours extends the name of the last one."""
    theirs = [path.name for path in module.iterdir() if _OVERRIDE.fullmatch(path.name)]
    last = max((name for name in theirs if not name.startswith(".")), key=os.fsencode, default="")
    # A .tofu file hides the .tf file of the same name, and nothing can hide it.
    name = f"{last}_midplan_override.tofu".removeprefix("" if last else "_")
    if len(os.fsencode(name)) > 255:
        raise bad_input(f"the name of the override file {last!r} is too long. Shorten it")
    return name
