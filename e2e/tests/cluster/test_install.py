"""Installs with the real kubectl and helm. The tests serve the webhooks and charts on loopback."""

import asyncio
import base64
import hashlib
import io
import json
import os
import ssl
import tarfile
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from midplan.base.pki import Authority
from midplan.chaos.faults import NO_FAULT
from midplan.cluster.binaries import find_client
from midplan.cluster.waiting import poll
from midplan.kube import Key, Object
from midplan.kube.resources import CONFIG_MAPS, CRDS, NAMESPACES, NODES
from midplan.testbed.external import webhooks
from midplan.testbed.external.file import read_target_file
from midplan.testbed.external.install import Installation
from midplan.testbed.external.shared import Shared
from midplan.testbed.external.startup import why_cannot_start
from midplan.testbed.external.webhook_probe import why_unreachable
from midplan.testbed.external.webhooks import MUTATING, VALIDATING
from midplan.testbed.stage import Stage, WaitTimeout
from midplan.testbed.stage.pods import restarts

pytestmark = pytest.mark.asyncio(loop_scope="module")

AUTHORITY = Authority.create("webhooks")
BUNDLE = base64.b64encode(AUTHORITY.certificate).decode()


def named(kind, name, version="v1", namespace=None, **body):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def crd(group, scope="Namespaced", kind="Thing", versions=("v1",), **spec):
    schema = {"openAPIV3Schema": {"type": "object"}}
    spec |= {"group": group, "scope": scope, "names": {"kind": kind, "plural": f"{kind.lower()}s"}}
    spec["versions"] = [
        {"name": name, "served": True, "storage": name == "v1", "schema": schema}
        for name in versions
    ]
    return named(CRDS.kind, f"{kind.lower()}s.{group}", CRDS.api_version, spec=spec)


