"""`--context` against the real API server, with the real kubectl to compare it with."""

import base64
import json
import os
from contextlib import AsyncExitStack

import pytest
import yaml

from midplan.chaos.faults.deaths import Evict
from midplan.chaos.victim import Missed, Victim
from midplan.cluster.existing import existing_cluster
from midplan.cluster.kubeconfig import CONTEXT
from midplan.cluster.waiting import poll
from midplan.kube import ApiError, Key, Selection, connect
from midplan.kube.resources import CONFIG_MAPS, PODS, SECRETS
from midplan.kube.transport import Request
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.stage import Stage

pytestmark = pytest.mark.asyncio(loop_scope="module")

AUTHENTICATION, RBAC = "authentication.k8s.io/v1", "rbac.authorization.k8s.io"
EXEC = "client.authentication.k8s.io/v1"
DEFAULT = Selection("default")


def named(version, kind, name, **body):
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def admins(bench):
    """The content of the administrator's kubeconfig, which a test may change."""
    return yaml.safe_load(bench.cluster.kubeconfig.read_text())


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


async def who_am_i(kube):
    body = {"apiVersion": AUTHENTICATION, "kind": "SelfSubjectReview"}
    review = await kube.request(
        Request("POST", f"/apis/{AUTHENTICATION}/selfsubjectreviews", body=body)
    )
    return review["status"]["userInfo"]


async def kubectl_is(bench, kubeconfig):
    done = await bench.kubectl(f"--kubeconfig={kubeconfig}", "auth", "whoami", "-ojson")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["status"]["userInfo"]


async def test_it_has_only_the_rights_of_whom_the_kubeconfig_impersonates(bench, tmp_path):
    config = admins(bench)
    extra = {"example.dev/why 100%": ["one", "two"]}
    acts_as = {"as": "ana", "as-uid": "7", "as-groups": ["readers", "x"], "as-user-extra": extra}
    config["users"][0]["user"] |= acts_as
    path = write(tmp_path / "kubeconfig", config)
    rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list"]}
    binding = {
        "subjects": [{"kind": "Group", "name": "readers"}],
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "reader"},
    }
    role = named(f"{RBAC}/v1", "Role", "reader", rules=[rule])
    await bench.cluster.apply([role, named(f"{RBAC}/v1", "RoleBinding", "reader", **binding)])
    async with existing_cluster(CONTEXT, path) as cluster:
        groups = ["readers", "x", "system:authenticated"]
        expected = {"username": "ana", "uid": "7", "groups": groups, "extra": extra}
        assert await who_am_i(cluster.unrestricted) == await kubectl_is(bench, path) == expected
        await poll(lambda: cluster.kube.list(CONFIG_MAPS, DEFAULT), "the role did not take effect")
        with pytest.raises(ApiError, match='User "ana" cannot list resource "secrets"'):
            await cluster.kube.list(SECRETS, DEFAULT)
        with pytest.raises(ApiError, match='User "ana" cannot watch'):
            await anext(cluster.kube.watch(CONFIG_MAPS, DEFAULT, "0"))


def with_plugin(bench, folder, *statuses, **keys):
    """Each run of the plugin notes what it was told, and gives the next of `statuses`."""
    config = admins(bench)
    for number, status in enumerate(statuses, 1):
        answer = {"apiVersion": EXEC, "kind": "ExecCredential", "status": status}
        write(folder / f"answer-{number}", answer)
    script = 'cd "$FOLDER"; printenv KUBERNETES_EXEC_INFO >> told; cat answer-$(grep -c . told)'
    (folder / "plugin").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "plugin").chmod(0o700)
    plugin = {"apiVersion": EXEC, "command": "./plugin", "interactiveMode": "Never"}
    plugin["env"] = [{"name": "FOLDER", "value": str(folder)}]
    config["users"][0]["user"] = {"exec": plugin | keys}
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    config["clusters"][0]["cluster"]["extensions"] = [extension]
    return write(folder / "kubeconfig", config)


def told(folder):
    return [json.loads(line) for line in (folder / "told").read_text().splitlines() if line]


def admins_certificate(bench):
    user = admins(bench)["users"][0]["user"]
    keys = {"clientCertificateData": "client-certificate", "clientKeyData": "client-key"}
    return {key: base64.b64decode(user[f"{name}-data"]).decode() for key, name in keys.items()}


@pytest.mark.parametrize("provide", [True, False])
async def test_an_exec_plugin_is_told_what_kubectl_tells_it(bench, tmp_path, provide):
    status = admins_certificate(bench)
    path = with_plugin(bench, tmp_path, status, status, provideClusterInfo=provide)
    async with connect(path) as kube:
        assert await who_am_i(kube) == await kubectl_is(bench, path)
    ours, kubectls = told(tmp_path)
    assert ours == kubectls
    assert ("cluster" in ours["spec"]) == provide


