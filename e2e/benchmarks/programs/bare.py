"""Writes each Widget's status once, with aiohttp alone: no queue, cache, retry or metric."""

import asyncio
import json
import os
import ssl
import sys
import tempfile
from base64 import b64decode
from pathlib import Path

import aiohttp
import yaml

namespace, token = sys.argv[1:]


def connection() -> tuple[str, ssl.SSLContext]:
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    tls = ssl.create_default_context(
        cadata=b64decode(cluster["certificate-authority-data"]).decode()
    )
    with tempfile.NamedTemporaryFile(buffering=0) as pair:
        pair.write(b64decode(user["client-certificate-data"]) + b64decode(user["client-key-data"]))
        tls.load_cert_chain(pair.name)
    return cluster["server"], tls


async def main() -> None:
    server, tls = connection()
    url = f"{server}/apis/bench.midplan.dev/v1/namespaces/{namespace}/widgets"
    merge = {"Content-Type": "application/merge-patch+json"}
    names: asyncio.Queue[str] = asyncio.Queue()

    async def patch() -> None:
        while name := await names.get():
            body = {"status": {"token": token}}
            async with session.patch(f"{url}/{name}/status", json=body, headers=merge) as reply:
                await reply.read()

    connector = aiohttp.TCPConnector(ssl=tls)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as tasks:
        for _ in range(16):
            tasks.create_task(patch())
        async with session.get(url) as reply:
            listed = await reply.json()
        for widget in listed.pop("items"):
            names.put_nowait(widget["metadata"]["name"])
        version = listed["metadata"]["resourceVersion"]
        # The API server closes a watch that falls behind, so even a bare loop must resume it.
        while True:
            async with session.get(url, params={"watch": "1", "resourceVersion": version}) as watch:
                async for line in watch.content:
                    widget = json.loads(line)["object"]
                    version = widget["metadata"]["resourceVersion"]
                    if widget.get("status", {}).get("token") != token:
                        names.put_nowait(widget["metadata"]["name"])


asyncio.run(main())
