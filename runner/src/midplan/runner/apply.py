"""One Apply. It runs once, outlives its callers, and keeps its result for any later call."""

import asyncio
import json
import signal
import time
from contextlib import suppress
from dataclasses import dataclass

import structlog

from midplan.base.created import describe_created
from midplan.proto.v1.runner_pb2 import ApplyReply, ApplyRequest, Failure, Lock, Output, State
from midplan.runner import state
from midplan.runner.command_output import CommandOutput
from midplan.runner.environment import identity
from midplan.runner.failures import FailureError, StoppingError, out_of_order, shorten
from midplan.runner.jobs import Jobs, in_thread
from midplan.runner.messages import select_outputs
from midplan.runner.plan import Changes, Json
from midplan.runner.tofu import Tofu
from midplan.runner.work_dir import remove

log = structlog.get_logger()

_PUSH_DELAYS = (0.0, 0.5, 1.5)
_PUSH_DEADLINE = 90.0
_OUTPUT_DEADLINE = 90.0
_READ_BACK_DEADLINE = 15.0
_FIRST_CAUSE_BYTES = 1024


@dataclass(frozen=True)
class SavedPlan:
    run_id: str
    changes: Changes
    prior_state: Json


class ApplyRun:
    def __init__(self, tofu: Tofu, plan: SavedPlan, jobs: Jobs, request: ApplyRequest) -> None:
        self.unsaved = False
        self.lost = False
        # A later Upload or Init sets this, because `tofu output` would then read another module.
        self.superseded = False
        self._tofu = tofu
        self._changes = plan.changes
        self._state: State | None = None
        self._jobs = jobs
        self._errored_state = tofu.module / "errored.tfstate"
        self._unsaved_state = b""
        self._first_cause = ""
        self._want_outputs = request.want_outputs
        self._output_names = list(request.output_selection.names)
        self._parallelism = request.parallelism
        self._outputs: list[Output] | None = None
        self._failure: Failure | None = None
        # Each entry is the operation, start and end of a command that may have left a lock.
        self._lock_windows: list[tuple[str, float, float]] = []
        self._task = jobs.start(lambda: self._run(plan.prior_state))

    @property
    def running(self) -> bool:
        return not self._task.done()

    async def reply(self, request: ApplyRequest) -> ApplyReply:
        self._want_outputs |= request.want_outputs
        self.resume()
        await self._wait()
        outputs = self._outputs if request.want_outputs else None
        selected = select_outputs(outputs or [], request)
        return ApplyReply(summary=self._changes.applied, outputs=selected, state=self._state)

    async def _wait(self) -> None:
        """Waits for the Apply without cancelling it, unless it is paused."""
        lease, task = self._tofu.lease, self._task
        paused = asyncio.create_task(lease.paused.wait())
        try:
            await asyncio.wait([task, paused], return_when=asyncio.FIRST_COMPLETED)
        finally:
            paused.cancel()
        if not task.done():
            cause = f"tofu is paused, because {lease.lapse}"
            message = f"{cause}\nIt saves the state that it holds once the Lease is renewed."
            raise FailureError(
                Failure.STATE_UNSAVED, message, may_hold_lock=True, first_cause=cause
            )
        task.result()

    def resume(self) -> None:
        """Tries again whatever was left undone after tofu applied the plan."""
        if not self.running and (self.unsaved or self._lacks_outputs):
            self._task = self._jobs.start(self._finish)

    @property
    def _lacks_outputs(self) -> bool:
        return self._want_outputs and self._outputs is None and self._failure is None

    async def _run(self, prior_state: Json) -> None:
        # The Apply counts as failed until tofu succeeds, so an exception cannot look like success.
        self._failure = Failure(kind=Failure.TOFU_FAILED, message="tofu apply did not run")
        try:
            # An errored.tfstate from the upload or from an earlier Apply must never be pushed.
            await in_thread(remove, self._errored_state)
            if self._jobs.stopping.is_set():
                raise StoppingError
            old_values = state.old_values(prior_state)
            lease = self._tofu.lease
            started, lapses, pauses = time.time(), lease.lapses, lease.pauses
            result = await self._tofu.apply(self._parallelism, self._jobs.stopping, old_values)
        except FailureError as error:
            self._failure = error.failure
            raise
        except OSError as error:
            # Without a Failure, the controller would assume that tofu may still be running.
            failed = FailureError(Failure.TOFU_FAILED, f"tofu apply did not run: {error}")
            self._failure = failed.failure
            raise failed from None
        self._lock_windows.append(("OperationTypeApply", started, time.time()))
        self.lost, self._first_cause = result.state_lost, result.why_not_saved
        self.unsaved = not result.succeeded and not self.lost and self._errored_state.is_file()
        self._failure = self._classify(
            result, lapsed=lease.lapses > lapses, paused=lease.pauses > pauses
        )
        with suppress(OSError):
            await in_thread(remove, self._tofu.files.plan)
        await self._finish()

    def _classify(self, result: CommandOutput, *, lapsed: bool, paused: bool) -> Failure | None:
        """Returns how the Apply failed, if it did, on the assumption that its state gets saved."""
        created = describe_created(result.created)
        if self.lost:
            message = f"the new state could not be written anywhere.{created}\n"
            message += result.diagnostics()
            return Failure(kind=Failure.STATE_LOST, message=message, may_hold_lock=True)
        if result.succeeded or (self.unsaved and result.only_saving_failed):
            return None
        failure = result.failure().failure
        lease = self._tofu.lease
        interrupted = lapsed or self._jobs.stopping.is_set()
        # SIGINT kills tofu only before it has set its handler, and so before it changes anything.
        killed = result.killed and not (interrupted and result.status == -signal.SIGINT)
        if killed or paused or result.provider_died:
            failure.kind = Failure.TOFU_KILLED
            what = "tofu was killed" if killed else "a provider or a provisioner was killed"
            why = f", because {lease.lapse}" if lapsed else ""
            failure.message = f"{what}{why}.{created}\n{failure.message}"
        elif lapsed and failure.kind != Failure.LOCK_HELD:
            failure.kind = Failure.LEASE_LAPSED
            failure.message = f"tofu was interrupted, because {lease.lapse}\n{failure.message}"
        elif interrupted and failure.kind != Failure.LOCK_HELD:
            failure.kind = Failure.INTERRUPTED
            failure.message = f"the runner was told to stop during the apply\n{failure.message}"
        return failure

    async def _finish(self) -> None:
        if self.unsaved:
            await self._save()
        if failure := self._failure:
            lock = failure.lock if failure.HasField("lock") else None
            raise FailureError(
                failure.kind,
                failure.message,
                lock=lock,
                may_hold_lock=failure.may_hold_lock,
                first_cause=self._first_cause,
            )
        if self._state is None and not self.superseded:
            # The next Plan reads the state too, so failing here would only hide a success.
            with suppress(FailureError, OSError, TimeoutError, ValueError):
                async with asyncio.timeout(_READ_BACK_DEADLINE):
                    self._state = state.describe(await self._tofu.state(), self._tofu.module)
        if self._lacks_outputs:
            self._outputs = await self._read_outputs()

    async def _save(self) -> None:
        for delay in _PUSH_DELAYS:
            await asyncio.sleep(delay)
            try:
                async with asyncio.timeout(_PUSH_DEADLINE):
                    await self._unlock_and_push()
            except FailureError as error:
                cause = str(error)
            except TimeoutError:
                cause = f"the back end did not answer within {_PUSH_DEADLINE:.0f}s"
            except (OSError, ValueError) as error:
                cause = f"the runner could not read or push the file: {error}"
            else:
                log.info("state.pushed")
                self.unsaved = False
                if self._failure:
                    self._failure.may_hold_lock = False
                return
        log.error("state.unsaved", path=str(self._errored_state))
        raise self.unsaved_error(cause)

    def unsaved_error(self, cause: str) -> FailureError:
        return FailureError(
            Failure.STATE_UNSAVED,
            f"the new state could not be saved, and exists only at {self._errored_state}\n"
            f"Keep this pod until the back end takes it, or copy the file out.\n"
            f"{shorten(self._first_cause, _FIRST_CAUSE_BYTES)}\n{cause}",
            may_hold_lock=True,
            first_cause=self._first_cause,
        )

    async def _unlock_and_push(self) -> None:
        if not self._unsaved_state:
            self._unsaved_state = await self._tofu.read_state_file(self._errored_state)
        # A refused push is also the only way to learn who holds the lock, on any back end.
        result = await self._push()
        if (lock := result.blocking_lock) and self._is_ours(lock):
            await self._tofu.force_unlock(lock.id)
            result = await self._push()
        # The controller has no record of a push's lock and cannot release it, so try again here.
        if result.may_hold_lock or (result.status != 0 and not await self._already_saved()):
            raise result.failure()

    async def _already_saved(self) -> bool:
        """Detects a push whose reply was lost. It raised the serial, so every later push fails."""
        try:
            saved = json.loads(await self._tofu.pull_state())
            ours = json.loads(self._unsaved_state)
            return all(saved[key] == ours[key] for key in ("resources", "outputs"))
        except (FailureError, ValueError, KeyError):
            return False

    async def _push(self) -> CommandOutput:
        started = time.time()
        try:
            return await self._tofu.push_state(self._unsaved_state)
        finally:
            self._lock_windows.append(("state-push", started, time.time()))

    def _is_ours(self, lock: Lock) -> bool:
        return lock.owner == identity().lock_owner and any(
            lock.operation == operation and start <= lock.created <= end
            for operation, start, end in self._lock_windows
        )

    async def _read_outputs(self) -> list[Output]:
        if self.superseded:
            raise out_of_order("that Apply succeeded, but its module is gone. Plan for the outputs")
        try:
            async with asyncio.timeout(_OUTPUT_DEADLINE):
                return await self._tofu.outputs(self._output_names)
        except FailureError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"the back end did not answer within {_OUTPUT_DEADLINE:.0f}s"
        except OSError as error:
            cause = f"the runner could not start tofu: {error}"
        message = f"the apply succeeded, but its outputs could not be read\n{cause}"
        raise FailureError(Failure.TOFU_FAILED, message)