async def test_an_exec_plugin_runs_again_once_its_token_is_refused(bench, tmp_path):
    refused = {"token": "revoked", "expirationTimestamp": "2999-01-01T00:00:00Z"}
    async with connect(with_plugin(bench, tmp_path, refused, admins_certificate(bench))) as kube:
        for _ in range(3):
            await kube.list(SECRETS, DEFAULT)
    assert len(told(tmp_path)) == 2


async def test_a_relative_list_of_kubeconfigs_serves_install_prepare_and_check(
    bench, tmp_path, monkeypatch
):
    config = admins(bench)
    users = {"apiVersion": "v1", "kind": "Config", "users": config.pop("users")}
    # A command that used the current context would have no credentials.
    config["contexts"].append({"name": "other", "context": {"cluster": CONTEXT}})
    write(tmp_path / "here/clusters", config | {"current-context": "other"})
    write(tmp_path / "here/users", users)
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("KUBECONFIG", f"clusters{os.pathsep}./users")
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))
    # If it found no kubeconfig and had no --server, kubectl would dial localhost:8080.
    server = f"--server={config['clusters'][0]['cluster']['server']}"
    create = [str(bench.cluster.directory / "bin/kubectl"), server, "create", "configmap"]
    labels, containers = {"app": "operator"}, [bench.container("exec sleep 600")]
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    write(tmp_path / "there/operator.json", named("apps/v1", "Deployment", "operator", spec=spec))
    write(tmp_path / "there/settings.json", named("v1", "ConfigMap", "installed"))
    keys = {
        "version": 2,
        "prepare": [*create, "prepared", "--namespace=default"],
        "install": [{"manifests": "settings.json"}, {"manifests": "operator.json"}],
        "resource": {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "demo"}},
        "done": "create",
        "bound": "1s",
        "wait": "30s",
        "check": [*create, "checked-$(NAMESPACE)", "--namespace=default"],
    }
    target = load_target(write(tmp_path / "there/target.yaml", keys))
    async with existing_cluster(CONTEXT) as cluster, AsyncExitStack() as cleanup:
        outcome = await Experiment(target, "none").run(Stage(cluster, cleanup=cleanup))
        made = (await bench.kube.list(CONFIG_MAPS, DEFAULT)).items
    names = {Key.of(each).name.partition("-")[0] for each in made}
    assert names >= {"prepared", "installed", "checked"}, outcome


async def test_an_eviction_that_a_budget_refuses_is_missed_and_names_the_budget(bench):
    pod = await bench.start("echo up; exec sleep 600")
    await bench.kube.patch(PODS, pod.key, {"metadata": {"labels": {"app": "guarded"}}})

    async def budget(available, allowed):
        spec = {"minAvailable": available, "selector": {"matchLabels": {"app": "guarded"}}}
        await bench.cluster.apply([named("policy/v1", "PodDisruptionBudget", "keep", spec=spec)])
        for field in ("currentHealthy}=1", f"desiredHealthy}}={available}", allowed):
            done = await bench.kubectl("wait", "pdb/keep", f"--for=jsonpath={{.status.{field}")
            assert done.returncode == 0, done.stderr

    await budget(1, "disruptionsAllowed}=0")
    async with existing_cluster(CONTEXT, bench.cluster.kubeconfig) as cluster:
        cluster.admit_pod(pod)
        codes = []
        cluster.unrestricted.transport.on_response = lambda code, method, host: codes.append(code)
        victim = Victim(cluster, None, pod, None, keepalive_time=1, scale=1, seed=0)
        with pytest.raises(Missed, match=r"budget keep needs 1 healthy.*use the fault `delete`"):
            await anext(Evict().inject(victim))
        assert codes == ["429"]
        await budget(0, "disruptionsAllowed}=1")
        assert "gone" in await anext(Evict().inject(victim))


async def test_statuses_are_sorted_by_name_but_those_of_init_containers_are_not(bench):
    init = [bench.container("true", name) for name in ("z-init", "a-init")]
    main = [bench.container("exec sleep 600", name) for name in ("manager", "kube-rbac-proxy")]
    key = await bench.create("", {"initContainers": init, "containers": main})
    status = (await bench.until(key, lambda pod: pod.ready)).status
    assert [each.name for each in status.container_statuses] == ["kube-rbac-proxy", "manager"]
    assert [each.name for each in status.init_container_statuses] == ["z-init", "a-init"]


async def test_the_state_is_of_the_container_that_the_caller_put_first(bench):
    main = [bench.container("true", "a"), bench.container("exec sleep 600", "b")]
    pod = await bench.reaches(await bench.create("", {"containers": main}), "exit=0")
    pod = await bench.until(pod.key, lambda pod: pod.status.container_statuses[1].state.running)
    turned = pod.status.model_copy(
        update={"container_statuses": pod.status.container_statuses[::-1]}
    )
    async with existing_cluster(CONTEXT, bench.cluster.kubeconfig) as cluster:
        assert await cluster.process_state(pod) == "gone"
        assert await cluster.process_state(pod.model_copy(update={"status": turned})) == "running"