def guard(namespace, config, policy="Fail"):
    """A webhook that every write of a ConfigMap in the namespace has to pass."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}
    hook = {
        "name": "guard.example.com",
        "clientConfig": config,
        "rules": [rule | {"operations": ["*"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": policy,
    }
    return named(VALIDATING.kind, namespace, VALIDATING.api_version, webhooks=[hook])


def target(folder, *steps, **keys):
    """A step is a list of objects, or the keys of a chart."""
    install = []
    for index, step in enumerate(steps):
        if isinstance(step, list):
            (folder / f"{index}.yaml").write_text("\n---\n".join(map(json.dumps, step)))
        install.append(f"{index}.yaml" if isinstance(step, list) else step)
    usual = {"version": 2, "resource": named("ConfigMap", "demo"), "done": "create"}
    (path := folder / "target.yaml").write_text(json.dumps(usual | {"install": install} | keys))
    return read_target_file(path)


@asynccontextmanager
async def installed(bench, file, say=print):
    installation = await Installation.plan(Stage(bench.cluster, say=say), file)
    await installation.install()
    try:
        yield installation
    finally:
        await installation.uninstall()


@asynccontextmanager
async def serving(answer, tls=None, port=0):
    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    try:
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


class Webhook:
    """Allows everything at `path`. While it is not `up`, no call gets through."""

    def __init__(self, folder, path="/validate"):
        pair = AUTHORITY.issue("webhook", server=True, hosts=["127.0.0.1"])
        (pem := folder / "webhook.pem").write_bytes(pair.certificate + pair.key)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(pem)
        self.tls.sni_callback = self._greeted
        self.crashes = False
        self.path, self.up, self.greetings, self.allowed = path, True, 0, []

    def _greeted(self, *_):
        self.greetings += 1
        return None if self.up else ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

    async def answer(self, request):
        if not self.up or self.crashes:
            request.transport.abort()
        if not request.path.startswith(self.path):
            return web.Response(status=404)
        review = await request.json()
        self.allowed.append(review["request"].get("name"))
        review["response"] = {"uid": review.pop("request")["uid"], "allowed": True}
        return web.json_response(review)

    @asynccontextmanager
    async def served(self):
        async with serving(self.answer, self.tls) as port:
            yield {"url": f"https://127.0.0.1:{port}/validate", "caBundle": BUNDLE}

    async def holds_back(self, task):
        """Whether the task is still waiting once it has been turned away twice more."""
        enough = self.greetings + 2
        await poll(lambda: task.done() or self.greetings >= enough, "the webhook was not called")
        return not task.done()


async def test_a_step_waits_for_the_webhooks_before_it_and_a_dead_one_blocks_no_clean_up(
    bench, tmp_path
):
    webhook, key = Webhook(tmp_path), Key("guarded", "second")
    async with webhook.served() as config:
        first = [guard("guarded", {"url": config["url"]})]
        file = target(tmp_path, first, [named("ConfigMap", "second", namespace="guarded")])
        installation = await Installation.plan(Stage(bench.cluster), file)
        installing = asyncio.create_task(installation.install())
        assert await webhook.holds_back(installing)
        inject = {"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": BUNDLE}
        await bench.kube.patch(VALIDATING, Key("", "guarded"), [inject])
        await installing
        assert "second" in webhook.allowed

        webhook.up = False
        restarted = asyncio.create_task(installation.await_ready())
        assert await webhook.holds_back(restarted)
        webhook.up = True
        await restarted
        assert not (await bench.kube.list(MUTATING)).items

        webhook.up = False
        await installation.uninstall()
    assert not await bench.kube.find(CONFIG_MAPS, key)
    assert not await bench.kube.find(NAMESPACES, Key("", "guarded"))


async def test_a_server_that_takes_every_path_answers_and_a_proxy_that_hangs_up_does_not(
    bench, tmp_path
):
    home = Object.model_validate(await bench.kube.get(NAMESPACES, Key("", "default")))

    async def why(config):
        hooks = [webhooks.Webhook("it", config)]
        return await why_unreachable(bench.kube, hooks, home.as_owner(NAMESPACES))

    webhook = Webhook(tmp_path, "/")
    async with webhook.served() as config:
        assert not await why(config)
        webhook.crashes = True
        assert not await why(config)
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1", 0) as proxy:
        url = f"https://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        assert "does not answer" in await why(config | {"url": url})


async def test_a_webhook_that_never_answers_is_named_and_only_an_optional_one_is_passed_over(
    bench, tmp_path
):
    webhook, said = Webhook(tmp_path), []
    async with webhook.served() as config:
        untrusted = {"url": config["url"]}
        hook = {"clientConfig": untrusted, "conversionReviewVersions": ["v1"]}
        converted = crd("converted.test", conversion={"strategy": "Webhook", "webhook": hook})
        cause = "conversion webhook of things.converted.test does not answer.*unknown authority"
        with pytest.raises(WaitTimeout, match=cause):
            async with installed(bench, target(tmp_path, [converted], wait="2s")):
                pass
        file = target(tmp_path, [guard("optional", untrusted, "Ignore")], wait="2s")
        async with installed(bench, file, said.append) as installation:
            await installation.await_ready()
    assert sum("guard.example.com does not answer" in line for line in said) == 1
    assert not await bench.kube.find(CRDS, Key.of(converted))


def chart(name, **files):
    files["Chart.yaml"] = json.dumps({"apiVersion": "v2", "name": name, "version": "1.0.0"})
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{name}/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def needing(api, manifest):
    check = f'{{{{ if not (.Capabilities.APIVersions.Has "{api}") }}}}'
    return check + '{{ fail "an API is missing" }}{{ end }}' + json.dumps(manifest)


@pytest.fixture(autouse=True)
def helm_home(tmp_path, monkeypatch):
    for kind in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"HELM_{kind}_HOME", str(tmp_path / "helm" / kind))


async def test_a_chart_may_list_its_namespaces_and_ask_for_the_apis_of_the_steps_before_it(
    bench, tmp_path
):
    own = named("ConfigMap", "own")
    files = {
        "crds/own.yaml": json.dumps(crd("own.test")),
        "templates/home.yaml": json.dumps(named("Namespace", "home")),
        "templates/other.yaml": json.dumps(named("Namespace", "other")),
        "templates/thing.yaml": needing(
            "first.test/v1/Thing", named("Thing", "a", "first.test/v1")
        ),
        "templates/map.yaml": needing("apps/v1/Deployment", named("ConfigMap", "a", "v1", "other")),
        # Only an install makes this one. Helm may not yet see the API of the chart's own CRD.
        "templates/own.yaml": '{{ if lookup "v1" "Namespace" "" "home" }}'
        + json.dumps(own)
        + "{{ end }}",
    }
    (tmp_path / "app.tgz").write_bytes(chart("app", **files))
    scaffolded = named("Namespace", "scaffolded")
    scaffolded["metadata"]["labels"] = {"app.kubernetes.io/managed-by": "kustomize"}
    step, said = {"helm": "app.tgz", "namespace": "home"}, []
    file = target(tmp_path, [scaffolded, crd("first.test")], step)
    async with installed(bench, file, said.append) as installation:
        keys = {Key("other", "a"), Key("home", "own")}
        assert all([await bench.kube.find(CONFIG_MAPS, key) for key in keys])
        assert keys <= set(map(Key.of, installation.objects))
    assert not [line for line in said if "left" in line]
    left = [await bench.kube.find(NAMESPACES, Key("", n)) for n in ("home", "other", "scaffolded")]
    assert not any(left)
    assert not await bench.kube.find(CRDS, Key("", "things.own.test"))


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def chart_server(archive):
    """Serves the chart `app` both as a repository and as an OCI registry."""

    def blob(kind, content):
        media = f"application/vnd.cncf.helm.{kind}"
        return {"mediaType": media, "digest": digest(content), "size": len(content)}

    metadata = {"apiVersion": "v2", "name": "app", "version": "1.0.0"}
    config, media = json.dumps(metadata).encode(), "application/vnd.oci.image.manifest.v1+json"
    layers = [blob("chart.content.v1.tar+gzip", archive)]
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", config), "layers": layers}
    manifest = json.dumps(manifest | {"mediaType": media}).encode()
    index = {"apiVersion": "v1", "entries": {"app": [metadata | {"urls": ["app-1.0.0.tgz"]}]}}
    files = {digest(each): each for each in (archive, config, manifest)}
    files |= {"index.yaml": json.dumps(index).encode(), "app-1.0.0.tgz": archive, "1.0.0": manifest}

    async def answer(request):
        if (body := files.get(request.path.rpartition("/")[2])) is None:
            return web.Response(status=404)
        kind = media if body is manifest else "application/octet-stream"
        headers = {"Docker-Content-Digest": digest(body)}
        return web.Response(body=body, content_type=kind, headers=headers)

    return answer


async def test_charts_come_from_a_repository_and_from_a_registry(bench, tmp_path, monkeypatch):
    template = json.dumps(named("ConfigMap", "{{ .Release.Name }}"))
    answer = chart_server(chart("app", **{"templates/map.yaml": template}))
    (authority := tmp_path / "ca.pem").write_bytes(AUTHORITY.certificate)
    monkeypatch.setenv("SSL_CERT_FILE", str(authority))
    # From 4.2.1 on, Helm reports a pull from a registry on its standard output.
    report = "case $* in *oci://*) printf 'Pulled: app:1.0.0\\nDigest: sha256:0\\n';; esac"
    (helm := tmp_path / "bin/helm").parent.mkdir()
    helm.write_text(f'#!/bin/sh\n{report}\nexec "{await find_client("helm")}" "$@"\n')
    helm.chmod(0o755)
    monkeypatch.setenv("PATH", str(helm.parent), prepend=os.pathsep)
    async with serving(answer, Webhook(tmp_path).tls) as port:
        add = await bench.cluster.helm_command("repo", "add", "ours", f"https://127.0.0.1:{port}")
        await bench.cluster.tools().run(*add)
        sources = {"repository": "ours/app", "registry": f"oci://127.0.0.1:{port}/charts/app"}
        steps = [{"helm": url, "release": n, "version": "1.0.0"} for n, url in sources.items()]
        async with installed(bench, target(tmp_path, *steps)):
            assert all([await bench.kube.find(CONFIG_MAPS, Key("default", n)) for n in sources])
    assert not any([await bench.kube.find(CONFIG_MAPS, Key("default", n)) for n in sources])


async def test_scope_is_what_the_cluster_or_the_crd_says_whatever_the_name(bench, tmp_path):
    async def definitions(namespace):
        objects = [
            crd("scope.test", "Cluster"),
            crd("scope.test", kind="Cluster"),
            named("Thing", "wide", "scope.test/v1"),
            named("Cluster", "narrow", "scope.test/v1"),
            guard("hooks", {}),
        ]
        target(tmp_path, objects)
        file = target(tmp_path, {"manifests": "0.yaml", "namespace": namespace})
        return set((await Installation.plan(Stage(bench.cluster), file)).definitions)

    shared = await definitions("one") & await definitions("two")
    assert {name for name in shared if not name.startswith("CRD")} == {
        "Thing wide",
        f"{VALIDATING.kind} hooks",
    }


async def test_experiments_take_turns_only_if_they_make_something_cluster_wide(bench, tmp_path):
    async def overlap(*setup):
        keys = {"version": 2, "resource": named("ConfigMap", "demo"), "done": "create"}
        keys |= {"setup": setup, "concurrent": True}
        (path := tmp_path / "target.yaml").write_text(json.dumps(keys))
        shared = Shared()
        async with shared.reserve(Stage(bench.cluster), read_target_file(path), NO_FAULT):
            (claim,) = shared._held.values()
        return claim["cluster"] == "shared"

    assert not await overlap(guard("hooks", {}))
    assert not await overlap(named("Namespace", "fixed"))
    assert await overlap(named("Namespace", "$(NAMESPACE)-more"))
    assert await overlap(crd("db.test", kind="Cluster"), named("Cluster", "db", "db.test/v1"))


def workload(bench, name, namespace="default", kind="Deployment", spec=None, **container):
    labels = {"app": name}
    pod = {"containers": [bench.container("exec sleep 600") | container]} | (spec or {})
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    return named(kind, name, "apps/v1", namespace, spec=spec)


def from_secret(name):
    return [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": name, "key": "key"}}}]


async def test_an_operator_that_cannot_start_is_reported_without_the_wait(bench, tmp_path):
    async def fails(name, reason, *others, **options):
        (folder := tmp_path / name).mkdir()
        file = target(folder, [*others, workload(bench, name, name, **options)], wait="60s")
        with pytest.raises(WaitTimeout, match=reason) as raised:
            await (await Installation.plan(Stage(bench.cluster), file)).install()
        assert "in vain" not in str(raised.value)

    quota = named("ResourceQuota", "none", "v1", "quota", spec={"hard": {"pods": "0"}})
    await asyncio.gather(
        fails("image", "ImagePull.*Check the image's name", image="missing"),
        fails("config", 'ConfigError.*"nothing" not found', env=from_secret("nothing")),
        fails("node", "unschedulable.*selector", spec={"nodeSelector": {"no": "such"}}),
        fails("security", "Deployment security.*violates PodSecurity", securityContext={}),
        fails("stateful", "violates PodSecurity", kind="StatefulSet", securityContext={}),
        fails("account", '"nobody" not found', spec={"serviceAccountName": "nobody"}),
        fails("quota", "exceeded quota", quota),
    )


async def test_what_is_normal_on_the_way_up_is_not_held_against_a_pod(bench):
    stage = Stage(bench.cluster, scale=0.01)

    async def why(key):
        return await why_cannot_start(stage, [await bench.until(key, bool)], [])

    key = await bench.create("true", env=from_secret("issued"))
    await bench.reaches(key, "CreateContainerConfigError")
    assert "issued" in await why(key)
    definition = crd("cert-manager.io", kind="Certificate")
    definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"] |= {
        "x-kubernetes-preserve-unknown-fields": True
    }
    certificate = named("Certificate", "a", "cert-manager.io/v1", spec={"secretName": "issued"})
    await bench.cluster.apply([definition, certificate])
    assert not await why(key)

    key = await bench.create("true", {"nodeSelector": {"no": "such"}})
    await bench.until(key, lambda pod: pod.condition("PodScheduled"))
    assert "unschedulable" in await why(key)
    node = Key.of((await bench.kube.list(NODES)).items[0])
    await bench.kube.patch(NODES, node, {"spec": {"unschedulable": True}})

    async def tainted():
        return "node.kubernetes.io/" in str((await bench.kube.get(NODES, node))["spec"])

    await poll(tainted, "the cordoned node was not tainted")
    assert not await why(key)
    await bench.kube.patch(NODES, node, {"spec": {"unschedulable": False}})

    key = await bench.create("exit 1", {"restartPolicy": "Always"})
    once = await bench.until(key, lambda pod: restarts(pod) and not pod.ready)
    assert not await why_cannot_start(stage, [once], [])
