"""The reference controller under one policy, as a Target.

The witness holds its run at the point until the fault is injected.
"""

import math
import os
import secrets
import shlex
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

from midplan.base.errors import MidplanError
from midplan.base.variables import PREFIX
from midplan.chaos.faults import ControllerKill, Fault, Hang
from midplan.chaos.points import Point
from midplan.chaos.victim import Missed, chaos_firings
from midplan.chaos.witness import Gate, Hold
from midplan.cluster.interface import SPARE
from midplan.controller import policies
from midplan.controller.settings import ControllerSettings
from midplan.controller.terraform.resource.status import TERRAFORMS
from midplan.kube import Json, Pod
from midplan.kube.resources import CONFIG_MAPS
from midplan.link import Policy
from midplan.lint.service_config import entry_for
from midplan.testbed.experiment.target import Operator, Snapshot, Target, Trial
from midplan.testbed.experiment.timers import AsWritten, Timers
from midplan.testbed.reference.observer import Observer
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup, open_reference
from midplan.testbed.stage import WaitTimeout
from midplan.testbed.stage.pods import describe, last_error, read_log
from midplan.testbed.verdict.entries import Entry, LockChanged, latest

NAME = "demo"
NOTICE_BUDGET = 15 * 60.0
_LONGEST_QUIET_PERIOD = 30.0
_GATES: dict[str, Gate] = {"upload": "upload", "init": "init", "apply": "apply"}


class Reference(Target):
    name = "midplan"

    def __init__(
        self, policy: str | None = None, chaos: str = "", *, as_written: bool = False, **setup: Any
    ) -> None:
        """The controller's own MIDPLAN_* variables apply.

        `chaos` is MIDPLAN_CHAOS for the first runner. `as_written` keeps the policy's own timers.
        `setup` overrides fields of `Setup`.
        """
        settings = ControllerSettings.load(policy=policy)
        self.setup = replace(
            Setup(settings.resolved_policy(), variables=settings.variables()), **setup
        )
        if as_written:
            keepalive = self.setup.policy.keepalive
            period = min(keepalive.time, _LONGEST_QUIET_PERIOD) if keepalive else 1.0
            timers = AsWritten(**asdict(self.setup.timers) | {"keepalive_time": period})
            self.setup = replace(self.setup, timers=timers)
        self.policy = self.setup.policy.name
        self.timers = self.setup.timers
        self.preset = settings.policy.lower() in policies.PRESETS and not (
            settings.service_config or settings.wait_for_ready is not None
        )
        given = [PREFIX + name.upper() for name in sorted(settings.model_fields_set - {"policy"})]
        words = [
            f"{n}={shlex.quote(os.environ[n])}"
            for n in [*given, f"{PREFIX}CHAOS"]
            if n in os.environ
        ]
        self.command = " ".join([*words, "midplan run --policy", shlex.quote(settings.policy)])
        if as_written:
            self.command += " --timers-as-written"
        self.notice_budget = None if self.preset else NOTICE_BUDGET
        self._chaos, self._reconcile_timeout = chaos, settings.reconcile_timeout

    def extra_bound(self, point: Point) -> float:
        if not isinstance(self.timers, AsWritten):
            return 0.0
        return _longest_timer(self.setup.policy, self._limit(point))

    def time_to_notice(
        self, fault: Fault, point: Point, scale: float, failed: Entry | None, took: float
    ) -> float | None:
        written, limit = self.setup.policy, self._limit(point)
        if not failed:
            return limit if limit and limit > took else None
        in_force = self.timers.scaled(scale).shorten(written)
        return estimate_time_to_notice(written, in_force, fault, limit, took, failed.text)

    def timers_in_force(self, fault: Fault, scale: float) -> dict[str, float]:
        timers = self._timers_under(fault).scaled(scale)
        policy = timers.shorten(self.setup.policy)
        found = {"connect timeout": policy.connect_timeout}
        if keepalive := policy.keepalive:
            found |= {"keepalive time": keepalive.time, "keepalive timeout": keepalive.timeout}
        found |= {f"{call} deadline": seconds for call, seconds in policy.deadlines.items()}
        if policy.default_deadline:
            found["default deadline"] = policy.default_deadline
        return found | {
            "runner grace period": timers.grace_period,
            "fencing delay": timers.fencing_delay,
            "leader lease": timers.lease_duration,
            "runner lease": self.setup.runner_lease * scale,
        }

    @asynccontextmanager
    async def deploy(self, trial: Trial) -> AsyncIterator[Operator]:
        setup = replace(self.setup, timers=self._timers_under(trial.fault))
        async with open_reference(
            trial.stage, f"{trial.fault.name}-{trial.point.name}", setup
        ) as sandbox:
            (controller,) = await sandbox.controllers()
            yield _ReferenceOperator(sandbox, trial, controller, self._chaos)

    def _limit(self, point: Point) -> float | None:
        """Returns the longest that the call at this point may last, under the user's own timers."""
        policy = self.setup.policy
        timeout = entry_for(policy.service_config, policies.RUNNER.name, point.call).get("timeout")
        limits = [
            policy.deadline_for(point.call),
            timeout and float(timeout.removesuffix("s")),
            self._reconcile_timeout,
        ]
        return min(filter(None, limits), default=None)

    def _timers_under(self, fault: Fault) -> Timers:
        if isinstance(fault, ControllerKill):
            return self.timers
        # The Lease is long for all other faults, because load could make a short one expire.
        return replace(self.timers, lease_duration=60)


