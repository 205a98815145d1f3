"""The proxy carries whatever a client sends, and a sweep reaches pods that know nothing of it."""

import gzip
import json
import ssl

import aiohttp
import pytest
from sweeps import sweep, sweep_file

from midplan.chaos.api_proxy import ApiFault, api_proxy, routed_proxy
from midplan.kube import Conflict, Key, connect
from midplan.kube.credentials import CredentialSource
from midplan.kube.resources import CONFIG_MAPS
from midplan.testbed.external import load_target
from midplan.testbed.stage.routing import routed
from midplan.testbed.verdict.causes import by_cause

pytestmark = pytest.mark.asyncio(loop_scope="session")
TIMEOUT = aiohttp.ClientTimeout(60)


@pytest.mark.core
@pytest.mark.alone
async def test_a_small_sweep_finds_the_one_write_that_matters(midplan_stage, tmp_path):
    async with routed(midplan_stage) as stage:
        target = load_target(sweep_file(tmp_path, "finalizer-last"))
        outcomes = await sweep(stage, target, ["delete-resource"], ["claim", "Making"], patience=5)
    verdicts = {each.history.at.partition("/")[0]: each.verdict for each in outcomes}
    assert verdicts == {"create:configmaps": "unsafe", "update:tasks": "survived"}, outcomes
    assert list(by_cause(outcomes)) == ["It leaves a ConfigMap too many after the step delete"]


async def test_a_compressed_reply_and_an_upgrade_pass_as_they_are(midplan_stage):
    kube = midplan_stage.cluster.kube
    async with (
        midplan_stage.namespace("bytes") as namespace,
        api_proxy(midplan_stage.cluster) as proxy,
    ):
        large = {
            "metadata": {"namespace": namespace, "name": "large"},
            "data": {"x": "x" * 500_000},
        }
        await kube.create(CONFIG_MAPS, large)
        client = await CredentialSource(proxy.kubeconfig, None).get()
        headers = {"Authorization": client.authorization, "Accept-Encoding": "gzip"}
        async with aiohttp.ClientSession(
            proxy.url, headers=headers, timeout=TIMEOUT, auto_decompress=False
        ) as session:
            async with session.get(CONFIG_MAPS.path(namespace, "large"), ssl=client.tls) as reply:
                assert json.loads(gzip.decompress(await reply.read()))["data"] == large["data"]
            watch = f"{CONFIG_MAPS.path(namespace)}?watch=1&fieldSelector=metadata.name=large"
            async with session.ws_connect(watch, ssl=client.tls, origin=proxy.url) as socket:
                assert (await socket.receive_json(timeout=60))["object"]["data"] == large["data"]
                await kube.delete(CONFIG_MAPS, Key(namespace, "large"))
                assert (await socket.receive_json(timeout=60))["type"] == "DELETED"


async def test_a_write_that_the_server_refuses_is_no_lost_reply(midplan_stage):
    async with (
        midplan_stage.namespace("refused") as namespace,
        api_proxy(midplan_stage.cluster) as proxy,
        connect(proxy.kubeconfig) as kube,
    ):
        old = await kube.create(CONFIG_MAPS, {"metadata": {"namespace": namespace, "name": "a"}})
        await kube.patch(CONFIG_MAPS, Key.of(old), {"data": {"newer": "yes"}})
        lost = proxy.inject(ApiFault.COMMIT_THEN_FAIL, times=1)
        with pytest.raises(Conflict):
            await kube.update(CONFIG_MAPS, old)
        assert lost.hits == 0


@pytest.mark.alone
async def test_a_routed_proxy_lends_no_credential(midplan_stage):
    cluster = midplan_stage.cluster
    authority = await cluster.kube.get(CONFIG_MAPS, Key("default", "kube-root-ca.crt"))
    tls = ssl.create_default_context(cadata=authority["data"]["ca.crt"])
    tls.check_hostname = False  # On kind the certificate names the Service, and not this machine.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    async with (
        routed_proxy(cluster) as proxy,
        aiohttp.ClientSession(proxy.url, timeout=TIMEOUT) as session,
    ):

        async def status(path, **headers):
            async with session.get(path, ssl=tls, headers=headers) as reply:
                return reply.status

        assert proxy.url.startswith(f"https://{cluster.host_address}:")
        assert not proxy.kubeconfig.exists()
        assert await status("/version") == 200
        assert await status("/api/v1/secrets") == 403
        assert await status("/api/v1/secrets", Authorization="Bearer None") == 401
        assert await status("/api/v1/secrets", Connection="Upgrade", Upgrade="SPDY/3.1") == 403
