"""What grpcio does when a real server dies. An upgrade that changes any of it fails here."""

import asyncio
import pickle
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from midplan.base.pki import Authority
from midplan.controller.policies import resolve
from midplan.link import Keepalive, Policy, WorkerLost, dial

pytestmark = pytest.mark.timeout(120)

HERE = Path(__file__).parent
PATIENCE = 15
PINGS = {"keepalive": Keepalive(time=1, timeout=2), "connect_timeout": 1.0}


def preset(name, **changes):
    return resolve(name).model_copy(update=changes)


@pytest.fixture
async def connect(unstarted):
    """Dials the worker, and closes each link when the test ends."""
    async with AsyncExitStack() as stack:

        async def connect(policy, *, ready=True, **endpoint):
            dialling = dial(replace(unstarted.endpoint, **endpoint), policy)
            link = await stack.enter_async_context(dialling)
            if ready:
                await link.ready(PATIENCE)
            return link

        yield connect


def call(link, word, method="Plan", **options):
    stub = link.channel.unary_unary(f"/midplan.proto.v1.Runner/{method}")
    return asyncio.create_task(
        link.call(method, lambda timeout: stub(word.encode(), timeout=timeout), **options)
    )


async def mid_plan(worker, link, **options):
    task = call(link, "hang", **options)
    assert await worker.said() == "attempt 1"
    return task


async def loss(awaitable):
    with pytest.raises(WorkerLost) as caught:
        await asyncio.wait_for(awaitable, PATIENCE)
    return caught.value


async def assert_hung(*tasks, seconds=1.0):
    done, _ = await asyncio.wait(tasks, timeout=seconds)
    assert not done
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


def parked_in(task):
    files, step = [], task.get_coro()
    while frame := getattr(step, "cr_frame", None) or getattr(step, "gi_frame", None):
        files.append(frame.f_code.co_filename)
        step = getattr(step, "cr_await", None)
    return files[-1]


async def test_a_kill_hangs_wait_for_ready_and_ends_a_fail_fast_call(worker, connect):
    go_spelling = resolve("fail-fast", str(HERE.parent / "lint/service-configs/go-spelling.json"))
    policies = [preset("incident"), preset("incident", **PINGS), go_spelling]
    links = [await connect(policy) for policy in policies]
    parked = [await mid_plan(worker, link) for link in links]
    cured = [
        await mid_plan(worker, await connect(policy))
        for policy in (preset("fail-fast"), resolve("incident", wait_for_ready=False))
    ]
    await worker.kill()
    for task in cured:
        lost = await loss(task)
        assert (lost.call, lost.code) == ("Plan", "UNAVAILABLE")
        assert "TLS" not in lost.cause
    assert parked_in(parked[0]).endswith("grpc/aio/_call.py")
    before = time.process_time()
    await assert_hung(*parked)
    assert time.process_time() - before < 0.5, "a parked call must not spin"
    assert links[0].state() == "TRANSIENT_FAILURE"


async def test_a_worker_that_died_before_the_call(worker, connect):
    waiting, failing = await connect(preset("incident")), await connect(preset("fail-fast"))
    await worker.kill()
    parked = call(waiting, "ok")
    assert (await loss(call(failing, "ok"))).cause == "connection refused"
    await assert_hung(parked, seconds=0.5)


async def test_keepalive_spares_a_quiet_call_and_ends_it_on_a_late_freeze(
    worker, connect, without_option
):
    pinging = preset("keepalive", **PINGS)
    quiet = await connect(pinging)
    cured = await mid_plan(worker, await connect(pinging))
    controls = [await mid_plan(worker, await connect(preset("fail-fast")))]
    for option in (
        "grpc.http2.ping_timeout_ms",
        "grpc.http2.max_pings_without_data",
        "grpc.min_reconnect_backoff_ms",
    ):
        without_option(option)
        controls.append(await mid_plan(worker, await connect(pinging)))
    # Long enough for three pings: by default, gRPC stops after two.
    assert await call(quiet, "3.6") == b"done"
    assert not cured.done()
    worker.freeze()
    lost = await loss(cured)
    assert (lost.code, lost.cause) == ("UNAVAILABLE", "the worker is silent: connecting timed out")
    await assert_hung(*controls)
    assert await worker.last_words() == ["attempt 1"]