class _ReferenceOperator(Operator):
    def __init__(
        self, sandbox: ReferenceSandbox, trial: Trial, controller: Pod, chaos: str
    ) -> None:
        self._sandbox = sandbox
        self._trial = trial
        self._controller = controller
        self._chaos = chaos
        self._at = trial.point.name
        self._observer = Observer(sandbox, NAME, trial.timeline)
        self._holds: list[Hold] = []
        self._worker: Pod | None = None
        sandbox.witness.on_visit = self._observer.visit

    async def victim(self) -> Pod:
        sandbox = self._sandbox
        try:
            if self._at == "drift":
                await self._create()
                await sandbox.ready(NAME)
                await self._set_holds_and_rules()
                await sandbox.nudge(NAME)
            else:
                await self._set_holds_and_rules()
                await self._create()
            await self._reach_point()
            self._worker = await sandbox.runner(NAME)
        except WaitTimeout as error:
            last = self._trial.timeline.last("status")
            pods = await self.describe_pods()
            raise Missed(f"{error}; last seen: {last and last.text}\n{pods}") from None
        # Without this ConfigMap, the next runner starts with no chaos rules.
        await sandbox.kube.delete(CONFIG_MAPS, sandbox.key("chaos"))
        if self._at in ("plan", "drift", "apply"):
            await self._wait_for_lock()
        return self._worker

    async def controller(self) -> Pod:
        return self._controller

    async def follow(self) -> None:
        await self._sandbox.keep_approving(NAME)

    async def nudge(self) -> None:
        """Nudges the object, and waits until the metrics show that the controller queued it.

        Without that, silence would not prove that the nudge was absorbed.
        """
        observer, adds = self._observer, "workqueue_adds_total"
        before = (await observer.sample(self._controller)).get(adds, math.inf)
        observer.nudge = token = secrets.token_hex(4)
        await self._sandbox.nudge(NAME, token)

        async def queued() -> object:
            now = await observer.sample(self._controller)
            return now.get("workqueue_depth") or now.get(adds, 0) > before or not observer.nudge

        try:
            await self._sandbox.stage.eventually("the controller to queue the nudge", queued, 30)
        except WaitTimeout as error:
            self._trial.timeline.note("fault", "unclear", f"The testbed {error}.")

    def still_at_point(self) -> bool:
        return self._at == "after-apply" or self._holds[0].holding

    def start_call(self) -> None:
        if self._at == "upload":
            self._holds[0].release()

    async def release(self) -> None:
        for hold in self._holds:
            hold.release()
        if self._at == "after-apply" and self._worker:
            # The runner may have answered a re-attached call and exited already.
            with suppress(MidplanError):
                await self._sandbox.cluster.signal(self._worker, signal.SIGUSR1)

    async def sample(self) -> None:
        await self._observer.sample(self._controller)

    async def leaks(self) -> list[str]:
        return await self._sandbox.leaks(NAME)

    async def snapshot(self) -> Snapshot:
        sandbox = self._sandbox
        resource = await sandbox.kube.find(TERRAFORMS, sandbox.key(NAME))
        log = await read_log(sandbox.cluster, self._controller) or ""
        return Snapshot(resource, await sandbox.raw_pods(), last_error(log))

    async def describe_pods(self) -> str:
        return await describe(self._sandbox.cluster, self._sandbox.pods.values())

    async def logs(self) -> dict[str, str]:
        return await self._sandbox.logs()

    async def _wait_for_lock(self) -> None:
        """Checks that tofu holds the state lock.

        It also waits for the watch to show the lock, so that the timeline has the lock before the
        fault.
        """
        if not (lock := await self._sandbox.lock(NAME)):
            raise Missed("tofu does not hold the state lock")

        def noted() -> bool:
            last = latest(self._trial.timeline.entries, LockChanged)
            return last is not None and last.id == lock.id

        await self._sandbox.stage.eventually("the watch to show the lock", noted)

    async def _set_holds_and_rules(self) -> None:
        trial, witness = self._trial, self._sandbox.witness
        rules = [self._chaos, trial.fault.chaos_rules(trial.point, trial.stage.scale)]
        if self._at == "after-apply":
            rules.append("Apply:pause")
        else:
            self._holds.append(witness.hold(NAME, _GATES.get(self._at, "plan")))
        # A second hold keeps the pod alive until its log has been read.
        if self._at == "upload" and trial.fault.harmless:
            self._holds.append(witness.hold(NAME, "plan"))
        await self._sandbox.put(CONFIG_MAPS, "chaos", data={"rules": ",".join(filter(None, rules))})

    async def _create(self) -> None:
        sandbox = self._sandbox
        files = sandbox.witness.module(NAME, init_gate=self._at == "init")
        source = {"sourceRef": await sandbox.publish(NAME, files)} if self._at == "upload" else {}
        await sandbox.create(NAME, files, runnerPodTemplate={"spec": self._pod_spec()}, **source)

    def _pod_spec(self) -> Json:
        # The rules come from a ConfigMap, because removing them from the spec would queue the
        # object.
        rules = {"configMapKeyRef": {"name": "chaos", "key": "rules", "optional": True}}
        spec: Json = {"env": [{"name": "MIDPLAN_CHAOS", "valueFrom": rules}]}
        if node := self._trial.node:
            there = {"matchExpressions": [{"key": SPARE, "operator": "In", "values": [node.name]}]}
            preference = [{"weight": 100, "preference": there}]
            spec["affinity"] = {
                "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preference}
            }
            spec["tolerations"] = [{"key": SPARE, "value": node.name, "effect": "NoSchedule"}]
        return spec

    async def _reach_point(self) -> None:
        sandbox = self._sandbox

        async def reached() -> object:
            if self._at != "after-apply":
                return self._holds[0].reached.is_set()
            if not sandbox.witness.effects(NAME):
                return False
            return chaos_firings(await sandbox.cluster.logs(await sandbox.runner(NAME)), "pause")

        await sandbox.stage.eventually(f"the run to reach {self._at}", reached, 90)


