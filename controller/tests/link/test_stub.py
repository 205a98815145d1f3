"""Calls through `link.stub`, against a real server."""

import asyncio
import signal
import warnings
from contextlib import aclosing

import grpc
import pytest

from midplan.link import Endpoint, Keepalive, Policy, WorkerLost, dial, server_options
from midplan.proto.v1 import runner_pb2
from midplan.proto.v1.runner_pb2_grpc import RunnerStub
from midplan.runtime.controller import await_stack

pytestmark = pytest.mark.timeout(120)

PATIENCE = 15


class Stub:
    """What protoc would generate, for messages that are plain bytes."""

    def __init__(self, channel):
        self.Plan = channel.unary_unary("/midplan.proto.v1.Runner/Plan")
        self.Upload = channel.stream_unary("/midplan.proto.v1.Runner/Upload")
        self.Watch = channel.unary_stream("/midplan.proto.v1.Runner/Watch")
        self.Chat = channel.stream_stream("/midplan.proto.v1.Runner/Chat")


async def words(*each):
    for word in each:
        yield word


async def collect(stream):
    return [message async for message in stream]


async def loss(awaitable):
    with pytest.raises(WorkerLost) as caught:
        await asyncio.wait_for(awaitable, PATIENCE)
    return caught.value


HANGING_CALLS = {
    "Plan": lambda stub: stub.Plan(b"hang"),
    "Watch": lambda stub: collect(stub.Watch(b"hang")),
    "Chat": lambda stub: collect(stub.Chat(words(b"hang"))),
}


async def test_all_four_kinds_of_call_work_and_leave_no_task_behind(worker):
    tasks = asyncio.all_tasks()
    async with dial(worker.endpoint) as link:
        assert link.policy == Policy.preset("hardened")
        stub = link.stub(Stub, gone=asyncio.Event().wait)
        assert await stub.Plan(b"ok", metadata=[("a", "b")]) == b"done"
        assert await stub.Upload(words(b"a", b"b")) == b"done"
        assert await stub.Upload([b"a", b"b"]) == b"done"
        assert await collect(stub.Watch(b"ok ok ok")) == [b"done"] * 3
        assert await collect(stub.Chat(words(b"ok", b"ok"))) == [b"done"] * 2
        for failing in (stub.Plan(b"NOT_FOUND"), collect(stub.Watch(b"ok NOT_FOUND"))):
            with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
                await failing
    assert asyncio.all_tasks() == tasks


async def test_a_generated_stub_works(worker):
    async with dial(worker.endpoint) as link:
        with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
            await link.stub(RunnerStub).Init(runner_pb2.InitRequest())


@pytest.mark.parametrize("method", HANGING_CALLS)
async def test_the_pod_watch_a_cancellation_and_a_kill_each_end_a_call(worker, method):
    evicted = asyncio.Event()

    async def gone():
        await evicted.wait()
        return "evicted"

    async def start(stub):
        task = asyncio.create_task(HANGING_CALLS[method](stub))
        assert await worker.said() == "attempt 1"
        return task

    async with dial(worker.endpoint) as link:
        watched = await start(link.stub(Stub, gone=gone))
        evicted.set()
        assert str(await loss(watched)) == f"{method} ended with POD_WATCH: evicted"
        assert await worker.said() == "cancelled"

        cancelled = await start(link.stub(Stub))
        cancelled.cancel()
        assert await worker.said() == "cancelled"
        await asyncio.wait([cancelled], timeout=PATIENCE)
        assert cancelled.cancelled()

        killed = await start(link.stub(Stub))
        await worker.kill()
        assert (await loss(killed)).code == "UNAVAILABLE"


async def test_the_default_deadline_covers_each_method_that_has_none(worker):
    policy = Policy.preset("hardened", default_deadline="300ms", deadlines={"Chat": "1m"})
    async with dial(worker.endpoint, policy) as link:
        await link.ready(PATIENCE)
        stub = link.stub(Stub)
        assert (await loss(stub.Plan(b"hang"))).cause == "no answer by the deadline of 300ms"
        assert (await loss(collect(stub.Watch(b"hang")))).code == "DEADLINE_EXCEEDED"
        assert await stub.Plan(b"0.5", timeout=PATIENCE) == b"done"
        assert await collect(stub.Chat(words(b"0.5"))) == [b"done"]


