"""The program: who may call it, what it refuses at start, and its chaos interceptor."""

import asyncio
import json
import signal
import time

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from midplan.proto.v1 import runner_pb2 as pb
from midplan.proto.v1.runner_pb2_grpc import RunnerStub


def check(channel):
    return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())


@pytest.fixture
def chaotic(start):
    return lambda rules, **more: start(MIDPLAN_CHAOS=rules, MIDPLAN_ALLOW_CHAOS="true", **more)


async def test_only_the_controller_may_call(runner, authority):
    assert (await check(runner.channel)).status == health_pb2.HealthCheckResponse.SERVING
    for name, host in (("runner-b", "runner-b"), ("runner-b", "midplan-controller")):
        channel = runner.dial(authority.issue(name, client=True, hosts=[host]))
        stub = RunnerStub(channel)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        for call in (check(channel), watch.read(), stub.Upload([]), stub.Plan(pb.PlanRequest())):
            assert await runner.code(call) == "PERMISSION_DENIED"
    stranger = type(authority).create("other").issue("midplan-controller", client=True)
    for pair in (None, stranger, authority.issue("runner-b", server=True, hosts=["runner-b"])):
        assert await runner.code(check(runner.dial(pair))) == "UNAVAILABLE"


async def test_it_starts_light_and_stops_when_idle(start):
    runner = await start(PYTHONPROFILEIMPORTTIME="1", MIDPLAN_CHAOS="")
    await check(runner.channel)
    runner.process.terminate()
    assert await runner.exit_status() == 0
    imported = {line.rpartition("|")[2].strip() for line in runner.stderr.splitlines()}
    assert "grpc" in imported
    assert not imported & {"kubernetes", "pydantic", "cryptography", "rich.text"}


@pytest.mark.parametrize(
    ("flags", "env", "advice"),
    [
        ((), {"MIDPLAN_CHOAS": "x"}, "Did you mean MIDPLAN_CHAOS?"),
        ((), {"MIDPLAN_CHAOS": "Plan:hang"}, "set MIDPLAN_ALLOW_CHAOS=true"),
        ((), {"MIDPLAN_CHAOS": "Plan:hnag", "MIDPLAN_ALLOW_CHAOS": "1"}, "Did you mean hang?"),
        ((), {"PATH": "/nowhere"}, "no tofu on PATH"),
        (("--keepalive-time", "1"), {}, "both --keepalive-time and --keepalive-timeout"),
        (("--tls-dir", "/nowhere"), {}, "must hold ca.crt"),
    ],
)
async def test_bad_settings_exit_2_with_advice(start, flags, env, advice):
    runner = await start(*flags, **env)
    assert await runner.exit_status() == 2
    assert advice in runner.stderr
    assert "Traceback" not in runner.stderr


async def test_keepalive_ends_the_call_of_a_silent_client(start):
    chaos = {"MIDPLAN_CHAOS": "Plan:hang", "MIDPLAN_ALLOW_CHAOS": "1"}
    pinging = await start("--keepalive-time", "0.2", "--keepalive-timeout", "1", **chaos)
    quiet = await start(**chaos)
    flowing = asyncio.Event()
    flowing.set()
    writers = []

    async def copy(reader, writer):
        while data := await reader.read(65536):
            await flowing.wait()
            writer.write(data)

    async def relay(reader, writer, port):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writers.extend([writer, far_writer])
        await asyncio.gather(
            copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True
        )

    calls, relays = [], []
    for runner in (quiet, pinging):
        relays.append(
            await asyncio.start_server(lambda r, w, p=runner.port: relay(r, w, p), "127.0.0.1", 0)
        )
        runner.port = relays[-1].sockets[0].getsockname()[1]
        calls.append(RunnerStub(runner.dial()).Plan(pb.PlanRequest()))
        await runner.logged("chaos.fired")
    flowing.clear()
    await pinging.logged("call.finished", code="CANCELLED")
    assert not quiet.events("call.finished")
    for closable in (*writers, *relays):
        closable.close()
    flowing.set()


async def test_a_status_code_is_retryable_and_hits_count_calls(chaotic):
    runner = await chaotic("plan:UNAVAILABLE*2,Init:internal")
    retry = {
        "maxAttempts": 4,
        "initialBackoff": "0.01s",
        "maxBackoff": "0.01s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": retry}]})
    stub = RunnerStub(runner.dial(options=[("grpc.service_config", config)]))
    await runner.failure(stub.Plan(pb.PlanRequest(run_id="a")), "OUT_OF_ORDER")
    await runner.logged("call.finished", attempt=3, code="FAILED_PRECONDITION")
    assert len(runner.events("chaos.fired", method="Plan", action="unavailable")) == 2
    assert await runner.code(stub.Init(pb.InitRequest())) == "INTERNAL"


async def test_drop_pause_and_delay_all_run_the_handler(chaotic):
    runner = await chaotic("Upload:drop,Upload:pause,Upload:delay@200ms")
    source = runner.work_dir / "source"
    assert await runner.code(runner.upload({"dropped": ""})) == "UNAVAILABLE"
    assert (source / "dropped").exists()

    paused = asyncio.create_task(runner.upload({"paused": ""}))
    await runner.logged("chaos.fired", action="pause")
    assert (source / "paused").exists()
    began = time.monotonic()
    await runner.upload({"delayed": ""})
    assert time.monotonic() - began >= 0.2
    assert not paused.done()
    runner.process.send_signal(signal.SIGUSR1)
    await paused


async def test_sigterm_ends_hung_and_paused_calls(chaotic):
    runner = await chaotic("Plan:hang,Apply:pause")
    calls = [runner.plan(), runner.apply()]
    await runner.logged("chaos.fired", 2)
    runner.process.terminate()
    assert [await runner.code(call) for call in calls] == ["UNAVAILABLE"] * 2
    assert await runner.exit_status() == 0


async def test_exit_dies_with_the_handler_running(chaotic):
    runner = await chaotic("Upload:exit@100ms")
    await check(runner.channel)
    unfinished = runner.stub.Upload()
    assert await runner.exit_status() == 137
    assert await runner.code(unfinished) == "UNAVAILABLE"
    assert runner.events("chaos.fired", method="Upload", action="exit")


async def test_a_start_delay_keeps_the_port_shut_but_not_sigterm_out(chaotic):
    runner = await chaotic("Start:delay@1h", wait=False)
    await runner.logged("chaos.fired", method="Start")
    assert await runner.code(check(runner.channel)) == "UNAVAILABLE"
    runner.process.terminate()
    assert await runner.exit_status() == 0
    assert await check((await chaotic("Start:delay@10ms")).channel)
