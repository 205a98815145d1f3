"""The reference controller under one policy, as a Target."""

import os
import shlex
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from dataclasses import asdict, replace
from typing import Any

from midplan.base.variables import PREFIX
from midplan.chaos.faults import Fault, Harm, Need
from midplan.chaos.points import POINTS, Point
from midplan.cluster.interface import Cluster
from midplan.controller import policies
from midplan.controller.settings import ControllerSettings
from midplan.link import Policy
from midplan.lint.service_config import entry_for
from midplan.testbed.experiment.target import Target
from midplan.testbed.history.entries import Entry
from midplan.testbed.reference.operator import ReferenceOperator
from midplan.testbed.reference.sandbox import Setup, open_reference
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.timers import AsWritten, Timers

NOTICE_BUDGET = 15 * 60.0
_LONGEST_QUIET_PERIOD = 30.0
_OWN_WORKLOADS = ("upload", "init", "drift")
"""These points each need a source, a module or a step that the others do without."""


class Reference(Target):
    name = "midplan"
    points = tuple(POINTS.values())
    default_point = "plan"
    needs_our_images = True
    shows_its_calls = True
    mask = ("configmap/tfplan-*",)  # A plan that had to wait for approval stays there to be read.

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
        self.label = self.setup.policy.name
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

    def workload_key(self, point: Point) -> Hashable:
        return repr(self.setup), self._chaos, point.name in _OWN_WORKLOADS and point.name

    def lacks(self, cluster: Cluster) -> dict[Need, str]:
        return {}

    def bound(self, fault: Fault, point: Point, scale: float, budget: float | None) -> float:
        timers = self.timers.scaled(scale)
        if fault.harm is Harm.NONE:
            return timers.recovery
        if fault.harm is Harm.RESTART:
            return timers.bound + 2 * timers.lease_duration
        if isinstance(timers, AsWritten):
            # The extra time is capped at the budget, because a longer run has failed anyway.
            extra = _longest_timer(self.setup.policy, self._limit(point))
            return timers.bound + min(extra, budget or extra)
        return timers.deadline + timers.bound / 2 if fault.harm is Harm.HANG else timers.bound

    def time_to_notice(
        self, fault: Fault, point: Point, scale: float, noticed: Entry | None, took: float
    ) -> float | None:
        written, limit = self.setup.policy, self._limit(point)
        if not noticed:
            return limit if limit and limit > took else None
        in_force = self.timers.scaled(scale).shorten(written)
        return estimate_time_to_notice(written, in_force, fault, limit, took, noticed.text)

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
        prefix = f"{trial.fault.name}-{'write' if trial.point.write else trial.point.name}"
        async with open_reference(trial.stage, prefix, setup) as sandbox:
            yield await ReferenceOperator.start(sandbox, trial, self._chaos)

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
        if fault.harm is Harm.RESTART:
            return self.timers
        # The Lease is long for all other faults, because load could make a short one expire.
        return replace(self.timers, lease_duration=60)


def estimate_time_to_notice(
    written: Policy, in_force: Policy, fault: Fault, limit: float | None, took: float, cause: str
) -> float:
    """Estimates how long a fault would go unnoticed under the policy as it was written.

    The testbed shortens the policy's timers. The estimate is the time that the call `took` to fail,
    plus what was cut from each timer that may have had to run out. `limit` is the longest that the
    call may last as written, and `cause` is why it failed.
    """
    if fault.harm is Harm.RESTART or "(POD_WATCH)" in cause:
        return took
    if fault.harm is Harm.HANG or "(DEADLINE_EXCEEDED)" in cause:
        return max(took, limit or 0)
    cut = _keepalive_seconds(written) - _keepalive_seconds(in_force) if fault.harm.silent else 0.0
    # In these cases a retry dials the dead worker again, and waits for the connect timeout.
    if fault.harm.silent or took >= in_force.connect_timeout:
        cut += written.connect_timeout - in_force.connect_timeout
    return took + cut if limit is None else max(took, min(took + cut, limit))


def _longest_timer(written: Policy, limit: float | None) -> float:
    """Returns the time after a fault by which all of the policy's timers have run out.

    A call that is still pending then will never fail.
    """
    return max(_keepalive_seconds(written) + written.connect_timeout, limit or 0)


def _keepalive_seconds(policy: Policy) -> float:
    return policy.keepalive.time + policy.keepalive.timeout if policy.keepalive else 0.0
