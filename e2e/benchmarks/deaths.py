"""Measures how soon a call to a dead runner fails, and how soon the next Plan runs."""

import asyncio
import json
import os
import signal
import time
from datetime import datetime

import grpc
from figure import Figure
from grpc_health.v1 import health_pb2, health_pb2_grpc
from usage import pid_of

from midplan.controller import policies
from midplan.controller.terraform.prerequisites.certificates import Certificates
from midplan.controller.terraform.run.pod_template import PORT, server_name
from midplan.kube import Pod
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup, open_reference
from midplan.testbed.stage import Stage


async def kills(stage: Stage, rounds: int) -> list[Figure]:
    figures = []
    again = Figure("kill to the next Plan running", "a new object's first Plan", "s", 1.75)
    for label, policy, target in (
        ("fail-fast", policies.resolve("fail-fast"), 10),
        ("hardened", policies.resolve("hardened"), 10),
        # This one shows how much of the other two is the retries.
        ("hardened with no retries", policies.resolve("hardened", service_config="{}"), None),
    ):
        failed = Figure(
            f"kill to the call failing, {label}", "bare client", "ms", target, additive=True
        )
        async with open_reference(stage, "kill", Setup(policy)) as sandbox:
            await sandbox.leader()
            for number in range(3 * rounds):
                name = f"o{number}"
                pod, first_plan = await held_in_plan(sandbox, name)
                hold = sandbox.witness.hold(name, "plan")
                killed, bare_failed = await _kill_under_a_bare_call(sandbox, pod)
                await sandbox.reached(hold)
                if label == "hardened":
                    again.add(time.time() - killed, first_plan)
                hold.release()
                failed.add(
                    1000 * (await lost_at(sandbox, name) - killed), 1000 * (bare_failed - killed)
                )
        figures.append(failed)
    return [*figures, again]


async def silence(stage: Stage, rounds: int) -> list[Figure]:
    figure = Figure("freeze to the call failing", "keepalive and connect timers", "s", 1.1)
    async with open_reference(stage, "silence") as sandbox:
        keepalive = sandbox.policy.keepalive
        assert keepalive
        for number in range(rounds):
            pod, _ = await held_in_plan(sandbox, f"o{number}")
            # Each round freezes the runner at a different moment between two pings.
            await asyncio.sleep((3 + number / rounds) * keepalive.time)
            frozen = time.time()
            await sandbox.cluster.signal(pod, signal.SIGSTOP, everything=True)
            floor = keepalive.time + keepalive.timeout + sandbox.policy.connect_timeout
            figure.add(await lost_at(sandbox, f"o{number}") - frozen, floor)
    return [figure]


async def held_in_plan(sandbox: ReferenceSandbox, name: str) -> tuple[Pod, float]:
    hold, began = sandbox.witness.hold(name, "plan"), time.time()
    await sandbox.create(name)
    await sandbox.reached(hold)
    took = time.time() - began
    return await sandbox.runner(name), took


async def _kill_under_a_bare_call(sandbox: ReferenceSandbox, pod: Pod) -> tuple[float, float]:
    """Returns when the pod was killed, and when a plain grpc.aio call to that pod failed."""
    keys = await Certificates(sandbox.kube, sandbox.namespace, time.time).keys()
    own = keys.controller
    credentials = grpc.ssl_channel_credentials(keys.authority.certificate, own.key, own.certificate)
    options = [("grpc.ssl_target_name_override", server_name(pod)), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.secure_channel(
        f"{pod.status.pod_ip}:{PORT}", credentials, options
    ) as channel:
        call = health_pb2_grpc.HealthStub(channel).Watch(
            health_pb2.HealthCheckRequest(), timeout=60
        )
        await call.read()
        # The signal is sent directly, because `cluster.signal` would first look the process up.
        pid = pid_of(pod)
        killed = time.time()
        os.kill(pid, signal.SIGKILL)
        assert await call.code() == grpc.StatusCode.UNAVAILABLE
        return killed, time.time()


async def lost_at(sandbox: ReferenceSandbox, name: str) -> float:
    """Returns when the controller logged RunnerLost, by the clock that it shares with us.

    The log is read after the object has recovered.
    """
    await sandbox.ready(name)
    assert await sandbox.leaks(name) == []
    lines = map(json.loads, (await sandbox.cluster.logs(await sandbox.leader())).splitlines())
    (lost,) = (
        x for x in lines if x["event"] == "RunnerLost" and x["about"] == str(sandbox.key(name))
    )
    return datetime.fromisoformat(lost["time"]).timestamp()
