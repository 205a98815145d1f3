"""The Runner service. It keeps the calls in order, and remembers the saved plan and each Apply."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from midplan.proto.v1 import runner_pb2 as pb
from midplan.proto.v1.runner_pb2_grpc import RunnerServicer
from midplan.runner import messages, readable_plan, state
from midplan.runner.apply import ApplyRun, SavedPlan
from midplan.runner.environment import identity
from midplan.runner.failures import StoppingError, out_of_order
from midplan.runner.jobs import Jobs, in_thread
from midplan.runner.lease import Lease
from midplan.runner.module_digest import module_digest
from midplan.runner.old_values import hide_in_text, only_in_state
from midplan.runner.plan import Json, changes_digest, summarize
from midplan.runner.redaction import redactor_for, secrets_in_variables
from midplan.runner.source_tree import Limits
from midplan.runner.targets import check_targets
from midplan.runner.tofu import Tofu
from midplan.runner.upload import read_manifest, receive
from midplan.runner.variables import convert_text
from midplan.runner.work_dir import WorkDir, remove

T = TypeVar("T")

_KEPT_APPLIES = 16


class Runner(RunnerServicer):
    def __init__(
        self, program: str, env: Mapping[str, str], work_dir: Path, jobs: Jobs, lease: Lease
    ) -> None:
        self._program = program
        self._env = env
        self._files = WorkDir(work_dir, Path(env["HOME"]))
        self._jobs = jobs
        self._lease = lease
        self._uploaded = False
        self._tofu: Tofu | None = None
        self._init = pb.InitRequest()
        self._digest_as_uploaded = ""
        self._saved_plan: SavedPlan | None = None
        self._applies: dict[str, ApplyRun] = {}

    async def Upload(
        self, request_iterator: AsyncIterator[pb.UploadRequest], context: object
    ) -> pb.UploadReply:
        async def job() -> pb.UploadReply:
            requests, files = aiter(request_iterator), self._files
            manifest = await read_manifest(requests, Limits())
            if manifest.compare_only:
                same = await self._is_same_module(manifest, requests)
                return pb.UploadReply(identity=self._identity(), same_module=same)
            self._uploaded = False
            self._forget_init()
            await in_thread(files.clear)
            if manifest.HasField("lease"):
                self._lease.request(manifest.lease)
            await receive(manifest, requests, files.source, files.spool, Limits())
            await self._lease.wait_for_first_attempt()
            self._uploaded = True
            return pb.UploadReply(identity=self._identity())

        return await self._between_applies(job)

    async def Init(self, request: pb.InitRequest, context: object) -> pb.InitReply:
        messages.check_init(request)

        async def job() -> pb.InitReply:
            if not self._uploaded:
                raise out_of_order("there is no source. Call Upload first")
            self._forget_init()
            files = self._files
            self._init = request
            self._digest_as_uploaded = await in_thread(module_digest, files.source, request)
            tofu = await self._configure(request)
            self._tofu = await tofu.init(request)
            digest = await in_thread(module_digest, files.source, request, files.backend_override)
            return pb.InitReply(identity=self._identity(), module_digest=digest)

        return await self._between_applies(job)

    async def Plan(self, request: pb.PlanRequest, context: object) -> pb.PlanReply:
        messages.check_plan(request)

        async def job() -> pb.PlanReply:
            tofu = self._initialised()
            if request.run_id in self._applies:
                raise out_of_order("that run ID has been applied. Plan under a new one")
            self._saved_plan = None
            changes, plan = await tofu.plan(request), {}
            # The JSON costs another tofu process, which starts every provider again.
            targets = [] if request.targets_may_be_gone else list(request.targets)
            if changes is None or request.describe or targets:
                plan = await tofu.plan_as_json()
                changes = summarize(plan)
            prior_state = await tofu.planned_state()
            if targets:
                await in_thread(check_targets, targets, plan, prior_state)
            reply = pb.PlanReply(
                has_changes=changes.any,
                creates=changes.creates,
                summary=changes.planned,
                state=state.describe(prior_state, tofu.module),
            )
            if request.describe:
                reply.MergeFrom(await _describe(tofu, request, plan, prior_state))
            if request.want_outputs and not changes.any:
                outputs = await tofu.outputs(request.output_selection.names)
                reply.outputs.extend(messages.select_outputs(outputs, request))
            self._saved_plan = SavedPlan(request.run_id, changes, prior_state)
            reply.identity.CopyFrom(self._identity())
            return reply

        return await self._between_applies(job)

    async def Apply(self, request: pb.ApplyRequest, context: object) -> pb.ApplyReply:
        if request.attach_only and request.run_id not in self._applies:
            # The original call may still be on its way, and must find no plan to apply.
            self._saved_plan = None
        apply = self._applies.get(request.run_id) or self._start_apply(request)
        if request.attach_only and apply.unsaved:
            apply.resume()
            raise apply.unsaved_error("Another push has begun.")
        return await apply.reply(request)

    async def ForceUnlock(
        self, request: pb.ForceUnlockRequest, context: object
    ) -> pb.ForceUnlockReply:
        messages.check_force_unlock(request)

        async def job() -> pb.ForceUnlockReply:
            await self._initialised().force_unlock(request.lock_id)
            return pb.ForceUnlockReply(identity=self._identity())

        # This call is allowed while state is unsaved, because the lock may be what blocks the push.
        self._refuse_if_applying()
        return await self._jobs.run(job)

    @property
    def has_applies(self) -> bool:
        return bool(self._applies)

    @property
    def has_unsaved_state(self) -> bool:
        return any(apply.unsaved or apply.lost for apply in self._applies.values())

    async def stop(self) -> None:
        """Returns once no tofu is running, after one last attempt to push unsaved state."""
        await self._jobs.stop()
        for apply in self._applies.values():
            if apply.unsaved:
                apply.resume()
        await self._jobs.stop()

    async def _is_same_module(
        self, manifest: pb.Manifest, requests: AsyncIterator[pb.UploadRequest]
    ) -> bool:
        self._initialised()
        folder = self._files.candidate
        try:
            await in_thread(folder.mkdir)
            await receive(manifest, requests, folder, self._files.spool, Limits())
            return await in_thread(module_digest, folder, self._init) == self._digest_as_uploaded
        finally:
            await in_thread(remove, folder)

    async def _configure(self, request: pb.InitRequest) -> Tofu:
        """Writes the files that the request describes, and returns a tofu that will read them."""
        files, env = self._files, dict(self._env)
        if request.cli_config:
            env["TF_CLI_CONFIG_FILE"] = str(files.cli_config)
        redactor = await in_thread(redactor_for, request, env)
        module = await in_thread(files.configure, request)
        var_files = [await in_thread(files.find_var_file, name) for name in request.var_files]
        tofu = Tofu(self._program, env, files, module, var_files, redactor, self._lease)
        if converted := await convert_text(request.variables, tofu):
            await in_thread(files.write_variables, [*request.variables, *converted])
            redactor = await in_thread(redactor.including, secrets_in_variables(converted))
        return replace(tofu, redactor=redactor)

    def _identity(self) -> pb.Identity:
        ours = identity()
        ours.protocol = pb.PROTOCOL_CURRENT
        ours.lease_seconds = self._lease.seconds
        ours.why_no_lease = "" if self._lease.seconds else self._lease.problem
        return ours

    def _start_apply(self, request: pb.ApplyRequest) -> ApplyRun:
        self._require_no_apply()
        if self._saved_plan is None or self._saved_plan.run_id != request.run_id:
            raise out_of_order(f"run {request.run_id[:200]!r} has no saved plan. Call Plan first")
        plan, self._saved_plan = self._saved_plan, None
        apply = ApplyRun(self._initialised(), plan, self._jobs, request)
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


async def _describe(
    tofu: Tofu, request: pb.PlanRequest, plan: Json, prior_state: Json
) -> pb.PlanReply:
    digest = await in_thread(changes_digest, plan, prior_state)
    old_values = await in_thread(only_in_state, plan, request.hide_old_values)
    if request.readable_as_json:
        readable = await in_thread(readable_plan.as_json, plan, tofu.redactor, old_values)
    else:
        shown = await in_thread(hide_in_text, await tofu.plan_as_text(), old_values)
        readable = await in_thread(readable_plan.as_text, shown, plan, tofu.redactor)
    return pb.PlanReply(
        changes_digest=digest, readable=readable.text, readable_shortened=readable.shortened
    )
