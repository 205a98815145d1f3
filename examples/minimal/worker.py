"""The worker: a gRPC server with one slow method, and the standard health service."""

import asyncio
import os
import signal

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from midplan.link import server_options
from policy import POLICY
from worker_pb2 import WorkReply, WorkRequest
from worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server


class Worker(WorkerServicer):
    async def Work(self, request: WorkRequest, context: object) -> WorkReply:
        print("working", flush=True)
        await asyncio.sleep(request.seconds)
        return WorkReply(result=f"worked for {request.seconds}s")


async def main() -> None:
    server = grpc.aio.server(options=server_options(POLICY))
    add_WorkerServicer_to_server(Worker(), server)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    server.add_insecure_port(f"{os.environ['POD_IP']}:50051")
    await server.start()

    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    await terminated.wait()
    await server.stop(grace=None)


if __name__ == "__main__":
    asyncio.run(main())
