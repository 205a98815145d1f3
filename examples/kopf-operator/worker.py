"""The worker: a gRPC server with one slow call. Messages are bytes, so it needs no .proto."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc


def render(seconds: bytes, _: grpc.ServicerContext) -> bytes:
    print("rendering", flush=True)
    time.sleep(int(seconds))
    return b"42 pages"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143))  # a container's PID 1 would ignore it
    server = grpc.server(ThreadPoolExecutor(1))
    service = grpc.method_handlers_generic_handler(
        "Worker", {"Render": grpc.unary_unary_rpc_method_handler(render)}
    )
    server.add_generic_rpc_handlers([service])
    server.add_insecure_port(f"{os.environ['POD_IP']}:50051")
    server.start()
    server.wait_for_termination()