async def test_a_deadline_is_named_only_if_it_is_the_one_that_passed(worker):
    config = {"methodConfig": [{"name": [{}], "timeout": "0.3s"}]}
    async with dial(worker.endpoint) as link:
        stub = link.stub(Stub)
        for answered in stub.Plan(b"DEADLINE_EXCEEDED"), collect(stub.Watch(b"DEADLINE_EXCEEDED")):
            assert (await loss(answered)).cause == "on request"
    async with dial(worker.endpoint, Policy.preset("hardened", service_config=config)) as link:
        lost = await loss(link.stub(Stub).Plan(b"hang"))
        assert (lost.code, "1h" in lost.cause) == ("DEADLINE_EXCEEDED", False)


async def test_a_misspelled_deadline_is_warned_of_and_another_service_s_is_not(unstarted):
    policy = Policy(deadlines={"Wach": 1, "plan": 1, "Check": 1})
    async with dial(unstarted.endpoint, policy) as link:
        with pytest.warns(UserWarning, match="Wach is unused.* Did you mean Watch") as caught:
            link.stub(Stub)
    assert [each.filename for each in caught] == [__file__]


async def test_a_stream_may_last_longer_than_its_limit_on_silence(worker):
    async with dial(worker.endpoint, Policy(stream_idle_timeout=6)) as link:
        await link.ready(PATIENCE)
        stream = link.stub(Stub).Watch(b"0.5 " * 13 + b"hang")
        assert [await anext(stream) for _ in range(13)] == [b"done"] * 13
        lost = await loss(anext(stream))
        assert str(lost) == "Watch ended with DEADLINE_EXCEEDED: no message for 6s"


async def test_a_slow_reader_is_not_taken_for_a_silent_worker(worker):
    async with dial(worker.endpoint, Policy(stream_idle_timeout=6)) as link:
        await link.ready(PATIENCE)
        stream = link.stub(Stub).Watch(b"ok ok")
        await anext(stream)
        await asyncio.sleep(6.2)
        assert await collect(stream) == [b"done"]


@pytest.mark.parametrize("leaving", ["break", "cancel", "aclosing"])
async def test_leaving_the_loop_cancels_the_stream(worker, leaving):
    async def read(stub):
        if leaving == "aclosing":
            async with aclosing(stub.Watch(b"ok hang")) as stream:
                await anext(stream)
                return await leave.wait()
        async for _ in stub.Watch(b"ok hang"):
            await leave.wait()
            break
        return None

    leave = asyncio.Event()
    async with dial(worker.endpoint) as link:
        task = asyncio.create_task(read(link.stub(Stub)))
        assert [await worker.said(), await worker.said()] == ["attempt 1"] * 2
        await asyncio.wait([task], timeout=0.2)
        if leaving == "cancel":
            task.cancel()
        else:
            leave.set()
        assert await worker.said() == "cancelled"


async def test_an_error_in_the_requests_does_not_pass_for_a_lost_worker(worker):
    async def broken():
        yield b"ok"
        raise FileNotFoundError("main.tf")

    def broken_and_synchronous():
        yield b"ok"
        raise FileNotFoundError("main.tf")

    async with dial(worker.endpoint) as link:
        stub = link.stub(Stub)
        for requests in broken, broken_and_synchronous:
            for call in (stub.Upload(requests()), collect(stub.Chat(requests()))):
                with pytest.raises(FileNotFoundError):
                    await call


async def test_a_request_of_the_wrong_type_does_not_pass_for_a_lost_worker(worker):
    async with dial(worker.endpoint) as link:
        plain, generated = link.stub(Stub), link.stub(RunnerStub)
        for call in (
            plain.Plan("ok"),
            plain.Upload(words(b"ok", "ok")),
            collect(plain.Watch(None)),
            generated.Plan(b"ok"),
            generated.Plan(runner_pb2.InitRequest()),
            generated.Upload([runner_pb2.PlanRequest()]),
            generated.Upload(runner_pb2.UploadRequest()),
        ):
            with pytest.raises(TypeError):
                await call


