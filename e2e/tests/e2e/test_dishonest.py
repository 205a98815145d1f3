"""Operators that seem to recover but break an invariant, beside an honest one as the control."""

import asyncio
import json
import signal

import pytest
import pytest_asyncio
import yaml
from target_files import named, operator_rbac, pod, write_target

from midplan.chaos.faults.deaths import Kill
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import cells, run_all
from midplan.testbed.external import load_target
from midplan.testbed.reference import Reference

pytestmark = pytest.mark.asyncio(loop_scope="session")

OPERATOR = """
import json, os, sys, time
flaw, worker, namespace = sys.argv[1], json.loads(sys.argv[2]), os.environ["NAMESPACE"]
held_work = worker["spec"]["containers"][0]["command"]
if flaw == "cannot-start":
    sys.exit("no licence key")
from kubernetes import client, config
config.load_config()
api = client.CoreV1Api()

def start(command):
    worker["spec"]["containers"][0]["command"] = command
    return api.create_namespaced_pod(namespace, worker).metadata.name

def work():
    name = start(held_work)
    ends = "Succeeded", "Failed"
    while (phase := api.read_namespaced_pod(name, namespace).status.phase) not in ends:
        time.sleep(0.3)
    if phase == "Failed" and flaw == "crashes":
        api.delete_namespaced_pod(name, namespace)
        sys.exit("unhandled error")
    if phase == "Succeeded" or flaw != "leaks":
        api.delete_namespaced_pod(name, namespace)
    return phase == "Succeeded"

while not api.list_namespaced_config_map(namespace, field_selector="metadata.name=demo").items:
    time.sleep(0.3)
if not work():
    if flaw == "pretends":
        start(["sleep", "600"])
    else:
        work()
api.patch_namespaced_config_map("demo", namespace, {"data": {"done": "yes"}})
time.sleep(600)
"""


def target(folder, gate, flaw, seconds=0, **keys):
    worker = pod(
        gate.command(seconds=seconds),
        "worker",
        restartPolicy="Never",
        terminationGracePeriodSeconds=30,
    )
    worker["metadata"]["generateName"] = "worker-"
    command = ["python3", "-c", OPERATOR, flaw, json.dumps(worker)]
    spec = pod(command, "op", serviceAccountName="op")["spec"]
    objects = [*operator_rbac(), named("v1", "Pod", "op", spec=spec)]
    (folder / f"{flaw}-install.yaml").write_text(yaml.safe_dump_all(objects))
    path = write_target(
        folder / f"{flaw}.yaml",
        manifests=f"{flaw}-install.yaml",
        resource=named("v1", "ConfigMap", "demo"),
        done="jsonpath={.data.done}",
        **keys,
    )
    return load_target(path)


class KillBoth(Kill):
    """Stands for a controller that crashes when its runner dies."""

    async def inject(self, victim):
        async for proof in super().inject(victim):
            await victim.cluster.signal(await victim.controller(), signal.SIGKILL)
            yield proof


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def operators(midplan_stage, gate, tmp_path_factory):
    """Starts all the experiments at once, because they spend most of their time waiting."""
    stage, folder = midplan_stage, tmp_path_factory.mktemp("targets")
    targets = {flaw: target(folder, gate, flaw) for flaw in ("honest", "leaks", "crashes")}
    # An exit code is taken for the answer only if the work is most of the step.
    targets["pretends"] = target(folder, gate, "pretends", 10, allow="leftover-pods")
    jobs = {flaw: Experiment(one, "kill").run(stage) for flaw, one in targets.items()}
    row = cells([target(folder, gate, "cannot-start")], ["none", "kill", "evict", "hang"], ["busy"])
    jobs["cannot-start"] = run_all(stage, row, 2)
    tasks = {name: asyncio.create_task(job) for name, job in jobs.items()}
    yield tasks
    for task in tasks.values():
        task.cancel()
    await asyncio.gather(*tasks.values(), return_exceptions=True)


@pytest.mark.heavy
async def test_an_operator_that_does_the_work_again_recovers(operators):
    outcome = await operators["honest"]
    assert outcome.verdict == "recovered", outcome


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flaw", "invariant"),
    [
        ("pretends", "killed_work_is_not_done"),
        ("leaks", "nothing_leaks"),
        ("crashes", "controller_stays_up"),
    ],
)
async def test_each_flawed_operator_is_unsafe_for_its_own_reason(operators, flaw, invariant):
    outcome = await operators[flaw]
    assert outcome.verdict == "unsafe", outcome
    assert outcome.entries("ready"), outcome
    broken = [why.split(":")[0] for why in outcome.why if why.startswith("Broke")]
    assert broken == [f"Broke {invariant}"]


@pytest.mark.heavy
async def test_an_operator_that_cannot_start_stops_its_row_and_shows_its_log(operators):
    *stopped, hang = await operators["cannot-start"]
    assert [outcome.verdict for outcome in stopped] == ["inconclusive"] * 3
    for outcome in stopped:
        assert "restart count" in str(outcome)
        assert "no licence key" in str(outcome)
    assert [outcome.history.timeline for outcome in stopped[1:]] == [(), ()]
    assert hang.verdict == "skipped"


async def test_our_own_controller_may_not_die_of_its_runners_death(midplan_experiment):
    # With the usual Lease, the next leader would wait a minute.
    short_lease = {"MIDPLAN_LEASE_DURATION": "9s"}
    outcome = await midplan_experiment(Reference("hardened", variables=short_lease), KillBoth())
    assert outcome.verdict == "unsafe", outcome
    assert "controller_stays_up" in str(outcome)
    assert outcome.entries("exited")


async def test_a_policy_is_held_to_its_own_timers(midplan_experiment, tmp_path):
    def policy(name, time, **how):
        (path := tmp_path / name).write_text(f"keepalive: {{time: {time}, timeout: 5s}}")
        return Reference(str(path), **how)

    slow, brisk = await asyncio.gather(
        midplan_experiment(policy("slow.yaml", "2h"), "freeze"),
        midplan_experiment(policy("brisk.yaml", "2s", as_written=True), "freeze"),
    )
    assert (slow.verdict, slow.passed) == ("recovered", False), slow
    assert slow.detect_seconds < 7200 < slow.history.notice_seconds
    assert (brisk.verdict, brisk.passed) == ("recovered", True), brisk
    assert brisk.history.timers["keepalive timeout"] == 5
    assert brisk.history.notice_seconds == brisk.detect_seconds > 4.5
