"""What version 2 of the target file does with the real kubectl, and that needs no kubelet."""

import asyncio
import json
import shlex
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from held_work import open_gate

from midplan.base.errors import UsageError
from midplan.kube import Key
from midplan.kube.resources import CONFIG_MAPS, NAMESPACES, PODS
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.external.file import read_target_file
from midplan.testbed.external.install import Installation
from midplan.testbed.stage import Stage
from midplan.testbed.workload.signs import parse_sign

pytestmark = pytest.mark.asyncio(loop_scope="module")

SIGNS = {
    "condition=Ready": True,
    "condition=ready=TRUE": True,
    "condition=Ready=false": False,
    "condition=Missing": False,
    "create": True,
    "delete": False,
    "jsonpath='{.status.phase}'=Running": True,
    "jsonpath='{.status.phase}'=running": False,
    "jsonpath=status.phase=Running": True,
    "jsonpath='{.status.podIP}'": True,
    "jsonpath='{.status.reason}'": False,
    "jsonpath='{.status.containerStatuses[0].ready}'=true": True,
    "jsonpath='{.status.containerStatuses[-1].restartCount}'=0": True,
    "jsonpath='{.status.containerStatuses[*].name}'=main": True,
    "jsonpath='{.status.conditions[?(@.type==\"Ready\")].status}'=True": True,
    "jsonpath='{.status.conditions[?(@.type==\"Ready\")].status}'=False": False,
    "jsonpath='{.status.phase}'=' Running'": True,
    "jsonpath='{.metadata.annotations.a\\.b/c}'='d e'": True,
}


@pytest.fixture
def held_work(bench):
    """A shell script that prints `working`, and is then held."""
    with open_gate(bench.cluster) as gate:
        yield f"exec {shlex.join(gate.command())}"


def named(kind, name, version="v1", **body):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


def write(folder, **keys):
    usual = {"version": 2, "resource": named("ConfigMap", "demo"), "workers": "app=worker"}
    usual |= {"busy": {"log": "working"}, "done": "condition=Complete"}
    (path := folder / "target.yaml").write_text(json.dumps(usual | keys))
    return path


async def test_a_sign_holds_exactly_when_kubectl_wait_succeeds(bench):
    pod = await bench.start("echo up; exec sleep 600")
    raw = await bench.kube.patch(PODS, pod.key, {"metadata": {"annotations": {"a.b/c": "d e"}}})

    async def kubectl_agrees(sign, holds):
        words = shlex.split(f"pod/{pod.key.name} --for={sign} --timeout={30 if holds else 1}s")
        return ((await bench.kubectl("wait", *words)).returncode == 0) == holds

    assert {sign: parse_sign(sign).holds([raw]) for sign in SIGNS} == SIGNS
    agreed = await asyncio.gather(*map(kubectl_agrees, SIGNS, SIGNS.values()))
    assert dict(zip(SIGNS, agreed, strict=True)) == dict.fromkeys(SIGNS, True)
    several = "jsonpath={.status.conditions[*].status}"
    refused = await bench.kubectl("wait", f"pod/{pod.key.name}", f"--for={several}")
    assert "more than one" in str(refused.stderr)
    with pytest.raises(ValueError, match="values"):
        parse_sign(several).holds([raw])


@asynccontextmanager
async def served(text):
    async def answer(request):
        return web.Response(text=text)

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/release.yaml"
    finally:
        await runner.cleanup()


async def installation(cluster, file):
    return await Installation.plan(Stage(cluster), file)


async def test_an_install_goes_where_it_says_replaces_nothing_and_leaves_nothing(bench, tmp_path):
    kube, elsewhere = bench.kube, named("ConfigMap", "from-url")
    elsewhere["metadata"]["namespace"] = "shipped"
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.yaml").write_text(json.dumps(named("ConfigMap", "from-folder")))
    keys = Key("shipped", "from-url"), Key("default", "from-folder")
    async with served(json.dumps(elsewhere)) as url:
        file = read_target_file(write(tmp_path, install=[url, "folder"]))
        first, second = [await installation(bench.cluster, file) for _ in range(2)]
    await first.install()
    with pytest.raises(UsageError, match="has ConfigMap from-url already"):
        await second.install()
    assert all([await kube.find(CONFIG_MAPS, key) for key in keys])
    (owner,) = (await kube.get(CONFIG_MAPS, keys[1]))["metadata"]["ownerReferences"]
    (tmp_path / "ns.yaml").write_text(json.dumps(named("Namespace", "shipped")))
    relabels = read_target_file(write(tmp_path, install="ns.yaml"))
    with pytest.raises(UsageError, match="has Namespace shipped already"):
        await (await installation(bench.cluster, relabels)).install()
    await first.uninstall()
    assert not any([await kube.find(CONFIG_MAPS, key) for key in keys])
    assert not any([await kube.find(NAMESPACES, Key("", n)) for n in ("shipped", owner["name"])])


async def test_a_worker_in_another_namespace_is_sent_to_the_node_that_is_lost(
    bench, held_work, tmp_path
):
    """The resource only stands for the work. The signs are on a Job, whose own controller acts."""
    container = bench.container(held_work)
    pod = {"metadata": {"labels": {"app": "worker"}}}
    pod["spec"] = {"containers": [container], "restartPolicy": "Never"}
    job = named("Job", "work", "batch/v1", spec={"template": pod})
    job["metadata"]["namespace"] = there = "$(NAMESPACE)-workers"
    path = write(
        tmp_path,
        setup=[named("Namespace", there), job],
        workers={"selector": "app=worker", "namespace": there},
        done=f"jobs.batch/work -n {there} --for=jsonpath={{.status.succeeded}}=1",
        bound="90s",
        sibling=False,
    )
    outcome = await Experiment(load_target(path), "node-loss").run(Stage(bench.cluster))
    assert outcome.verdict == "recovered", outcome
    assert "not Ready" in outcome.why[0]
    assert outcome.unharmed.answers_nudge is False


async def test_a_hang_can_come_from_a_patch(bench, held_work, tmp_path):
    def job(script):
        pod = {"metadata": {"labels": {"app": "worker"}}}
        pod["spec"] = {"containers": [bench.container(script)], "restartPolicy": "Never"}
        return {"template": pod, "activeDeadlineSeconds": 25}

    path = write(
        tmp_path,
        resource=named("Job", "demo", "batch/v1", spec=job(held_work)),
        hang={"patch": {"spec": job("echo working; exec sleep 600")}},
        failed="condition=FailureTarget",
        bound="90s",
    )
    outcome = await Experiment(load_target(path), "hang").run(Stage(bench.cluster))
    assert outcome.verdict == "gave-up", outcome
    assert "DeadlineExceeded" in outcome.advice["Last status"]
