"""Pods on one shared cluster. The status sequences are those of a real kubelet."""

import asyncio
import re
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from quotas import enforce_quota

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.local.start import local_cluster
from midplan.cluster.waiting import poll
from midplan.kube import ApiError, Key, Resource
from midplan.kube.resources import CONFIG_MAPS, PODS, SECRETS

pytestmark = pytest.mark.asyncio(loop_scope="module")

SLEEPS = "echo up; exec sleep 600"
OBEYS_TERM = "trap 'exit 0' TERM; echo up; sleep 600 & wait"
IGNORES_TERM = "trap '' TERM; echo up; exec sleep 600"
SPAWNS = "(setsid sleep 600 & echo $!); sleep 600 & echo $!; echo up; wait"
START = ["Pending", "Pending ContainerCreating"]
TALKS = Path(__file__).with_name("talker.py").read_text()


def named(name, **fields):
    return {"metadata": {"name": name, "namespace": "default"}} | fields


async def spawned(bench, pod):
    return [psutil.Process(int(pid)) for pid in re.findall(r"\d+", await bench.cluster.logs(pod))]


async def test_a_deleted_pod_goes_through_a_kubelets_steps(bench):
    pod = await bench.start(OBEYS_TERM, readinessProbe={"exec": {"command": ["true"]}})
    await bench.kube.delete(PODS, pod.key)
    await bench.gone(pod.key)
    assert bench.steps(pod.key) == [
        *START,
        "Running",
        "Running Ready",
        "Running Ready deleting",
        "Running exit=0 deleting",
        "Succeeded exit=0 deleting",
        "gone",
    ]
    addresses = {p.status.phase: p.status.pod_ip for p in bench.history[pod.key] if p}
    assert addresses == {
        "Pending": "",
        "Running": pod.status.pod_ip,
        "Succeeded": pod.status.pod_ip,
    }


async def test_ignoring_sigterm_lasts_for_the_grace_period_or_briefly_if_forced(bench):
    graceful, forced = await asyncio.gather(bench.start(IGNORES_TERM), bench.start(IGNORES_TERM))
    await bench.kube.delete(PODS, graceful.key, grace=2)
    await bench.kube.delete(PODS, forced.key, grace=0)
    assert await bench.cluster.process_state(forced) == "running"
    await bench.gone(graceful.key)
    assert bench.steps(graceful.key)[-4:] == [
        "Running Ready deleting",
        "Running exit=137 deleting",
        "Failed exit=137 deleting",
        "gone",
    ]
    assert bench.steps(forced.key)[-2].startswith("Running Ready")

    async def dead():
        return await bench.cluster.process_state(forced) == "gone"

    await poll(dead, "the process did not die")


async def test_every_descendant_is_dead_before_a_kill_is_reported(bench):
    pod, bystander = await asyncio.gather(bench.start(SPAWNS), bench.start(SPAWNS))
    children, spared = await spawned(bench, pod), await spawned(bench, bystander)
    await bench.cluster.signal(pod, signal.SIGKILL)
    await bench.reaches(pod.key, "exit=137")
    assert [child.is_running() for child in children + spared] == [False, False, True, True]
    await bench.reaches(pod.key, "Failed")
    assert bench.steps(pod.key) == [*START, "Running Ready", "Running exit=137", "Failed exit=137"]
    with pytest.raises(MidplanError, match="its process is gone"):
        await bench.cluster.signal(pod, signal.SIGKILL)


async def test_a_signal_reaches_the_main_process_or_everything(bench):
    pod = await bench.start(SPAWNS)
    children = await spawned(bench, pod)
    await bench.cluster.signal(pod, signal.SIGSTOP)
    assert await bench.cluster.process_state(pod) == "stopped"
    assert psutil.STATUS_STOPPED not in {child.status() for child in children}
    await bench.cluster.signal(pod, signal.SIGSTOP, everything=True)
    assert {child.status() for child in children} == {psutil.STATUS_STOPPED}
    await bench.cluster.signal(pod, signal.SIGCONT, everything=True)
    assert await bench.cluster.process_state(pod) == "running"
    recycled = pod.model_copy(update={"metadata": pod.metadata.model_copy(update={"uid": "other"})})
    assert await bench.cluster.process_state(recycled) == "gone"


async def test_an_unmapped_image_backs_off_until_it_is_added(bench):
    key = await bench.create(SLEEPS, image="late")
    await bench.reaches(key, "ImagePullBackOff")
    assert bench.steps(key) == [*START, "Pending ErrImagePull", "Pending ImagePullBackOff"]
    bench.cluster.add_image("late", ["sh", "-c"])
    await bench.reaches(key, "Running Ready")