def estimate_time_to_notice(
    written: Policy, in_force: Policy, fault: Fault, limit: float | None, took: float, cause: str
) -> float:
    """Estimates how long a fault would go unnoticed under the policy as it was written.

    The testbed shortens the policy's timers. The estimate is the time that the call `took` to fail,
    plus what was cut from each timer that may have had to run out. `limit` is the longest that the
    call may last as written, and `cause` is why it failed.
    """
    if isinstance(fault, ControllerKill) or "(POD_WATCH)" in cause:
        return took
    if isinstance(fault, Hang) or "(DEADLINE_EXCEEDED)" in cause:
        return max(took, limit or 0)
    cut = _keepalive_seconds(written) - _keepalive_seconds(in_force) if fault.silent else 0.0
    # In these cases a retry dials the dead worker again, and waits for the connect timeout.
    if fault.silent or took >= in_force.connect_timeout:
        cut += written.connect_timeout - in_force.connect_timeout
    return took + cut if limit is None else max(took, min(took + cut, limit))


def _longest_timer(written: Policy, limit: float | None) -> float:
    """Returns the time after a fault by which all of the policy's timers have run out.

    A call that is still pending then will never fail.
    """
    return max(_keepalive_seconds(written) + written.connect_timeout, limit or 0)


def _keepalive_seconds(policy: Policy) -> float:
    return policy.keepalive.time + policy.keepalive.timeout if policy.keepalive else 0.0
