"""The Runner service: which call may follow which, and what each one leaves behind."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import TypeVar

from midplan.proto.v1 import runner_pb2 as pb
from midplan.proto.v1.runner_pb2_grpc import RunnerServicer
from midplan.runner.apply import ApplyRun
from midplan.runner.describe import describe
from midplan.runner.environment import identity
from midplan.runner.failures import StoppingError, bad_input, out_of_order
from midplan.runner.jobs import Jobs, in_thread
from midplan.runner.lease import Lease
from midplan.runner.tofu import Changes, Tofu
from midplan.runner.tree import Limits
from midplan.runner.upload import receive
from midplan.runner.workspace import Workspace, redactor_for

T = TypeVar("T")

_KEPT_APPLIES = 16
# These become tofu's arguments, so neither may look like a flag.
_WORKSPACE = re.compile(r"(\w[\w.-]{0,199})?", re.ASCII)
_LOCK_ID = re.compile(r"(?!-)[!-~]{1,200}")


class Runner(RunnerServicer):
    def __init__(
        self, program: str, env: Mapping[str, str], work_dir: Path, jobs: Jobs, lease: Lease
    ) -> None:
        self._program = program
        self._env = env
        self._files = Workspace(work_dir)
        self._jobs = jobs
        self._lease = lease
        self._uploaded = False
        self._tofu: Tofu | None = None
        self._saved_plan: tuple[str, Changes] | None = None
        self._applies: dict[str, ApplyRun] = {}

    async def Upload(
        self, request_iterator: AsyncIterator[pb.UploadRequest], context: object
    ) -> pb.UploadReply:
        async def job() -> pb.UploadReply:
            self._uploaded = False
            self._forget_init()
            await in_thread(self._files.clear)
            requests, files = aiter(request_iterator), self._files
            await receive(requests, files.source, files.spool, Limits(), self._lease.ask)
            await self._lease.first_try()
            self._uploaded = True
            return pb.UploadReply(identity=self._identity())

        return await self._between_applies(job)

    async def Init(self, request: pb.InitRequest, context: object) -> pb.InitReply:
        if not _WORKSPACE.fullmatch(request.workspace):
            raise bad_input(
                f"{request.workspace[:200]!r} is not a workspace name. "
                "Use up to 200 letters, digits and any of _.- and start with a letter or digit"
            )

        async def job() -> pb.InitReply:
            if not self._uploaded:
                raise out_of_order("there is no source. Call Upload first")
            self._forget_init()
            redactor = await in_thread(redactor_for, request)
            module = await in_thread(self._files.configure, request)
            env = dict(self._env)
            if request.cli_config:
                env["TF_CLI_CONFIG_FILE"] = str(self._files.cli_config)
            tofu = Tofu(self._program, env, self._files, module, redactor, self._lease)
            await tofu.init(request.workspace)
            self._tofu = tofu
            return pb.InitReply(identity=self._identity())

        return await self._between_applies(job)

    async def Plan(self, request: pb.PlanRequest, context: object) -> pb.PlanReply:
        if not request.run_id:
            raise bad_input("a Plan needs a run ID, by which Apply can name it")

        async def job() -> pb.PlanReply:
            tofu = self._initialised()
            if request.run_id in self._applies:
                raise out_of_order("that run ID has been applied. Plan under a new one")
            self._saved_plan = None
            changes = await tofu.plan(destroy=request.destroy)
            reply = pb.PlanReply(has_changes=changes.any, summary=changes.planned)
            if request.describe:
                reply.changes_digest, reply.readable = await describe(tofu)
            if request.want_outputs and not changes.any:
                reply.outputs.extend(await tofu.outputs())
            self._saved_plan = (request.run_id, changes)
            reply.identity.CopyFrom(self._identity())
            return reply

        return await self._between_applies(job)

    async def Apply(self, request: pb.ApplyRequest, context: object) -> pb.ApplyReply:
        if request.attach_only and request.run_id not in self._applies:
            self._saved_plan = None  # or a first call that is still on its way could yet start it
        apply = self._applies.get(request.run_id) or self._start_apply(request)
        if request.attach_only and apply.unsaved:
            apply.resume()
            raise apply.unsaved_error("Another push has begun.")
        return await apply.result(want_outputs=request.want_outputs)

    async def ForceUnlock(
        self, request: pb.ForceUnlockRequest, context: object
    ) -> pb.ForceUnlockReply:
        if not _LOCK_ID.fullmatch(request.lock_id):
            raise bad_input(f"{request.lock_id[:200]!r} is not a lock ID. Use the lock's own")

        async def job() -> pb.ForceUnlockReply:
            await self._initialised().force_unlock(request.lock_id)
            return pb.ForceUnlockReply(identity=self._identity())

        # Unsaved state is no bar here: someone else's lock may be what keeps it unsaved.
        self._refuse_if_applying()
        return await self._jobs.run(job)

    @property
    def has_applies(self) -> bool:
        return bool(self._applies)

    @property
    def has_unsaved_state(self) -> bool:
        return any(apply.unsaved or apply.lost for apply in self._applies.values())

    async def stop(self) -> None:
        """Returns once no tofu is running, and unsaved state has had its last chance."""
        await self._jobs.stop()
        for apply in self._applies.values():
            if apply.unsaved:
                apply.resume()
        await self._jobs.stop()

    def _identity(self) -> pb.Identity:
        ours = identity()
        ours.lease_seconds = self._lease.seconds
        ours.why_no_lease = "" if self._lease.seconds else self._lease.problem
        return ours

    def _start_apply(self, request: pb.ApplyRequest) -> ApplyRun:
        self._require_no_apply()
        if self._saved_plan is None or self._saved_plan[0] != request.run_id:
            raise out_of_order(f"run {request.run_id[:200]!r} has no saved plan. Call Plan first")
        changes, self._saved_plan = self._saved_plan[1], None
        apply = ApplyRun(
            self._initialised(), changes, self._jobs, want_outputs=request.want_outputs
        )
        self._applies[request.run_id] = apply
        if len(self._applies) > _KEPT_APPLIES:
            del self._applies[next(iter(self._applies))]
        return apply

    async def _between_applies(self, job: Callable[[], Awaitable[T]]) -> T:
        async def checked() -> T:
            # An Apply may have begun while this job waited for its turn.
            self._require_no_apply()
            return await job()

        self._require_no_apply()
        return await self._jobs.run(checked)

    def _require_no_apply(self) -> None:
        self._refuse_if_applying()
        for run_id, apply in self._applies.items():
            if apply.unsaved:
                raise out_of_order(f"run {run_id!r} has unsaved state. Call Apply to push it")

    def _refuse_if_applying(self) -> None:
        if self._jobs.stopping.is_set():
            raise StoppingError
        for run_id, apply in self._applies.items():
            if apply.running:
                raise out_of_order(f"run {run_id!r} is being applied. Call Apply to wait for it")

    def _initialised(self) -> Tofu:
        if self._tofu is None:
            raise out_of_order("the module is not initialised. Call Init first")
        return self._tofu

    def _forget_init(self) -> None:
        self._tofu = self._saved_plan = None
        for apply in self._applies.values():
            apply.superseded = True
