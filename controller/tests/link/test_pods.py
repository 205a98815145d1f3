"""`pod_gone` over a real Informer, whose cache the tests fill by hand."""

import asyncio
import itertools

import pytest

from midplan.kube import Pod
from midplan.kube.resources import PODS
from midplan.link import pod_gone
from midplan.runtime import Informer

pytestmark = pytest.mark.looptime

VERSIONS = itertools.count()
RUNNING = {"running": {}}
EXITED = {"terminated": {"exitCode": 137}}
CRASHED = {"waiting": {"reason": "CrashLoopBackOff"}}


def raw(uid="ours", state=RUNNING, restarts=0, sidecar=RUNNING, phase="Running", **metadata):
    version = str(next(VERSIONS))
    metadata |= {"name": "w", "namespace": "n", "uid": uid, "resourceVersion": version}
    statuses = [
        {"name": "worker", "state": state, "restartCount": restarts},
        {"name": "proxy", "state": sidecar},
    ]
    return {"metadata": metadata, "status": {"phase": phase, "containerStatuses": statuses}}


POD = Pod.model_validate(raw())


@pytest.fixture
def pods():
    return Informer(None, PODS, Pod.model_validate)


async def reason(gone, seconds=30):
    try:
        return await asyncio.wait_for(gone(), seconds)
    except TimeoutError:
        return None


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"labels": {"a": "b"}}, None),
        ({"uid": "successor"}, "its pod was deleted"),
        ({"deletionTimestamp": "2026-01-01T00:00:00Z"}, "its pod is being deleted"),
        ({"phase": "Failed"}, "its pod ended: Failed"),
        ({"state": EXITED}, "its container worker exited with code 137"),
        ({"state": CRASHED}, "its container worker crashed"),
        ({"restarts": 1}, "its container worker was restarted"),
        ({"sidecar": EXITED}, "its container proxy exited with code 137"),
    ],
)
async def test_a_change_during_a_call(pods, change, expected):
    pods._store(raw())
    asyncio.get_running_loop().call_later(1, pods._store, raw(**change))
    assert await reason(pod_gone(pods, POD), seconds=600) == expected


async def test_a_deletion_between_two_calls_is_not_missed(pods):
    gone = pod_gone(pods, POD)
    pods._store(raw())
    assert await reason(gone) is None
    pods._remove(POD.key, POD)
    assert await reason(gone) == "its pod was deleted"


async def test_a_cache_that_is_behind_is_not_believed(pods):
    gone = pod_gone(pods, Pod.model_validate(raw(restarts=1)))
    assert await reason(gone) is None
    for stale in (raw(uid="predecessor", state=EXITED), raw(state=EXITED), raw(restarts=1)):
        pods._store(stale)
        assert await reason(gone) is None
    pods._store(raw(restarts=1, state=EXITED))
    assert await reason(gone) == "its container worker exited with code 137"


async def test_a_pod_that_never_reaches_the_cache_is_given_up(pods):
    assert await reason(pod_gone(pods, POD), 61) == "the informer has not seen its pod in 1m"


async def test_naming_the_container_leaves_sidecars_out(pods):
    pods._store(raw(sidecar=EXITED))
    assert await reason(pod_gone(pods, POD, container="worker")) is None
    with pytest.raises(ValueError, match=r"no container wroker\. It has: worker, proxy"):
        pod_gone(pods, POD, container="wroker")
