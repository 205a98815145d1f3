"""The work folder: the uploaded source, and the files that Init adds. Every method blocks.

The runner's own files lie beside the source, where no upload can name them.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from midplan.proto.v1.runner_pb2 import InitRequest, Variable
from midplan.runner import exact_json
from midplan.runner.failures import bad_input
from midplan.runner.redaction import Redactor, secrets_in_config, secrets_in_value
from midplan.runner.tree import relative_path

_OVERRIDE = re.compile(r"(.*_)?override\.(tf|tofu)(\.json)?", re.DOTALL)


class Workspace:
    def __init__(self, work_dir: Path) -> None:
        self.source = work_dir / "source"
        self._private = work_dir / "private"
        self.spool = self._private / "upload"
        self.plan = self._private / "saved.tfplan"
        self.variables = self._private / "variables.tfvars.json"
        self.cli_config = self._private / "cli.tfrc"
        self._override: Path | None = None

    def clear(self) -> None:
        self._override = None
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
        self.variables.write_text(_tfvars(request.variables), encoding="utf-8")
        self.cli_config.write_text(request.cli_config, encoding="utf-8")
        # tofu would take its back end and workspace from here, whoever left it.
        remove(module / ".terraform")
        if self._override:
            remove(self._override)
            self._override = None
        if request.backend_hcl.strip():
            override = module / _last_override_name(module)
            override.write_text(f"terraform {{\n{request.backend_hcl}\n}}\n", encoding="utf-8")
            self._override = override
        return module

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


def redactor_for(request: InitRequest) -> Redactor:
    def secrets() -> Iterator[str]:
        yield from secrets_in_value(list(request.secrets))
        yield from secrets_in_config(request.cli_config)
        yield from secrets_in_config(request.backend_hcl)
        for variable in request.variables:
            if variable.secret:
                yield from secrets_in_value(_value(variable))

    return Redactor(secrets())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _tfvars(variables: Sequence[Variable]) -> str:
    """JSON, because there tofu reads `${...}` as text. The last variable of a name wins."""
    for variable in variables:
        _value(variable)
    values = {variable.name: variable.json_value for variable in variables}
    pairs = (f"{json.dumps(name)}: {value}" for name, value in values.items())
    return "{" + ",\n".join(pairs) + "}\n"


def _value(variable: Variable) -> object:
    try:
        return exact_json.loads(variable.json_value)
    except (ValueError, RecursionError):
        raise bad_input(
            f"the value of variable {variable.name[:200]!r} is not JSON. Put text in double quotes"
        ) from None


def _last_override_name(module: Path) -> str:
    """tofu merges override files in order of name, so ours extends the name of the last one."""
    theirs = [path.name for path in module.iterdir() if _OVERRIDE.fullmatch(path.name)]
    last = max((name for name in theirs if not name.startswith(".")), key=os.fsencode, default="")
    # A .tofu file hides the .tf file of the same name, and nothing can hide it.
    name = f"{last}_midplan_override.tofu".removeprefix("" if last else "_")
    if len(os.fsencode(name)) > 255:
        raise bad_input(f"the name of the override file {last!r} is too long. Shorten it")
    return name
