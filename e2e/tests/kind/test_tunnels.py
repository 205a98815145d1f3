"""kubectl's exec and port-forward go through the proxy, over WebSocket and over SPDY."""

import asyncio
import re
from dataclasses import replace

import pytest

from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.cluster.interface import Image
from midplan.kube import Key, Pod
from midplan.kube.resources import PODS, SERVICE_ACCOUNTS

pytestmark = pytest.mark.asyncio(loop_scope="session")
IMAGE = "python:3.13-slim"


@pytest.mark.parametrize("protocol", ["websocket", "SPDY/3.1"])
async def test_exec_and_port_forward(midplan_stage, monkeypatch, protocol):
    stage, cluster, kube = midplan_stage, midplan_stage.cluster, midplan_stage.cluster.kube
    for name in "KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS":
        monkeypatch.setenv(name, str(protocol == "websocket").lower())
    await cluster.provide([Image(IMAGE, on_spare_node=False)])
    async with stage.namespace("tunnels", "privileged") as namespace, api_proxy(cluster) as proxy:
        await stage.eventually(
            "the account", lambda: kube.find(SERVICE_ACCOUNTS, Key(namespace, "default"))
        )
        server = {"name": "web", "image": IMAGE, "command": ["python3", "-m", "http.server", "80"]}
        server["readinessProbe"] = {"tcpSocket": {"port": 80}, "periodSeconds": 1}
        spec = {"containers": [server], "terminationGracePeriodSeconds": 1}
        await kube.create(PODS, {"metadata": {"namespace": namespace, "name": "web"}, "spec": spec})

        async def ready():
            return Pod.model_validate(await kube.get(PODS, Key(namespace, "web"))).ready

        await stage.eventually("the server", ready)
        upgrades = proxy.inject(ApiFault.NONE, lambda call: call.headers.get("Upgrade") == protocol)
        tools, pod = replace(cluster.tools(), kubeconfig=proxy.kubeconfig), ("-n", namespace, "web")
        command = await cluster.kubectl_command("exec", *pod, "--", "seq", "100000")
        assert (await tools.run(*command)).split() == [str(n) for n in range(1, 100_001)]

        forward = await tools.start(*await cluster.kubectl_command("port-forward", *pod, ":80"))
        try:
            async with asyncio.timeout(60 * stage.scale):
                port = re.search(rb":(\d+) ->", await forward.stdout.readline())[1]
                reader, writer = await asyncio.open_connection("127.0.0.1", int(port))
                writer.write(b"HEAD / HTTP/1.0\r\n\r\n")
                assert b"200 OK" in await reader.readline()
                writer.close()
        finally:
            forward.kill()
            await forward.wait()
        assert upgrades.hits == 2
