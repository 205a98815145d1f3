"""The API server is frozen for longer than a runner's Lease, so this has a cluster of its own."""

from midplan.cluster.local.start import local_cluster
from midplan.testbed.reference.sandbox import Setup, open_reference
from midplan.testbed.stage import Stage
from midplan.testbed.stage.opening import local_images
from midplan.testbed.trial.timers import Timers


async def test_an_apply_is_stopped_in_time_but_keeps_its_state_and_nothing_is_made_twice():
    setup = Setup(timers=Timers(deadline=300, lease_duration=120))
    async with (
        local_cluster(images=local_images()) as cluster,
        open_reference(Stage(cluster), "outage", setup) as sandbox,
    ):
        hold, files = sandbox.witness.hold("app", "apply"), sandbox.witness.module("app")
        after_first = "depends_on = [terraform_data.first]\n  triggers_replace ="
        files["main.tf"] = files["main.tf"].replace("triggers_replace =", after_first)
        files["first.tf"] = 'resource "terraform_data" "first" {}'
        await sandbox.create("app", files)
        await sandbox.reached(hold)
        state = sandbox.key("tfstate-default-app")
        assert sandbox.states.get(state) == []
        async with cluster.frozen_etcd():
            await sandbox.stage.eventually("the side effect to be cut", lambda: not hold.holding)

        message = await sandbox.reason("app", "ApplyInterrupted")
        assert "1 to add, 0 to change, 1 to destroy" in message, "only the tainted one is replaced"
        assert len(sandbox.states.get(state)) == 2
        assert sandbox.witness.effects("app") == ["hung-up"]