async def test_a_command_that_cannot_start_says_why(bench):
    pod = await bench.reaches(await bench.create("", command=["no-such-program"]), "Failed")
    ending = pod.status.container_statuses[0].state.terminated
    assert (ending.exit_code, ending.reason) == (128, "StartError")
    assert "no-such-program" in ending.message


async def test_the_first_restart_is_at_once_and_the_second_backs_off(bench):
    script = "test -e ran && echo second || echo first; touch ran; test -e ran && sleep 600"
    pod = await bench.reaches(await bench.create(script, {"restartPolicy": "Always"}), "Ready")
    await bench.logged(pod, "first")
    assert (await bench.kubectl("logs", "--previous", pod.key.name)).returncode == 1
    await bench.cluster.signal(pod, signal.SIGKILL)
    pod = await bench.until(pod.key, lambda pod: pod.status.container_statuses[0].restart_count)
    assert await bench.logged(pod, "\n") == "second\n"
    assert (await bench.kubectl("logs", "--previous", pod.key.name)).stdout == "first\n"
    assert "Running CrashLoopBackOff" not in bench.steps(pod.key)
    await bench.cluster.signal(pod, signal.SIGKILL)
    await bench.reaches(pod.key, "Running CrashLoopBackOff")
    await bench.kube.delete(PODS, pod.key)
    await bench.gone(pod.key)


async def test_kubectl_tails_and_follows_a_log(bench, tmp_path):
    script = f"echo one; echo up; until test -e {tmp_path}/go; do sleep 0.05; done; echo last >&2"
    pod = await bench.start(script)
    follow = await asyncio.create_subprocess_exec(
        *bench.kubectl_command("logs", "-f", "--tail=1", pod.key.name), stdout=-1
    )
    async with asyncio.timeout(60):
        assert await follow.stdout.readline() == b"up\n"
        (tmp_path / "go").touch()
        assert (await follow.communicate())[0] == b"last\n"
    assert await bench.cluster.logs(pod) == "one\nup\nlast\n"


async def test_probes_decide_readiness_and_life(bench, tmp_path):
    def exists(name):
        return {"exec": {"command": ["test", "-e", f"{tmp_path}/{name}"]}, "periodSeconds": 1} | {
            "failureThreshold": 1,
            "timeoutSeconds": 30,
        }

    def serving(**probe):
        return bench.create(TALKS, image="python", readinessProbe=probe | {"failureThreshold": 1})

    (tmp_path / "alive").touch()
    mortal = await bench.start(SLEEPS, livenessProbe=exists("alive"))
    good = [await serving(httpGet={"port": 8000}), await serving(tcpSocket={"port": 7000})]
    bad = [await serving(httpGet={"port": 8000, "path": "/missing"})]
    bad.append(await serving(tcpSocket={"port": 7001}))
    for key in good:
        await bench.reaches(key, "Ready")
    for key in bad:
        await bench.logged(await bench.reaches(key, "Running"), "up")
        assert "Readiness probe failed" in await bench.event(key, "Unhealthy")
    assert bench.steps(mortal.key)[-1] == "Running Ready"
    (tmp_path / "alive").unlink()
    await bench.reaches(mortal.key, "Failed exit=143")
    assert [bench.steps(key)[-1] for key in bad] == ["Running", "Running"]
    for key in good + bad:
        await bench.kube.delete(PODS, key)


@pytest.mark.parametrize(("code", "outcome"), [(0, "Succeeded"), (3, "Failed PodInitializing")])
async def test_init_containers_run_first_and_share_volumes(bench, code, outcome):
    mounts = [{"name": "shared", "mountPath": "/shared"}]
    init = bench.container(f"echo hi > /shared/f; exit {code}", "init", volumeMounts=mounts)
    spec = {"initContainers": [init], "volumes": [{"name": "shared", "emptyDir": {}}]}
    key = await bench.create("grep hi f", spec, volumeMounts=mounts, workingDir="/shared")
    await bench.reaches(key, outcome)


