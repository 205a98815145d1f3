"""The runner's Lease, against a small stand-in for the API server."""

import asyncio
import json
import os
import signal
import ssl

import psutil
import pytest
from aiohttp import web

from midplan.proto.v1 import runner_pb2 as pb

SECONDS = 5
TERMS = pb.LeaseTerms(namespace="ns", pod_name="pod", pod_uid="uid", seconds=SECONDS)


class ApiServer:
    def __init__(self):
        self.lease, self.renewals, self.refusals, self.refuse = None, 0, 0, {}

    async def handle(self, request):
        assert request.headers["Authorization"] == "Bearer the-token"
        if status := self.refuse.get(request.method):
            self.refusals += 1
            return web.Response(status=status)
        if request.method == "POST":
            self.lease = await request.json()
            self.lease["metadata"]["uid"] = "lease-uid"
        elif self.lease is None:
            return web.Response(status=404)
        elif request.method == "PUT":
            self.renewals += 1
        return web.json_response(self.lease)


@pytest.fixture
async def api(authority, tmp_path):
    api, pair = ApiServer(), authority.issue("api", server=True, hosts=["127.0.0.1"])
    (tmp_path / "server.pem").write_bytes(pair.certificate + pair.key)
    (tmp_path / "ca.crt").write_bytes(authority.certificate)
    (tmp_path / "token").write_text("the-token\n")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")
    server = web.ServerRunner(web.Server(api.handle), shutdown_timeout=1)
    await server.setup()
    await web.TCPSite(server, "127.0.0.1", 0, ssl_context=tls).start()
    url = f"https://127.0.0.1:{server.addresses[0][1]}"
    cluster = {"cluster": {"server": url, "certificate-authority": "ca.crt"}}
    config = {"clusters": [cluster], "users": [{"user": {"tokenFile": "token"}}]}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    yield api
    await server.cleanup()


@pytest.fixture
async def runner(start, api, tmp_path):
    return await start(KUBECONFIG=str(tmp_path / "kubeconfig"))


async def ask(runner, terms=TERMS):
    return (await runner.stub.Upload([pb.UploadRequest(manifest={"lease": terms})])).identity


@pytest.fixture
def seconds():
    return SECONDS


@pytest.fixture
async def applying(runner, backend, seconds):
    await ask(runner, pb.LeaseTerms(namespace="ns", pod_name="pod", pod_uid="uid", seconds=seconds))
    await runner.prepare(backend.held_apply, backend_hcl=backend.hcl)
    assert (await runner.plan()).identity.lease_seconds == seconds
    call = runner.apply()
    await backend.arrival()
    return call


# tofu has a tenth of the Lease in which to stop before it is paused, and can need a second.
@pytest.mark.parametrize("seconds", [30])
async def test_an_outage_interrupts_an_apply_only_if_it_lasts(
    runner, api, backend, applying, until
):
    assert api.lease["metadata"]["ownerReferences"][0]["uid"] == "uid"
    api.refuse = {"GET": 503}
    await until(lambda: api.refusals >= 3)
    api.refuse, before = {}, api.renewals
    await until(lambda: api.renewals > before)
    assert not runner.events("tofu.signalled")

    api.refuse = {"GET": 503}
    await runner.logged("tofu.signalled", signal="SIGINT")
    await asyncio.wait([asyncio.ensure_future(applying)], timeout=60)
    assert "could not renew its Lease (the API server answered 503" in await applying.details()
    init = pb.InitRequest(backend_hcl=backend.hcl)
    await runner.failure(runner.stub.Init(init), "LEASE_LAPSED", "ABORTED")

    api.refuse, before = {}, api.renewals
    await until(lambda: api.renewals > before + 1)
    await runner.stub.Init(init)


async def test_a_tofu_that_will_not_stop_is_killed_and_a_revoked_lease_stays_so(
    runner, api, applying
):
    os.kill((await runner.logged("tofu.started", command="apply"))["pid"], signal.SIGSTOP)
    api.lease = None
    await runner.logged("tofu.finished", command="apply", status=-signal.SIGKILL)
    failure = await runner.failure(runner.apply(), "TOFU_KILLED", "ABORTED")
    assert "could not renew its Lease" in failure.message
    assert api.lease is None


async def test_an_apply_whose_back_end_hangs_too_is_paused_and_saves_its_state_later(
    runner, api, backend, applying
):
    tofu = psutil.Process((await runner.logged("tofu.started", command="apply"))["pid"])
    (provisioner,) = tofu.children()
    backend.answers.clear()
    api.refuse = {"GET": 503}
    assert "tofu is paused" in (await runner.failure(applying, "STATE_UNSAVED")).message
    assert (tofu.status(), provisioner.status()) == ("stopped", "zombie")
    assert backend.resources == set()

    api.refuse = {}
    backend.answers.set()
    await runner.logged("tofu.signalled", signal="SIGCONT")
    await runner.failure(runner.apply(attach_only=True), "TOFU_KILLED", "ABORTED")
    assert (backend.resources, backend.lock) == ({"first", "held"}, None)


async def test_an_account_that_may_not_renew_promises_nothing_and_still_works(runner, api):
    api.refuse = {"PUT": 403}
    await ask(runner)
    await runner.logged("lease.refused")
    identity = (await runner.prepare("")).identity
    assert (identity.lease_seconds, "may not" in identity.why_no_lease) == (0, True)


async def test_a_pod_with_no_token_says_so_and_bad_terms_are_refused(start):
    runner = await start()
    await runner.failure(ask(runner, pb.LeaseTerms(seconds=1)), "BAD_INPUT", "INVALID_ARGUMENT")
    await ask(runner)
    assert "no service account token" in (await runner.logged("lease.refused"))["cause"]
