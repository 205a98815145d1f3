"""An external scaler for KEDA to call. It is active when its trigger's metadata says `high`.

The replies are protobuf written out as bytes, so it needs no generated code.
"""

import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

ONE_METRIC = b"\x0a\x08\x0a\x04load\x10\x01"  # a list of one metric, named load, of size 1
TRUE = b"\x08\x01"


def handler(reply: Callable[[bytes], bytes]) -> grpc.RpcMethodHandler:
    def answer(request: bytes, _: grpc.ServicerContext) -> bytes:
        while Path("/tmp/hang").exists():
            time.sleep(1)
        return reply(request)

    return grpc.unary_unary_rpc_method_handler(answer)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(143))  # a container's PID 1 would ignore it
    methods = {
        "IsActive": handler(lambda request: TRUE if b"high" in request else b""),
        "GetMetricSpec": handler(lambda request: ONE_METRIC),
        "GetMetrics": handler(lambda request: ONE_METRIC),
    }
    server = grpc.server(ThreadPoolExecutor(16))
    service = grpc.method_handlers_generic_handler("externalscaler.ExternalScaler", methods)
    server.add_generic_rpc_handlers([service])
    server.add_insecure_port("0.0.0.0:50051")
    server.start()
    server.wait_for_termination()
