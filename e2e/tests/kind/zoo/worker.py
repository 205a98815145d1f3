"""The zoo's worker: `serve` answers a slow gRPC call, and `batch SPEC` works and exits.

A Task's spec names the gate that holds the work, and the seconds that it takes after that.
Work with no gate is answered at once, and only then does the worker log that it is working.
SIGUSR1 makes the present work, or else the next, never end. ON_SIGTERM says whether the worker then
`dies`, `drains` its call, or `quits` with exit code 0 as if it had.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

hang = threading.Event()
ON_SIGTERM = os.environ.get("ON_SIGTERM", "dies")


def work(request, context=None):
    spec = json.loads(request)
    if "gate" not in spec:
        context.add_callback(lambda: print("working"))
        return b"done"
    with urlopen(f"{spec['gate']}&pod={socket.gethostname()}") as held:
        print("working")
        held.read()
    time.sleep(spec["seconds"])
    if hang.is_set():
        hang.clear()
        threading.Event().wait()
    print("finished")
    return b"done"


def serve():
    import grpc

    server = grpc.server(ThreadPoolExecutor(8))
    for service, method, handler in [
        ("Worker", "Work", work),
        ("grpc.health.v1.Health", "Check", lambda request, context: b"\x08\x01"),  # SERVING
    ]:
        methods = {method: grpc.unary_unary_rpc_method_handler(handler)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    server.add_insecure_port("0.0.0.0:50051")
    if ON_SIGTERM == "drains":
        signal.signal(signal.SIGTERM, lambda *_: server.stop(30))
    server.start()
    server.wait_for_termination()


signal.signal(signal.SIGTERM, lambda *_: os._exit(0 if ON_SIGTERM == "quits" else 143))
signal.signal(signal.SIGUSR1, lambda *_: hang.set())
serve() if sys.argv[1] == "serve" else work(sys.argv[2])
