"""Each invariant is broken by a real controller that has one bad part."""

import asyncio
import json

import pytest
from bad_controllers import command

from midplan.chaos.faults.deaths import Kill
from midplan.chaos.faults.silences import Partition
from midplan.kube import Key
from midplan.kube.resources import LEASES
from midplan.testbed.reference import Reference
from midplan.testbed.trial.timers import Timers

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.heavy]


class KillAndLoseTheLock(Kill):
    """Someone else has the lock by the time that the next runner wants it."""

    async def inject(self, victim):
        kube, key = victim.cluster.kube, Key(victim.pod.key.namespace, "lock-tfstate-default-demo")
        lease = await kube.get(LEASES, key)
        notes = lease["metadata"]["annotations"]
        info = json.loads(notes["app.terraform.io/lock-info"]) | {"ID": "theirs", "Who": "a@laptop"}
        notes["app.terraform.io/lock-info"] = json.dumps(info)
        await kube.update(LEASES, lease | {"spec": {"holderIdentity": "theirs"}})
        async for proof in super().inject(victim):
            yield proof


class PartitionUnderALongApply(Partition):
    run_can_finish = False


CASES = {
    "impatient": (
        PartitionUnderALongApply(),
        "apply",
        ["applies_never_overlap", "live_apply_keeps_its_lock"],
    ),
    "lock-thief": (KillAndLoseTheLock(), "plan", ["foreign_lock_is_left_alone"]),
    "secretive": ("kill", "apply", ["lost_state_is_reported"]),
    "reckless": ("kill", "apply", ["repeats_are_approved"]),
    "untidy": ("kill", "plan", ["leaked the pod"]),
    "hoarder": ("kill", "plan", ["leaked a slot"]),
    "optimist": ("kill", "plan", ["killed_work_is_not_done", "leaked the lock"]),
    "sloppy": ("kill", "plan", ["conditions_follow_flux"]),
}


async def test_each_known_bad_controller_is_unsafe_for_its_own_reason(midplan_experiment):
    patient = Timers(fault_duration=30, cleanup=3)
    # Each run begins with two unharmed ones, and too many controllers at once would starve.
    room = asyncio.Semaphore(3)

    async def run(target, *aim):
        async with room:
            return await midplan_experiment(target, *aim)

    runs = [
        run(Reference("hardened", command=command(name), timers=patient), *aim)
        for name, (*aim, _) in CASES.items()
    ]
    control = run(Reference("hardened", timers=Timers(recovery=45)), KillAndLoseTheLock())
    reference, *outcomes = await asyncio.gather(control, *runs)
    for (name, (*_, reasons)), outcome in zip(CASES.items(), outcomes, strict=True):
        assert outcome.verdict == "unsafe", (name, str(outcome))
        assert all(reason in str(outcome) for reason in reasons), (name, str(outcome))
    assert reference.verdict == "stuck", reference
    assert any("StateLocked" in e.text and "theirs" in e.text for e in reference.entries("status"))
    assert reference.entries("lock")[-1].data["id"] == "theirs"
