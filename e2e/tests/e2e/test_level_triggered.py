"""Whatever the controller owns or reports becomes true again, after a restart or an edit."""

import re
import signal
from collections import Counter

import pytest

from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.controller.terraform.resource.status import FINALIZER, TERRAFORMS
from midplan.kube.resources import CONFIG_MAPS, SECRETS
from midplan.testbed.reference.sandbox import Setup, open_reference
from midplan.testbed.trial.timers import Timers

pytestmark = pytest.mark.asyncio(loop_scope="session")

OUTPUT = {"output.tf": 'output "x" { value = "right" }'}
RIGHT = {"x": "cmlnaHQ="}


async def create(sandbox, name, **spec):
    files, secret = sandbox.witness.module(name) | OUTPUT, {"name": f"{name}-outputs"}
    await sandbox.create(
        name, files, writeOutputsToSecret=secret, storeReadablePlan="human", **spec
    )


async def data_of(sandbox, resource, name):
    return (await sandbox.kube.find(resource, sandbox.key(name)) or {}).get("data")


def written_for(call):
    """The object that a call writes for. Events are left out, since nothing depends on them."""
    if call.method == "GET" or "/events" in call.path:
        return None
    found = re.search(r"cut-at-\d\d", call.path + call.body)
    return found and found[0]


@pytest.mark.heavy
async def test_a_run_ends_well_whichever_of_its_writes_the_controller_dies_after(midplan_stage):
    """Object N's Nth write commits, and the controller never hears of that or makes another for it.
    So one kill is a death after a different write for each object."""
    writes, cut = Counter(), set()

    def is_the_last_write(call):
        if name := written_for(call):
            writes[name] += 1
            if writes[name] == int(name[-2:]):
                cut.add(name)
                return True
        return False

    async with api_proxy(midplan_stage.cluster) as proxy:
        faults = [
            proxy.inject(ApiFault.SILENCE, lambda call: written_for(call) in cut),
            proxy.inject(ApiFault.COMMIT_THEN_FAIL, is_the_last_write),
        ]
        setup = Setup(timers=Timers(deadline=300), kubeconfig=proxy.kubeconfig.read_text())
        async with open_reference(midplan_stage, "cut", setup) as sandbox:
            await create(sandbox, "cut-at-00")  # which is never cut, and so counts a run's writes
            await sandbox.ready("cut-at-00")
            assert await sandbox.leaks("cut-at-00") == []
            names = [f"cut-at-{number + 1:02}" for number in range(writes["cut-at-00"])]
            assert len(names) >= 10
            for name in names:

                async def cut_or_done(name=name):
                    tf = sandbox.terraforms.get(sandbox.key(name))
                    return name in cut or (tf and tf.ready and not sandbox.runners(name))

                await create(sandbox, name)
                await sandbox.stage.eventually(f"the last write for {name}", cut_or_done)
            assert len(cut) >= 10

            await sandbox.cluster.signal(await sandbox.leader(), signal.SIGKILL)
            for fault in faults:
                fault.clear()
            for name in names:
                tf = await sandbox.ready(name)
                assert (tf.status.condition("Reconciling"), tf.status.calls) == (None, ()), name
                assert (tf.status.applies, sandbox.witness.effects(name)) == (1, ["answered"]), name
                assert await data_of(sandbox, SECRETS, f"{name}-outputs") == RIGHT, name
            assert await sandbox.leaks(*names) == []


async def test_what_someone_else_edits_is_put_right(sandbox):
    async def restored(resource, name, right):
        async def probe():
            return await data_of(sandbox, resource, name) == right

        await sandbox.kube.patch(
            resource, sandbox.key(name), {"data": dict.fromkeys(right, "d3Jvbmc=")}
        )
        await sandbox.stage.eventually(f"{name} to be put right", probe)

    await create(sandbox, "edited", approvePlan="")
    plan_id = (await sandbox.until("edited", lambda tf: tf.status.plan.pending)).status.plan.pending
    plan = "tfplan-default-edited"
    await restored(CONFIG_MAPS, plan, await data_of(sandbox, CONFIG_MAPS, plan))
    await sandbox.edit("edited", approvePlan=plan_id)
    before = await sandbox.ready("edited")

    await restored(SECRETS, "edited-outputs", RIGHT)
    before = await sandbox.until(
        "edited", lambda tf: tf.ready and tf.status.last_plan_at > before.status.last_plan_at
    )

    stale = before.status.condition("Ready").wire() | {"type": "Reconciling"}
    patch = [{"op": "add", "path": "/status/conditions/-", "value": stale}]
    await sandbox.kube.patch(TERRAFORMS, before.key, patch, "status")
    after = await sandbox.until(
        "edited", lambda tf: tf.ready and tf.status.last_plan_at > before.status.last_plan_at
    )
    assert after.status.condition("Reconciling") is None

    async def guarded():
        return (await sandbox.kube.get(TERRAFORMS, after.key))["metadata"].get("finalizers")

    await sandbox.kube.patch(TERRAFORMS, after.key, {"metadata": {"finalizers": None}})
    assert await sandbox.stage.eventually("the finalizer", guarded) == [FINALIZER]
    assert sandbox.witness.effects("edited") == ["answered"]
