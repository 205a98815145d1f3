"""The tofu commands that the runner uses, bound to one root module."""

import asyncio
import base64
import json
import re
import shlex
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from midplan.proto.v1.runner_pb2 import Failure, InitRequest, Output, PlanRequest
from midplan.runner import exact_json
from midplan.runner.command_output import CommandOutput
from midplan.runner.failures import FailureError
from midplan.runner.jobs import in_thread
from midplan.runner.lease import Lease
from midplan.runner.plan import Changes, Json, summarize, summarize_counts
from midplan.runner.process import STDOUT, run_process
from midplan.runner.redaction import Redactor
from midplan.runner.work_dir import WorkDir

# The controller does the waiting for a lock, because it can tell the user who holds it.
_NO_WAIT = "-lock-timeout=0s"
_EXIT_HAS_CHANGES = 2
_STALE_LOCK = "must use tofu init -upgrade"
_WRITES_STATE = ("init", "workspace select", "apply", "state push")
# Later versions need the variables again, because a saved plan leaves out the ephemeral ones.
_REFUSES_VARIABLES_WITH_A_PLAN = ("1.9.", "1.10.")
# tofu 1.12 prints warnings to standard output, even before and after a JSON document. The document
# is either one line, or is indented and ends with a line that holds only a brace.
_JSON_DOCUMENT = re.compile(rb"^\{[^\n]*\}$|^\{$.*?^\}$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Tofu:
    """A method that returns a CommandOutput does not raise if tofu fails. The others do."""

    program: str
    env: Mapping[str, str]
    files: WorkDir
    module: Path
    var_files: Sequence[Path]
    redactor: Redactor
    lease: Lease
    version: str = ""

    async def variable_types(self) -> dict[str, Any]:
        """Maps each name to a type such as "number" or ["list", "string"], or to None for `any`.

        The result is empty before tofu 1.11, or if the module has an error, which init will report.
        """
        variables = (await self._declarations()).get("variables", {})
        return {name: variable.get("type") for name, variable in variables.items()}

    async def _declarations(self) -> Json:
        result = await self._run("show", "-json", "-module=.", capture=True)
        return json.loads(_json_in(result))["root_module"] if result.status == 0 else {}

    async def hcl_to_json(self, expression: str) -> str | None:
        """Evaluates a constant in a module of its own. Returns None if it is not one.

        tofu's output is not logged, because an error can quote a part of a secret.
        """
        stdout = bytearray()

        def keep_stdout(fd: int, data: bytes) -> None:
            if fd == STDOUT:
                stdout.extend(data)

        status = await run_process(
            [self.program, "console", "-no-color"],
            cwd=await in_thread(self.files.write_scratch_module, expression),
            env={name: value for name, value in self.env.items() if not name.startswith("TF_")},
            on_output=keep_stdout,
            # The console prints a string with HCL's escapes, and base64 needs none of them.
            stdin=b"base64encode(jsonencode(var.value))\n",
        )
        if status != 0:
            return None
        return base64.b64decode(stdout.split()[-1].strip(b'"')).decode()

    async def init(self, request: InitRequest) -> "Tofu":
        """Returns a copy that knows which version of tofu it runs."""
        # Back-end settings can be secret, so they go in the environment and not on the command
        # line. Only init gets them, and init runs no provisioner.
        settings = [f"-backend-config={s.name}={s.value}" for s in request.backend_settings]
        arguments = f"{self.env.get('TF_CLI_ARGS_init', '')} {shlex.join(settings)}".strip()
        with_settings = replace(self, env={**self.env, "TF_CLI_ARGS_init": arguments})
        flags = ["-upgrade"] if request.upgrade else []
        result = await with_settings._run("init", "-json", _NO_WAIT, *flags)
        if result.status and request.upgrade_if_required and _STALE_LOCK in result.diagnostics():
            result = await with_settings._run("init", "-json", _NO_WAIT, "-upgrade")
        _check(result)
        if request.workspace not in ("", "default"):
            _check(await self._run("workspace select", "-or-create", request.workspace))
        return replace(self, version=result.tofu_version)

    async def plan(self, request: PlanRequest) -> Changes | None:
        """Saves a plan. Returns its changes, or None if only the plan's JSON can tell them."""
        flags = ["-json", "-detailed-exitcode", f"-out={self.files.plan}"]
        flags.append(f"-lock-timeout={round(request.lock_timeout_seconds * 1000)}ms")
        flags += [f"-target={address}" for address in request.targets]
        if request.destroy:
            flags.append("-destroy")
        if request.skip_lock:
            flags.append("-lock=false")
        result = await self._run("plan", *flags)
        # A Go program that crashes also exits with 2, but it prints no summary first.
        if result.status == _EXIT_HAS_CHANGES and result.summary:
            return summarize_counts(result.summary) if result.only_plain_changes else None
        _check(result)
        return summarize({})

    async def apply(
        self, parallelism: int, stopping: asyncio.Event, old_values: Callable[[str], list[str]]
    ) -> CommandOutput:
        flags = ["-json", _NO_WAIT]
        if parallelism:
            flags.append(f"-parallelism={parallelism}")
        interrupt = stopping, self.lease.must_interrupt
        return await self._run(
            "apply", *flags, str(self.files.plan), interrupt=interrupt, old_values=old_values
        )

    async def push_state(self, state: bytes) -> CommandOutput:
        """Sends the state through a pipe, so that decrypted state is never written to a disk."""
        return await self._run("state push", _NO_WAIT, "-", stdin=state)

    async def read_state_file(self, file: Path) -> bytes:
        """Returns the state decrypted, which is the only form that `state push` can read.

        tofu decrypts only a back end's state, so the file briefly becomes a local back end.
        """
        state = await in_thread(file.read_bytes)
        if "encrypted_data" not in json.loads(state):
            return state
        with self.files.local_back_end(self.module, file) as data:
            # The user's own arguments to init are meant for the real back end.
            local = replace(
                self, env={**self.env, "TF_DATA_DIR": str(data), "TF_CLI_ARGS_init": ""}
            )
            offline = "-get=false", f"-plugin-dir={self.module / '.terraform' / 'providers'}"
            _check(
                await local._run("init", "-json", "-reconfigure", "-lockfile=readonly", *offline)
            )
            return await local.pull_state()

    async def force_unlock(self, lock_id: str) -> None:
        _check(await self._run("force-unlock", "-force", lock_id))

    async def plan_as_text(self) -> str:
        result = _check(await self._run("show", str(self.files.plan), capture=True))
        return result.stdout.decode(errors="replace")

    async def plan_as_json(self) -> Json:
        document = await self._read_json("show", "-json", str(self.files.plan))
        plan: Json = await in_thread(exact_json.loads, document)
        return plan

    async def planned_state(self) -> Json:
        """Returns the state that the saved plan was made against."""
        return await in_thread(_state_in_plan, self.files.plan) or await self.state()

    async def state(self) -> Json:
        return await in_thread(_as_state, await self.pull_state())

    async def pull_state(self) -> bytes:
        return await self._read_json("state pull")

    async def outputs(self, wanted: Sequence[str]) -> list[Output]:
        """tofu stores no output that is null, so the module is asked about any that is wanted."""
        outputs = exact_json.loads(await self._read_json("output", "-json"))
        values = {name: exact_json.dumps(output["value"]) for name, output in outputs.items()}
        if missing := set(wanted) - values.keys():
            declared = (await self._declarations()).get("outputs", {})
            values |= dict.fromkeys(missing & declared.keys(), "null")
        return [
            Output(name=name, json_value=value, size=len(value.encode()))
            for name, value in values.items()
        ]

    async def _read_json(self, command: str, *args: str) -> bytes:
        return _json_in(_check(await self._run(command, *args, capture=True)))

    async def _run(
        self,
        command: str,
        *args: str,
        capture: bool = False,
        interrupt: Sequence[asyncio.Event] = (),
        stdin: bytes = b"",
        old_values: Callable[[str], list[str]] = lambda address: [],
    ) -> CommandOutput:
        if writes_state := command in _WRITES_STATE:
            self.lease.require()
        # Every command gets the variables, since back ends and state encryption may use them.
        # A file named on the command line overrides the tfvars files that tofu finds by itself.
        var_files = [f"-var-file={file}" for file in (self.files.variables, *self.var_files)]
        if command == "apply" and self.version.startswith(_REFUSES_VARIABLES_WITH_A_PLAN):
            var_files = []
        result = CommandOutput(command, self.redactor, capture=capture, old_values=old_values)
        guard = self.lease.pause_at_lapse if command == "apply" else self.lease.kill_at_lapse
        status = await run_process(
            [self.program, *command.split(), "-no-color", *var_files, *args],
            cwd=self.module,
            env=self.env,
            on_output=result.feed,
            interrupt=interrupt,
            guard=guard if writes_state else None,
            stdin=stdin,
        )
        result.finish(status)
        if writes_state and not interrupt and result.killed and self.lease.must_kill.is_set():
            message = f"tofu {command} was killed, because {self.lease.lapse}"
            raise FailureError(Failure.LEASE_LAPSED, message, may_hold_lock=True)
        return result


def _check(result: CommandOutput) -> CommandOutput:
    if result.status != 0:
        raise result.failure()
    return result


def _json_in(result: CommandOutput) -> bytes:
    match = _JSON_DOCUMENT.search(result.stdout)
    return bytes(match[0]) if match else b""


def _as_state(document: bytes) -> Json:
    state: Json = exact_json.loads(document.strip() or b"{}")
    return state


def _state_in_plan(plan: Path) -> Json | None:
    """Returns None if the plan is encrypted, and so is not a zip file."""
    try:
        with zipfile.ZipFile(plan) as archive:
            refreshed, stored = (_as_state(archive.read(n)) for n in ("tfstate", "tfstate-prev"))
    except (zipfile.BadZipFile, KeyError):
        return None
    # Only the first has the lineage and the serial, and it lacks what the refresh found missing.
    return refreshed | {"resources": stored["resources"]}
