"""A worker to kill. It prints a line for each thing that it does, and exits when stdin closes.

A request is a word: `ok`, `hang`, a number of seconds to stay quiet for, or a status to fail with.
Watch takes several words, and replies once to each. Chat takes a stream of them.
"""

import asyncio
import json
import sys

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc


def say(line):
    print(line, flush=True)


async def unary(request, context):
    word = request.decode()
    attempt = int(dict(context.invocation_metadata()).get("grpc-previous-rpc-attempts", 0)) + 1
    say(f"attempt {attempt}")
    try:
        if word == "hang":
            await asyncio.Event().wait()
        elif word.isupper():
            await context.abort(grpc.StatusCode[word], "on request")
        elif word != "ok":
            await asyncio.sleep(float(word))
    except asyncio.CancelledError:
        say("cancelled")
        raise
    return b"done"


async def upload(requests, context):
    say("uploading")
    async for _ in requests:
        pass
    return b"done"


async def watch(request, context):
    for word in request.split():
        yield await unary(word, context)


async def chat(requests, context):
    async for word in requests:
        yield await unary(word, context)


async def main():
    stdin = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(stdin)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    say("booted")
    settings = json.loads(await stdin.readline())
    options = {"grpc.so_reuseport": 0, **settings["options"]}
    server = grpc.aio.server(options=list(options.items()))
    handlers = {
        "Plan": grpc.unary_unary_rpc_method_handler(unary),
        "Apply": grpc.unary_unary_rpc_method_handler(unary),
        "Upload": grpc.stream_unary_rpc_method_handler(upload),
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
    }
    service = grpc.method_handlers_generic_handler("midplan.proto.v1.Runner", handlers)
    server.add_generic_rpc_handlers([service])
    if status := settings["health"]:
        servicer = health.aio.HealthServicer()
        await servicer.set("", health_pb2.HealthCheckResponse.ServingStatus.Value(status))
        health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    pair = (settings["key"].encode(), settings["certificate"].encode())
    credentials = grpc.ssl_server_credentials([pair], settings["ca"].encode(), True)
    if settings["tls"]:
        server.add_secure_port(settings["address"], credentials)
    else:
        server.add_insecure_port(settings["address"])
    await server.start()
    say("listening")
    await stdin.read()
    await server.stop(0)


asyncio.run(main())
