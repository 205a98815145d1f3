from pathlib import Path

import pytest

from midplan.kube import Key
from midplan.kube.resources import CONFIG_MAPS, DEPLOYMENTS
from midplan.testbed.stage.launch import launch

pytestmark = pytest.mark.asyncio(loop_scope="session")
EXAMPLE = Path(__file__).parents[3] / "examples" / "small_operator.py"


def deployment(key, annotations):
    labels = {"app": key.name}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "none"}]}}
    return {
        "metadata": key._asdict() | {"annotations": annotations},
        "spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": pod},
    }


async def test_the_example_rolls_only_the_deployment_whose_config_changed(midplan_stage):
    stage, kube = midplan_stage, midplan_stage.cluster.kube
    async with stage.namespace("example") as ns, launch(stage, EXAMPLE, ns) as operator:
        web, bystander = Key(ns, "web"), Key(ns, "bystander")

        async def rolled(before):
            async def probe():
                raw = await kube.get(DEPLOYMENTS, web)
                stamp = raw["spec"]["template"]["metadata"].get("annotations")
                return stamp if stamp != before else None

            return await stage.eventually("web to be rolled", probe)

        await kube.create(DEPLOYMENTS, deployment(bystander, {}))
        await kube.create(DEPLOYMENTS, deployment(web, {"example.midplan.dev/config": "web"}))
        await operator.until_logged("reconcile.failed", error="there is no ConfigMap web")
        await kube.create(CONFIG_MAPS, {"metadata": web._asdict(), "data": {"colour": "red"}})
        red = await rolled(None)
        await kube.patch(CONFIG_MAPS, web, {"data": {"colour": "blue"}})
        await rolled(red)

        operator.process.terminate()
        assert await operator.exit_code() == 0
        untouched = await kube.get(DEPLOYMENTS, bystander)
        assert "annotations" not in untouched["spec"]["template"]["metadata"]
