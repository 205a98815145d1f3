"""Small operators whose flaws are known each get the right verdict, live.

`make zoo` also saves their histories, which ../unit/test_zoo_histories.py judges with no cluster.
"""

import gzip

import pytest
import pytest_asyncio
from zoo_targets import DONE, run_and_uninstall, task, zoo_file
from zoo_truths import EVERY, EVIDENCE, RECORDED, TRUTHS, by_cell, wrong_verdicts

from midplan.kube import Key, Resource
from midplan.kube.resources import CRDS, NAMESPACES
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.report import to_json

pytestmark = [
    pytest.mark.asyncio(loop_scope="session"),
    pytest.mark.alone,
    pytest.mark.timeout(2400),
]


def keys_of(name, gate):
    # These workers do not say when they have finished, so the times have to show it.
    by_time = {"busy": {"log": "working"}, "work": {"seconds": 10, "deadline": 30}}
    noisy = {"metrics": {"port": 8080}}
    return {
        "wait-for-ready": {"declares_metrics": True},
        # Each of its cells is late and so is tried twice, which would take too long in turn.
        "long-back-off": {"concurrent": True},
        # A lost node's pod is then evicted before the node is back.
        "leaks": {"work": {"deadline": 28}},
        "service": {
            "metrics": {"port": 8080},
            "trigger": {"after": DONE, "patch": {"spec": {"seconds": 1}}},
        },
        "service-no-deadline": {
            "declares_metrics": True,
            "trigger": {"after": DONE, "create": task(name, gate, "second")},
        },
        # Their work outlasts by far the start of the next pod, on a busy cluster too.
        "in-turn": by_time | {"work": {"seconds": 25, "deadline": 45}},
        "skips-a-turn": by_time | {"work": {"seconds": 25, "deadline": 45}},
        "drains": by_time | {"work": {"seconds": 10, "deadline": 30, "until": "busy"}},
        "quits": by_time,
        "stores-slowly": {"busy": {"log": "working"}, "work": {"until": "busy"}},
        "endless-finalizer": {"wait": "60s"},
        "service-calls-again": {"bound": "25s"},
        "noisy": noisy,
        "noisy-no-deadline": noisy,
    }.get(name, {})


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def zoo(midplan_stage, gate, tmp_path_factory, request):
    """Runs the selected operators side by side. An odd seed brings a lost node back sooner."""
    tests = (item for item in request.session.items if item.path == request.path)
    folder, cells = tmp_path_factory.mktemp("zoo"), []
    for name in dict.fromkeys(item.callspec.params["name"] for item in tests):
        target = load_target(zoo_file(folder, gate, name, **keys_of(name, gate)))
        cells += [Experiment(target, f, at, seed=int(f == "node-loss")) for f, at in TRUTHS[name]]
    outcomes = await run_and_uninstall(midplan_stage, cells, jobs=10)
    if request.config.getoption("--record-zoo", False):
        text = to_json(outcomes).replace(f"{folder}/", "")
        RECORDED.write_bytes(gzip.compress(text.encode(), mtime=0))
    return by_cell(outcomes)


@pytest.mark.parametrize("name", TRUTHS)
async def test_every_fault_gets_the_true_verdict(zoo, name):
    assert not wrong_verdicts(zoo, name), wrong_verdicts(zoo, name)


@pytest.mark.parametrize(("name", "fault", "at", "words"), EVIDENCE)
async def test_the_report_gives_the_evidence(zoo, name, fault, at, words):
    assert words in str(zoo[name, fault, at])


@pytest.mark.parametrize("name", ["no-deadline"])
async def test_each_experiment_has_a_fresh_operator_and_keeps_what_it_last_saw(zoo, name):
    outcomes = [zoo[name, fault, "busy"] for fault in EVERY]
    pods = (pod["metadata"] for outcome in outcomes for pod in outcome.pods)
    assert len({pod["uid"] for pod in pods if pod["labels"]["app"] == "operator"}) == len(EVERY)
    assert zoo[name, "freeze", "busy"].resource["status"]["phase"] == "Working"


@pytest.mark.parametrize("name", ["correct"])
async def test_nothing_of_an_operator_is_left_once_the_run_is_over(zoo, name, midplan_stage):
    roles = Resource("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles")
    for resource in NAMESPACES, CRDS, roles:
        found = (await midplan_stage.cluster.kube.list(resource)).items
        assert [Key.of(each).name for each in found if "zoo" in Key.of(each).name] == []