async def test_an_unanswered_ping_is_named_as_the_cause(worker, connect):
    task = await mid_plan(worker, await connect(Policy(keepalive=Keepalive(time=1, timeout=0.5))))
    worker.freeze()
    assert (await loss(task)).cause == "the worker stopped answering keepalive pings"


async def test_a_server_with_default_options_refuses_frequent_pings(unstarted, connect):
    await unstarted.listen(options=[])
    link = await connect(Policy(keepalive=Keepalive(time=1, timeout=10)))
    assert "refuses keepalive pings" in (await loss(call(link, "hang"))).cause


async def test_only_a_deadline_ends_a_stuck_handler(worker, connect):
    pings = Keepalive(time=1, timeout=10)
    control = await mid_plan(worker, await connect(preset("keepalive", keepalive=pings)))
    link = await connect(preset("hardened", deadlines={"Plan": 0.3}))
    lost = await loss(call(link, "hang"))
    assert str(lost) == "Plan ended with DEADLINE_EXCEEDED: no answer by the deadline of 300ms"
    assert await call(link, "0.5", timeout=PATIENCE) == b"done"
    await assert_hung(control, seconds=0.1)


async def test_a_deadline_in_another_letter_case_still_guards_its_call(worker, connect):
    link = await connect(Policy(deadlines={"plan": 0.3}))
    assert (await loss(call(link, "hang"))).cause == "no answer by the deadline of 300ms"


@pytest.mark.parametrize(("name", "attempts"), [("fail-fast", 4), ("hardened", 1)])
async def test_a_method_entry_keeps_apply_from_being_retried(worker, connect, name, attempts):
    await loss(call(await connect(preset(name)), "UNAVAILABLE", method="Apply"))
    assert await worker.last_words() == [f"attempt {n + 1}" for n in range(attempts)]


async def test_only_statuses_that_mean_loss_become_worker_lost(worker, connect):
    link = await connect(Policy())
    for code in ("UNAVAILABLE", "INTERNAL", "CANCELLED", "DEADLINE_EXCEEDED"):
        assert (await loss(call(link, code))).code == code
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call(link, "FAILED_PRECONDITION")
    assert caught.value.details() == "on request"


async def test_the_pod_watch_ends_a_call_only_if_the_policy_says_so(worker, connect):
    gone = asyncio.Event()

    async def evicted():
        await gone.wait()
        return "the pod was evicted"

    watched = await mid_plan(worker, await connect(preset("hardened")), gone=evicted)
    with pytest.warns(UserWarning, match="gone= is ignored, because policy keepalive"):
        control = await mid_plan(worker, await connect(preset("keepalive")), gone=evicted)
    assert parked_in(watched).endswith("grpc/aio/_call.py")
    gone.set()
    lost = await loss(watched)
    assert (lost.code, lost.cause) == ("POD_WATCH", "the pod was evicted")
    assert await worker.said() == "cancelled"
    await assert_hung(control, seconds=0.2)


async def test_no_ending_leaves_the_watch_or_the_call_running(worker, connect):
    link = await connect(preset("hardened"))
    watches = []

    async def never():
        watches.append(asyncio.current_task())
        await asyncio.Event().wait()

    async def broken():
        raise LookupError("the watch broke")

    cancelled = await mid_plan(worker, link, gone=never)
    await assert_hung(cancelled, seconds=0)
    assert await worker.said() == "cancelled"
    await call(link, "ok", gone=never)
    await loss(call(link, "INTERNAL", gone=never))
    await link.ready(PATIENCE, gone=never)
    assert [watch.cancelled() for watch in watches] == [True] * 4
    with pytest.raises(LookupError):
        await call(link, "hang", gone=broken)


async def test_closing_the_channel_is_a_loss_and_not_a_cancellation(worker, connect):
    link = await connect(Policy())
    task = await mid_plan(worker, link)
    control = asyncio.ensure_future(link.channel.unary_unary("/midplan.proto.v1.Runner/Plan")(b"9"))
    await worker.said()
    await link.channel.close()
    assert (await loss(task)).code == "CANCELLED"
    await asyncio.wait([control], timeout=PATIENCE)
    assert control.cancelled()


async def test_a_kill_during_a_large_upload_is_a_loss(worker, connect):
    async def chunks():
        while True:
            yield bytes(1 << 16)

    link = await connect(preset("fail-fast"))
    send = link.channel.stream_unary("/midplan.proto.v1.Runner/Upload")
    task = asyncio.create_task(link.call("Upload", lambda timeout: send(chunks(), timeout=timeout)))
    assert await worker.said() == "uploading"
    await worker.kill()
    assert (await loss(task)).code in ("UNAVAILABLE", "INTERNAL")