async def test_call_enforces_a_deadline_that_its_lambda_drops(worker):
    async with dial(worker.endpoint, Policy()) as link:
        await link.ready(PATIENCE)
        raw = Stub(link.channel)
        lost = await loss(link.call("Plan", lambda _: raw.Plan(b"hang"), timeout=6))
        assert lost.cause == "no answer by the deadline of 6s"
        assert [await worker.said(), await worker.said()] == ["attempt 1", "cancelled"]
        with pytest.raises(TypeError, match=r"through link\.stub"):
            await link.call("Watch", lambda _: raw.Watch(b"ok"))


async def test_a_stack_dump_shows_the_parked_call_where_an_interceptor_would_hide_it(unstarted):
    class Interceptor(grpc.aio.UnaryUnaryClientInterceptor):
        async def intercept_unary_unary(self, continuation, details, request):
            return await (await continuation(details, request))

    async def stack_of(stub):
        async def reconcile():
            await stub.Plan(b"hang")

        task = asyncio.create_task(reconcile())
        assert await unstarted.said() == "attempt 1"
        stack = "\n".join(await_stack(task))
        task.cancel()
        assert await unstarted.said() == "cancelled"
        return stack

    await unstarted.listen(tls=False)
    endpoint = Endpoint.insecure(unstarted.endpoint.host, unstarted.endpoint.port)
    async with dial(endpoint) as link:
        assert "grpc.aio._call" in await stack_of(link.stub(Stub))
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(endpoint.address, options, None, [Interceptor()]) as other:
        hidden = await stack_of(Stub(other))
        assert "grpc.aio._call" not in hidden
        assert "intercept_unary_unary" not in hidden


async def test_tls_is_left_out_only_on_request(unstarted):
    await unstarted.listen(tls=False)
    async with dial(Endpoint.insecure(unstarted.endpoint.host, unstarted.endpoint.port)) as link:
        await link.ready(PATIENCE)
        assert await link.stub(Stub).Plan(b"ok") == b"done"
    async with dial(unstarted.endpoint) as link:
        assert (await loss(link.stub(Stub).Plan(b"ok"))).code == "UNAVAILABLE"


async def test_a_pod_watch_that_the_policy_ignores_is_warned_of_at_the_caller_s_line(unstarted):
    async with dial(unstarted.endpoint, Policy()) as link:
        with pytest.warns(UserWarning, match="pod_watch=True") as caught:
            link.stub(Stub, gone=asyncio.Event().wait)
        assert caught[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            link.stub(Stub)


@pytest.mark.parametrize(("name", "attempts"), [("fail-fast", 4), ("hardened", 1)])
async def test_the_hardened_preset_never_sends_a_call_twice(worker, name, attempts):
    async with dial(worker.endpoint, Policy.preset(name)) as link:
        await loss(link.stub(Stub).Plan(b"UNAVAILABLE"))
    assert await worker.last_words() == [f"attempt {n + 1}" for n in range(attempts)]


async def test_server_options_allow_the_policy_s_pings(unstarted):
    """The control is test_a_server_with_default_options_refuses_frequent_pings."""
    policy = Policy(keepalive=Keepalive(time=1, timeout=10))
    await unstarted.listen(options=server_options(policy))
    async with dial(unstarted.endpoint, policy) as link:
        assert await link.stub(Stub).Plan(b"6") == b"done"


async def test_server_options_cancel_the_handler_of_a_frozen_caller(unstarted, python):
    await unstarted.listen(
        options=server_options(Policy(keepalive=Keepalive(time=1, timeout=2))), tls=False
    )
    caller = await python(
        "-c",
        f"import grpc; channel = grpc.insecure_channel({unstarted.endpoint.address!r}, "
        "[('grpc.enable_http_proxy', 0)]); "
        "channel.unary_unary('/midplan.proto.v1.Runner/Plan')(b'hang')",
    )
    assert await unstarted.said() == "attempt 1"
    caller.send_signal(signal.SIGSTOP)
    assert await unstarted.said() == "cancelled"
