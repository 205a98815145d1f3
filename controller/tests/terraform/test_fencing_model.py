"""The real `Fencing` and `Holder` in a simulated world of deaths, partitions, restarts and delays.

Two things must hold: no two runners write state at once, and proof always leads to an unlock.
"""

import asyncio
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from midplan.base.lease import Holder
from midplan.controller.terraform.recovery.fencing import Fencing
from midplan.controller.terraform.resource.status import CallRecord
from midplan.kube import Conflict, Pod
from midplan.kube.models import OUT_OF_SERVICE, timestamp

LEASE = 100
SIGNS = ("node deleted", "out of service", "pod gone", "status unknown")


@dataclass
class Runner:
    """Each has a node of its own, named like its pod. Its clock is `offset` ahead of true time."""

    name: str
    holder: Holder
    offset: float
    version: int | None = 0
    """Of its Lease in the API server."""
    writing: bool = True
    alive: bool = True
    frozen: bool = False
    exit_reported: bool = False
    sign: str = ""
    requests: list = field(default_factory=list)
    replies: list = field(default_factory=list)

    def commit_renewals(self):
        for sent_at, version in self.requests:
            if version == self.version is not None:
                self.version += 1
                self.replies.append(sent_at)
        self.requests.clear()


class World(RuleBasedStateMachine):
    """It is also the API server. A partition is any stretch in which no renewal gets through."""

    fencing_class = Fencing

    def __init__(self):
        super().__init__()
        self.now, self.runners, self.race = 0.0, [], False
        self.start_runner()
        self.restart_the_controller()

    @property
    def current(self):
        return self.runners[-1]

    def start_runner(self):
        offset = (-1) ** len(self.runners) * 5000
        self.runners.append(
            Runner(str(len(self.runners)), Holder(LEASE, self.now + offset), offset)
        )

    def on_change(self, handler):
        pass

    async def find(self, resource, key):
        runner = self.runners[int(key.name)]
        if key.namespace == "kube-node-lease":
            return {"spec": {"renewTime": timestamp(self.now), "leaseDurationSeconds": 400}}
        if resource.kind == "Lease":
            metadata = {"resourceVersion": str(runner.version)}
            return None if runner.version is None else {"metadata": metadata}
        taints = [{"key": OUT_OF_SERVICE}] if runner.sign == "out of service" else []
        status = {"conditions": [{"type": "Ready", "status": "True"}]}
        node = {"metadata": {"name": key.name}, "spec": {"taints": taints}, "status": status}
        return None if runner.sign == "node deleted" else node

    async def delete(self, resource, key, *, version):
        runner = self.runners[int(key.name)]
        if self.race:
            runner.commit_renewals()
        if version != str(runner.version):
            raise Conflict(409, "the Lease has changed")
        runner.version = None
        return True

    def pod(self):
        runner, state = self.current, {"running": {}}
        if runner.exit_reported:
            state = {"terminated": {"exitCode": 137, "reason": "Error"}}
        elif runner.sign == "status unknown":
            state = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}
        elif runner.sign == "pod gone":
            return None
        status = {"containerStatuses": [{"name": "runner", "state": state}]}
        return Pod.model_validate({"metadata": {"name": runner.name}, "status": status})

    def reconcile(self):
        name = self.current.name
        where = {"pod": name, "pod_uid": name, "node": name, "lock_owner": name, "run_id": name}
        timers = {"grace_seconds": 5, "recorded_at": 0, "since": 0, "lease_seconds": LEASE}
        record = CallRecord(call="Apply", **where, **timers)
        if LOOP.run(self.fencing.proof("ns", record, self.pod())):
            self.start_runner()

    def heard_at(self, runner, sent_at):
        return sent_at

    def obey(self, runner):
        """It writes whenever the protocol lets it, as one with unsaved state does."""
        duty = runner.holder.duty(self.now + runner.offset)
        runner.writing = duty == "work" or (runner.writing and duty == "interrupt")

    def awake(self):
        return [runner for runner in self.runners if runner.alive and not runner.frozen]

    @rule(
        fate=st.sampled_from(["request delayed", "reply delayed", "answered", "lost"]),
        seconds=st.sampled_from([60, 85, 30, 1, 150]),
        race=st.booleans(),
        deliver=st.booleans(),
    )
    def renew_and_wait(self, fate, seconds, race, deliver):
        """With `race`, delayed renewals commit between the controller's read and its delete."""
        self.race = race
        for runner in self.awake() if fate != "lost" else ():
            runner.requests.append((self.now + runner.offset, runner.version))
            if fate != "request delayed":
                runner.commit_renewals()
        if fate == "answered":
            self.deliver_what_was_delayed()
        self.wait(seconds)
        if deliver:
            self.deliver_what_was_delayed()

    def wait(self, seconds):
        self.reconcile()
        self.now += seconds
        for runner in self.awake():
            self.obey(runner)
        self.reconcile()

    def deliver_what_was_delayed(self):
        for runner in self.runners:
            runner.commit_renewals()
        for runner in self.awake():
            while runner.replies:
                runner.holder = runner.holder.renewed(self.heard_at(runner, runner.replies.pop()))
            self.obey(runner)

    @rule()
    def restart_the_controller(self):
        self.fencing = self.fencing_class(self, self, delay=2, clock=lambda: self.now)

    @rule(reported=st.booleans())
    def die(self, reported):
        self.current.alive = self.current.writing = False
        self.current.exit_reported = reported

    @rule()
    def collect_the_lease_as_garbage(self):
        self.current.version = None

    # What the protocol assumes is that no sign is given of a runner that is frozen and will resume.
    @precondition(lambda self: not self.current.frozen or not self.current.alive)
    @rule(sign=st.sampled_from(SIGNS))
    def give_a_sign(self, sign):
        self.current.sign = sign

    @precondition(lambda self: not self.current.sign)
    @rule()
    def freeze_or_thaw(self):
        self.current.frozen = not self.current.frozen
        for runner in self.awake():
            self.obey(runner)

    @invariant()
    def no_two_runners_write_at_once(self):
        assert sum(runner.writing for runner in self.runners) <= 1, "two writers"

    def teardown(self):
        runner = self.current
        if runner.sign or runner.exit_reported:
            for _ in range(3):
                self.wait(LEASE / 2)
            assert self.current is not runner, "no unlock"