async def test_cancelling_an_upload_to_a_frozen_worker_spares_the_event_loop(worker):
    pipe = asyncio.subprocess.PIPE
    client = await asyncio.create_subprocess_exec(
        sys.executable, HERE / "cancel_upload.py", stdin=pipe, stdout=pipe
    )
    try:
        client.stdin.write(pickle.dumps((worker.endpoint, worker.process.pid)))
        assert await asyncio.wait_for(client.stdout.readline(), 60) == b"the loop still runs\n"
    finally:
        if client.returncode is None:
            client.kill()
        await client.wait()


async def test_ready_waits_for_a_late_port_without_entering_backoff(unstarted, connect):
    link = await connect(preset("fail-fast"), ready=False)
    ready = asyncio.create_task(link.ready(PATIENCE))
    control = await connect(preset("fail-fast"), ready=False)
    assert (await loss(call(control, "ok"))).cause == "connection refused"
    await asyncio.wait([ready], timeout=0.3)
    assert link.state() == "IDLE"
    await unstarted.listen()
    await ready
    assert await call(link, "ok") == b"done"
    assert link.state() == "READY"


async def test_ready_is_bounded_and_watched_whatever_the_policy(unstarted, connect):
    async def failed():
        return "the pod failed"

    waiting = Policy(service_config={"methodConfig": [{"name": [{}], "waitForReady": True}]})
    link = await connect(waiting, ready=False)
    lost = await loss(link.ready(0.1))
    assert (lost.call, lost.code) == ("Health", "DEADLINE_EXCEEDED")
    assert f"nothing answers at {unstarted.endpoint.address}" in lost.cause
    assert (await loss(link.ready(600, gone=failed))).code == "POD_WATCH"
    await unstarted.listen()
    unstarted.freeze()
    assert "not ready within 300ms" in (await loss(link.ready(0.3))).cause


async def test_ready_names_an_unhealthy_worker(unstarted, connect):
    await unstarted.listen(health="NOT_SERVING")
    link = await connect(Policy(), ready=False)
    await call(link, "ok")
    assert "NOT_SERVING" in (await loss(link.ready(1))).cause


async def test_ready_names_a_missing_health_service(unstarted, connect):
    await unstarted.listen(health=None)
    assert "UNIMPLEMENTED" in (await loss(connect(Policy()))).cause


async def test_tls_failures_say_tls_where_wait_for_ready_would_hide_them(worker, connect):
    stranger = Authority.create("stranger")
    control = call(await connect(preset("incident"), ready=False, server_name="other"), "ok")
    lost = await loss(connect(preset("incident"), server_name="other"))
    assert lost.cause == "TLS: the worker's certificate is for another name"
    lost = await loss(connect(preset("incident"), ca=stranger.certificate))
    assert lost.cause == "TLS: the worker's certificate is not from our authority"
    pair = stranger.issue("controller", client=True)
    link = await connect(Policy(), ready=False, certificate=pair.certificate, key=pair.key)
    await loss(call(link, "ok"))
    assert "TLS" in (await loss(link.ready(1))).cause
    await assert_hung(control, seconds=0)


async def test_proxy_variables_do_not_capture_the_channel(
    worker, connect, without_option, monkeypatch
):
    captured = asyncio.Event()

    def proxy(_, writer):
        captured.set()
        writer.close()

    async with await asyncio.start_server(proxy, "127.0.0.1", 0) as server:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert await call(await connect(Policy()), "ok") == b"done"
        assert not captured.is_set()
        without_option("grpc.enable_http_proxy")
        await loss(call(await connect(Policy(), ready=False), "ok"))
        assert captured.is_set()


async def test_a_new_link_does_not_inherit_an_old_one_s_backoff(unstarted, connect):
    old = await connect(Policy(), ready=False)
    await loss(call(old, "ok"))
    await unstarted.listen()
    assert await call(await connect(Policy(), ready=False), "ok") == b"done"


async def test_a_rejected_config_is_refused_and_cannot_pass_for_failing_fast(connect):
    config = {"methodConfig": [{"name": [{}], "timeout": "100ms"}]}
    with pytest.raises(ValueError, match="rejects the service config"):
        await connect(Policy(service_config=config), ready=False)
