"""Steps, checks and end states, on an operator that has no workers and one flaw at a time."""

import asyncio
import json

import pytest
from target_files import named

from midplan.base.errors import UsageError
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import cells, run_all, run_unharmed, worth_running
from midplan.testbed.external import load_target

pytestmark = pytest.mark.asyncio(loop_scope="session")

OPERATOR = """
'''Keeps the ConfigMap `table` at as many rows as `demo` asks for, and reports when it has.'''
import asyncio, sys
from midplan.kube import Key, connect
from midplan.kube.resources import CONFIG_MAPS

flaw, namespace = sys.argv[1:]
demo, table, marker = (Key(namespace, name) for name in ("demo", "table", "started"))

async def main():
    async with connect() as kube:
        async def put(key, **data):
            await kube.apply(CONFIG_MAPS, {"metadata": key._asdict(), "data": data})

        async def patch(**metadata):
            await kube.patch(CONFIG_MAPS, demo, {"metadata": metadata})

        flaw_now = flaw if await kube.find(CONFIG_MAPS, marker) else ""  # It shows after a restart.
        await put(marker)
        while await asyncio.sleep(0.3, True):
            if not (found := await kube.find(CONFIG_MAPS, demo)):
                continue
            rows, metadata = found["data"]["rows"], found["metadata"]
            if "deletionTimestamp" in metadata:
                if flaw_now != "leaves":
                    await kube.delete(CONFIG_MAPS, table)
                await patch(finalizers=None)
            elif metadata.get("annotations", {}).get("rows") != rows:
                await patch(finalizers=["example.dev/table"], annotations={"ready": "no"})
                if flaw_now != "forgets":
                    await put(table, rows=rows)
                await patch(annotations={"ready": "yes", "rows": rows})

asyncio.run(main())
"""
COUNT = """
import os, sys
from kubernetes import client, config
config.load_kube_config()
rows = client.CoreV1Api().read_namespaced_config_map("table", os.environ["NAMESPACE"]).data["rows"]
sys.exit(None if rows == sys.argv[1] else f"it has {rows} rows")
"""
READY = "jsonpath={.metadata.annotations.ready}=yes"


@pytest.fixture
def target(tmp_path):
    (tmp_path / "op.py").write_text(OPERATOR)
    (tmp_path / "count.py").write_text(COUNT)

    def target(flaw, name="", **keys):
        usual = {
            "version": 2,
            "command": ["python", "op.py", flaw, "$(NAMESPACE)"],
            "steps": [
                {"create": named("v1", "ConfigMap", "demo", data={"rows": "1"}), "done": READY},
                {"name": "grow", "patch": {"data": {"rows": "2"}}, "done": READY},
            ],
            "sibling": False,
            "concurrent": True,
        }
        (path := tmp_path / f"{name or flaw}.yaml").write_text(json.dumps(usual | keys))
        return load_target(path)

    return target


async def test_a_fault_is_aimed_at_each_step_and_an_update_can_pass(midplan_stage, target):
    honest = target("none", check="configmap/table --for=jsonpath={.data.rows}=2")
    plan = cells([honest], ["none", "kill", "controller-kill"], [p.name for p in honest.points])
    await run_unharmed(midplan_stage, plan, 4)
    outcomes = await run_all(midplan_stage, worth_running(midplan_stage, plan), 4)
    assert [(o.history.fault, o.history.at, o.verdict) for o in outcomes] == [
        ("none", "busy", "survived"),
        ("kill", "busy", "skipped"),
        ("controller-kill", "busy", "survived"),
        ("kill", "before-grow", "skipped"),
        ("controller-kill", "before-grow", "survived"),
        ("kill", "before-delete", "skipped"),
        ("controller-kill", "before-delete", "survived"),
    ], outcomes
    assert [step.name for step in outcomes[4].history.steps] == ["create", "grow", "delete"]
    assert outcomes[4].resource["data"] == {"rows": "2"}


async def test_each_flaw_is_found_by_its_own_checker(midplan_stage, target):
    counted = {"check": ["python", "count.py", "2"], "mask": "configmap/table"}
    cases = [
        (target("forgets"), "before-grow", "unsafe", "table has data.rows 1, and unharmed 2"),
        (target("forgets", "counted", **counted), "before-grow", "unsafe", "it has 1 rows"),
        (target("leaves"), "before-delete", "unsafe", "step delete, ConfigMap/table is left"),
        (
            target("none", check=["false"], bound="3s"),
            "busy",
            "inconclusive",
            "fails with no fault",
        ),
    ]
    runs = (Experiment(one, "controller-kill", at).run(midplan_stage) for one, at, *_ in cases)
    for (*_, verdict, words), outcome in zip(cases, await asyncio.gather(*runs), strict=True):
        assert outcome.verdict == verdict, outcome
        assert words in str(outcome)


async def test_a_sign_with_several_values_is_the_users_mistake(midplan_stage, target):
    several = target("none", failed="jsonpath={.metadata.*}=a")
    with pytest.raises(UsageError, match=r"steps\[0\]: the sign .* its path has \d+ values"):
        await Experiment(several, "none").run(midplan_stage)
