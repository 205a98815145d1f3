"""What every experiment's namespace gives: Pod Security, and logs that outlast their pods."""

import pytest

from midplan.controller.settings import RUNNER_IMAGE
from midplan.kube import ApiError, Key
from midplan.kube.resources import PODS, SERVICE_ACCOUNTS
from midplan.testbed.reference import Reference

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.mark.parametrize(("level", "refused"), [("restricted", True), ("privileged", False)])
async def test_pod_security_is_enforced(midplan_stage, level, refused):
    kube = midplan_stage.cluster.kube
    arguments = () if level == "restricted" else (level,)
    async with midplan_stage.namespace("security", *arguments) as namespace:
        account = Key(namespace, "default")
        await midplan_stage.eventually("its account", lambda: kube.find(SERVICE_ACCOUNTS, account))
        spec = {"containers": [{"name": "c", "image": RUNNER_IMAGE}], "nodeSelector": {"a": "b"}}
        pod = {"metadata": {"namespace": namespace, "name": "unconfined"}, "spec": spec}
        if refused:
            with pytest.raises(ApiError, match='violates PodSecurity "restricted'):
                await kube.create(PODS, pod)
        else:
            assert Key.of(await kube.create(PODS, pod)).name == "unconfined"


async def test_what_a_failing_test_saves_includes_the_log_of_a_deleted_runner(
    midplan_stage, midplan_experiment, tmp_path
):
    outcome = await midplan_experiment(Reference("hardened"), "force-delete", "plan")
    victim = outcome.entries("pod")[0].data["name"]

    await midplan_stage.diagnostics.save(tmp_path)

    def saved(pattern):
        return "".join(file.read_text() for file in tmp_path.glob(pattern))

    assert "tofu.started" in saved(f"*/{victim}.runner.0.log")
    assert "Lost the runner during Plan" in saved("*/midplan-controller-*.log")
    assert "RunnerLost" in saved("*/events.txt")
    assert len(list(tmp_path.glob("kubelet-*.log"))) >= 2
    if midplan_stage.cluster.name == "kind":  # the local agents log only what goes wrong
        assert victim in saved("kubelet-*.log")
