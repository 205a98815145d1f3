"""Runs in a pod. Prints when it started, when its call to a runner began, and when that failed."""

import time

print(time.time(), flush=True)

import asyncio  # noqa: E402
import os  # noqa: E402

import grpc  # noqa: E402
from grpc_health.v1 import health_pb2, health_pb2_grpc  # noqa: E402


async def main() -> None:
    keys = [os.environ[name].encode() for name in ("CA", "KEY", "CERTIFICATE")]
    options = [("grpc.ssl_target_name_override", os.environ["SERVER_NAME"])]
    credentials = grpc.ssl_channel_credentials(*keys)
    async with grpc.aio.secure_channel(os.environ["ADDRESS"], credentials, options) as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        call = stub.Watch(health_pb2.HealthCheckRequest(), timeout=60)
        await call.read()
        print(time.time(), flush=True)
        assert await call.code() == grpc.StatusCode.UNAVAILABLE
        print(time.time(), flush=True)
        # An exit would compete for the CPU with the call that this one is compared with.
        await asyncio.sleep(600)


asyncio.run(main())