async def test_a_pod_waits_for_its_sources_and_sees_only_what_it_was_given(bench):
    def reference(variable, kind, name, **more):
        return {"name": variable, "valueFrom": {kind: {"name": name, "key": "word"} | more}}

    key = await bench.create(
        'cat "$FILE"; echo " $(SECRET)"; env',
        {"volumes": [{"name": "s", "secret": {"secretName": "late"}}]},
        volumeMounts=[{"name": "s", "mountPath": "/etc/late"}],
        envFrom=[{"prefix": "ALL_", "secretRef": {"name": "late"}}],
        env=[
            {"name": "FILE", "value": "/etc/late/word"},
            reference("SECRET", "secretKeyRef", "late"),
            reference("PLAIN", "configMapKeyRef", "later"),
            reference("ABSENT", "configMapKeyRef", "never", optional=True),
            {"name": "BOTH", "value": "$(PLAIN)+$(ABSENT)"},
        ],
    )
    await bench.reaches(key, "ContainerCreating")
    await bench.kube.create(SECRETS, named("late", stringData={"word": "hush"}))
    await bench.reaches(key, "CreateContainerConfigError")
    await bench.kube.create(CONFIG_MAPS, named("later", data={"word": "open"}))
    first, *rest = (await bench.cluster.logs(await bench.reaches(key, "Succeeded"))).splitlines()
    seen = dict(line.split("=", 1) for line in rest)
    assert (first, seen["ALL_word"], seen["BOTH"]) == ("hush hush", "hush", "open+$(ABSENT)")
    given = {"POD_IP", "FILE", "SECRET", "PLAIN", "BOTH", "ALL_word"}
    assert seen.keys() - {"PWD", "SHLVL", "_"} == given | {"PATH", "HOME", "KUBECONFIG", "GODEBUG"}


async def test_a_pod_acts_as_its_service_account(bench):
    key = await bench.create("kubectl get secrets; command -v tofu")
    log = await bench.cluster.logs(await bench.reaches(key, "Succeeded"))
    assert 'User "system:serviceaccount:default:default" cannot list resource "secrets"' in log


async def test_what_cannot_be_honoured_is_reported(bench):
    key = await bench.create(SLEEPS, resources={"limits": {"memory": "1Mi"}})
    assert (await bench.event(key, "NotHonoured")).endswith(": resources, securityContext")


async def test_restricted_is_enforced_unless_a_namespace_relaxes_it(bench):
    def pod(namespace):
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "root", "namespace": namespace},
            "spec": {"containers": [bench.container("true", securityContext={})]},
        }

    with pytest.raises(ApiError, match='violates PodSecurity "restricted'):
        await bench.cluster.apply([pod("default")])
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    account = {"name": "default", "namespace": "lax"}
    await bench.cluster.apply(
        [
            {
                "apiVersion": "v1",
                "kind": "Namespace",
                "metadata": {"name": "lax", "labels": labels},
            },
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account},
            pod("lax"),
        ]
    )


async def test_a_quota_is_enforced(bench):
    await enforce_quota(bench.kube, "kube-public", secrets="1")
    metadata = {"name": "one", "namespace": "kube-public"}
    await bench.kube.create(SECRETS, {"metadata": metadata})
    with pytest.raises(ApiError, match="exceeded quota"):
        await bench.kube.create(SECRETS, {"metadata": metadata | {"name": "two"}})


async def test_a_crd_and_its_object_apply_together(bench):
    widget = {"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}}
    with pytest.raises(UsageError, match="no kind Widget"):
        await bench.cluster.apply([widget])
    schema = {"openAPIV3Schema": {"type": "object"}}
    crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.example.com"},
        "spec": {
            "group": "example.com",
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
    await bench.cluster.apply([crd, widget])
    assert await bench.kube.find(
        Resource("example.com/v1", "Widget", "widgets"), Key("default", "w")
    )


async def test_a_second_cluster_runs_beside_it_and_names_the_log_of_a_child_that_dies(
    bench, tmp_path
):
    with pytest.raises(UsageError, match="already running"):
        async with local_cluster(bench.cluster.directory):
            pass

    async def lose_the_scheduler():
        async with local_cluster(tmp_path) as second:
            server = urlsplit(re.findall(r"https://[\d.:]+", second.kubeconfig.read_text())[0])
            addresses.append((server.hostname, server.port))
            assert second.host_address != bench.cluster.host_address
            assert (await second.kube.list(PODS)).items == []
            (scheduler,) = (
                process
                for process in psutil.Process().children(recursive=True)
                if process.name() == "kube-scheduler" and process.cwd() == str(tmp_path)
            )
            scheduler.kill()
            await asyncio.sleep(60)

    addresses = []
    with pytest.raises(MidplanError, match="kube-scheduler died of signal 9") as failure:
        await lose_the_scheduler()
    assert str(tmp_path / "logs/kube-scheduler.log") in str(failure.value)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(addresses[0], 1)
    await bench.start(SLEEPS)
