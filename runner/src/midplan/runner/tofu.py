"""The tofu commands that the runner uses, bound to one initialised module."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from midplan.proto.v1.runner_pb2 import Failure, Output
from midplan.runner import exact_json
from midplan.runner.failures import FailureError
from midplan.runner.jobs import in_thread
from midplan.runner.lease import Lease
from midplan.runner.process import run_process
from midplan.runner.redaction import Redactor
from midplan.runner.transcript import Transcript
from midplan.runner.workspace import Workspace

# Waiting for a lock is the controller's business: it can say who holds it.
_NO_WAIT = "-lock-timeout=0s"
_HAS_CHANGES = 2
_WRITES_STATE = ("init", "workspace select", "apply", "state push")
# A client drops a reply of over 4 MiB, and cannot then tell what became of the call.
_MAX_OUTPUT_BYTES = 3 << 20


@dataclass(frozen=True)
class Changes:
    any: bool
    add: int = 0
    change: int = 0
    destroy: int = 0

    @property
    def planned(self) -> str:
        return f"{self.add} to add, {self.change} to change, {self.destroy} to destroy"

    @property
    def applied(self) -> str:
        return f"{self.add} added, {self.change} changed, {self.destroy} destroyed"


@dataclass(frozen=True)
class Tofu:
    """A method that returns a Transcript leaves the verdict to its caller. The others raise."""

    program: str
    env: Mapping[str, str]
    files: Workspace
    module: Path
    redactor: Redactor
    lease: Lease

    async def init(self, workspace: str) -> None:
        _check(await self._run("init", "-json", _NO_WAIT))
        if workspace not in ("", "default"):
            _check(await self._run("workspace select", "-or-create", workspace))

    async def plan(self, *, destroy: bool) -> Changes:
        flags = ["-json", _NO_WAIT, "-detailed-exitcode", f"-out={self.files.plan}"]
        said = await self._run("plan", *flags, *["-destroy"] * destroy)
        # A Go program that crashes also exits 2, but not after a summary.
        if said.status != _HAS_CHANGES or said.changes is None:
            _check(said)
        counts = said.changes or {}
        return Changes(
            said.status == _HAS_CHANGES,
            *(counts.get(key, 0) for key in ("add", "change", "remove")),
        )

    async def apply(self, stopping: asyncio.Event) -> Transcript:
        interrupt = stopping, self.lease.must_interrupt
        return await self._run(
            "apply", "-json", _NO_WAIT, str(self.files.plan), interrupt=interrupt
        )

    async def push_state(self, state: bytes) -> Transcript:
        """Through a pipe, so that state which was encrypted never lies on a disk in the clear."""
        return await self._run("state push", _NO_WAIT, "-", stdin=state)

    async def read_state_file(self, file: Path) -> bytes:
        """Returns it in the clear, which is the only form that `state push` can read.

        Only tofu can decrypt it, and only as a back end's state. So it becomes one for a moment.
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

    async def show_plan(self, *flags: str) -> bytes:
        return await self._read("show", *flags, str(self.files.plan))

    async def pull_state(self) -> bytes:
        return await self._read("state pull")

    async def outputs(self) -> list[Output]:
        outputs = exact_json.loads(await self._read("output", "-json"))
        found = [
            Output(name=name, json_value=exact_json.dumps(output["value"]))
            for name, output in outputs.items()
        ]
        if sum(output.ByteSize() for output in found) > _MAX_OUTPUT_BYTES:
            largest = max(found, key=Output.ByteSize).name
            message = f"the outputs are over the limit of 3 MiB. The largest is {largest}"
            raise FailureError(Failure.TOFU_FAILED, f"{message}: shrink it or remove it")
        return found

    async def _read(self, command: str, *args: str) -> bytes:
        return bytes(_check(await self._run(command, *args, capture=True)).stdout)

    async def _run(
        self,
        command: str,
        *args: str,
        capture: bool = False,
        interrupt: Sequence[asyncio.Event] = (),
        stdin: bytes = b"",
    ) -> Transcript:
        if writes_state := command in _WRITES_STATE:
            self.lease.require()
        # Every command gets the variables, since back ends and state encryption may use them.
        # Named on the command line, they beat any tfvars file in the module.
        common = ["-no-color", f"-var-file={self.files.variables}"]
        said = Transcript(command, self.redactor, capture=capture)
        status = await run_process(
            [self.program, *command.split(), *common, *args],
            cwd=self.module,
            env=self.env,
            on_output=said.feed,
            interrupt=interrupt,
            kill=self.lease.must_kill if writes_state else None,
            stdin=stdin,
        )
        said.finish(status)
        if writes_state and not interrupt and said.killed and self.lease.must_kill.is_set():
            message = f"tofu {command} was killed, because {self.lease.lapse}"
            raise FailureError(Failure.LEASE_LAPSED, message, may_hold_lock=True)
        return said


def _check(said: Transcript) -> Transcript:
    if said.status != 0:
        raise said.failure()
    return said