class TakesASignForProof(Fencing):
    async def _revoke(self, key, pod_uid, seen):
        return True


class TakesSilenceForASign(Fencing):
    async def _sign(self, record, pod, *, status_unknown):
        return "it is silent"


class DoesNotRevoke(Fencing):
    async def _revoke(self, key, pod_uid, seen):
        return seen.has_run_out(self._clock())


class NeverUnlocks(Fencing):
    async def _revoke(self, key, pod_uid, seen):
        return False


def world_with(**changes):
    return type("ChangedWorld", (World,), changes)


CONTROLS = {
    "a sign is proof": (world_with(fencing_class=TakesASignForProof), "two writers"),
    "silence is a sign": (world_with(fencing_class=TakesSilenceForASign), "two writers"),
    "no revocation": (world_with(fencing_class=DoesNotRevoke), "two writers"),
    "never unlocks": (world_with(fencing_class=NeverUnlocks), "no unlock"),
    "the runner never stops": (world_with(obey=lambda self, runner: None), "two writers"),
    "the runner counts from the reply": (
        world_with(heard_at=lambda self, runner, sent_at: self.now + runner.offset),
        "two writers",
    ),
}
LOOP = asyncio.Runner(loop_factory=asyncio.new_event_loop)


@pytest.fixture(scope="module", autouse=True)
def loop():
    with LOOP:
        yield


# The shortest histories that break the controls. They are replayed first, because what a
# seed generates also depends on the constants in whichever modules pytest has imported.
SIGN = ("give_a_sign", "node deleted")
KNOWN_HISTORIES = [
    [SIGN, ("renew_and_wait", "reply delayed", 150, False, True)],
    [("freeze_or_thaw",), ("renew_and_wait", "lost", 150, False, False)],
    [
        SIGN,
        ("renew_and_wait", "lost", 85, False, False),
        ("renew_and_wait", "request delayed", 30, False, True),
    ],
]


def explore(world):
    for history in KNOWN_HISTORIES:
        machine = world()
        for step, *arguments in history:
            getattr(machine, step)(*arguments)
            machine.no_two_runners_write_at_once()
        machine.teardown()
    limits = settings(
        max_examples=120,
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(1)(lambda: world()), settings=limits)


def test_no_two_runners_write_at_once_and_proof_always_unlocks():
    explore(World)


@pytest.mark.parametrize("flaw", CONTROLS)
def test_each_part_of_the_protocol_is_needed(flaw):
    world, failure = CONTROLS[flaw]
    with pytest.raises(AssertionError, match=failure):
        explore(world)
