"""Cancels an upload to a frozen worker, then drops the process's last channel."""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import sys

from midplan.link import Policy, dial


async def upload(endpoint, pid):
    async def chunks():
        while True:
            yield bytes(1 << 20)

    async with dial(endpoint, Policy()) as link:
        await link.ready(30)
        os.kill(pid, signal.SIGSTOP)
        send = link.channel.stream_unary("/midplan.proto.v1.Runner/Upload")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                await link.call("Upload", lambda timeout: send(chunks(), timeout=timeout))


async def main():
    await upload(*pickle.load(sys.stdin.buffer))
    for _ in range(3):
        gc.collect()
        await asyncio.sleep(0.05)
    print("the loop still runs", flush=True)


asyncio.run(main())
