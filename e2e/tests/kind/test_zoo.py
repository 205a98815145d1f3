"""Small operators whose flaws are known each get the right verdict for every fault."""

import pytest
import pytest_asyncio
from zoo_targets import DONE, run_and_uninstall, task, zoo_file

from midplan.chaos.faults import FAULTS
from midplan.kube import Key, Resource
from midplan.kube.resources import CRDS, NAMESPACES
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target

pytestmark = [
    pytest.mark.asyncio(loop_scope="session"),
    pytest.mark.alone,
    pytest.mark.timeout(2400),
]

DEATHS = ("kill", "vanish", "delete", "force-delete", "evict")
SILENCES = ("node-loss", "freeze", "partition", "hang")
EVERY = [name for name, fault in FAULTS.items() if not fault.needs_runner]


def truth(deaths, silences, **others):
    """The verdict of each fault at busy. A keyword's underscore stands for a hyphen."""
    usual = dict.fromkeys(DEATHS, deaths) | dict.fromkeys(SILENCES, silences)
    named = {fault.replace("_", "-"): verdict for fault, verdict in others.items()}
    return usual | {"controller-kill": "recovered"} | named


AT_BUSY = {
    "correct": truth("recovered", "recovered"),
    "no-deadline": truth("recovered", "wedged"),
    "wait-for-ready": truth("wedged", "wedged", kill="survived"),
    "long-back-off": truth("late", "late"),
    "gives-up": truth("gave-up", "gave-up"),
    "swallows": truth("unsafe", "unsafe"),
    # Kubernetes removes the victim's pod in the other cases, so nothing is left to leak.
    "leaks": truth(
        "recovered", "unsafe", kill="unsafe", node_loss="recovered", controller_kill="unsafe"
    ),
    "job": truth(
        "recovered",
        "stuck",
        node_loss="recovered",
        partition="survived",
        controller_kill="survived",
    ),
    "service": truth(
        "recovered", "recovered", partition="survived", hang="survived", controller_kill="survived"
    ),
    "one-thread": truth("recovered", "wedged"),
}
AT_IDLE = {
    "service": {"vanish": "recovered", "freeze": "recovered"},
    "service-no-deadline": {"vanish": "recovered", "hang": "wedged"},
}
NAMES = list(AT_BUSY | AT_IDLE)


def keys_of(name, gate):
    second = task(name, gate, "second")
    return {
        "wait-for-ready": {"declares_metrics": True},
        "long-back-off": {"declares_metrics": True},
        # Work counts as skipped only if it was cut far short of what it takes unharmed.
        "swallows": {"seconds": 10, "deadline": 30},
        "leaks": {"deadline": 28},  # so that a lost node's pod is evicted before the node is back
        "service": {
            "metrics": {"port": 8080},
            "trigger": {"after": DONE, "patch": {"spec": {"seconds": 1}}},
        },
        "service-no-deadline": {
            "declares_metrics": True,
            "trigger": {"after": DONE, "create": second},
        },
    }.get(name, {})


def aims(name):
    """Every fault is run at busy, so a new one fails these tests until the table has its truth."""
    busy = [(fault, "busy") for fault in EVERY if name in AT_BUSY]
    return busy + [(fault, "idle") for fault in AT_IDLE.get(name, ())]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def zoo(midplan_stage, gate, tmp_path_factory, request):
    """Runs the selected operators side by side. An odd seed brings a lost node back sooner."""
    tests = (item for item in request.session.items if item.path == request.path)
    folder, cells = tmp_path_factory.mktemp("zoo"), []
    for name in dict.fromkeys(item.callspec.params["name"] for item in tests):
        target = load_target(zoo_file(folder, gate, name, **keys_of(name, gate)))
        cells += [Experiment(target, *aim, seed=1) for aim in aims(name)]
    outcomes = await run_and_uninstall(midplan_stage, cells, jobs=10)
    runs = (each.recording for each in outcomes)
    return dict(zip(((run.policy, run.fault, run.at) for run in runs), outcomes, strict=True))


@pytest.mark.parametrize("name", NAMES)
async def test_every_fault_gets_the_true_verdict(zoo, name):
    truths = {"busy": AT_BUSY.get(name), "idle": AT_IDLE.get(name)}
    found = [(zoo[name, fault, at], truths[at].get(fault)) for fault, at in aims(name)]
    wrong = [outcome for outcome, true in found if outcome.verdict != true]
    assert not wrong, "\n\n".join(map(str, wrong))


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("no-deadline", "freeze", "only this object's key is stuck"),
        ("no-deadline", "freeze", "turn on keepalive, and give the call or the worker pod a dead"),
        ("one-thread", "freeze", "the whole operator is stuck"),
        ("wait-for-ready", "vanish", "workqueue_longest_running_processor_seconds"),
        ("wait-for-ready", "kill", "Nothing shows that the operator noticed"),
        ("long-back-off", "kill", "status = StatusCode.UNAVAILABLE"),
        ("gives-up", "hang", "DEADLINE_EXCEEDED"),
        ("swallows", "partition", "killed_work_is_not_done"),
        ("leaks", "kill", "nothing_leaks"),
        ("job", "freeze", "its reconcile is not parked"),
    ],
)
async def test_the_report_gives_the_evidence(zoo, name, fault, words):
    assert words in str(zoo[name, fault, "busy"])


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
