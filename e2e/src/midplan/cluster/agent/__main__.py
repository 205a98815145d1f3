"""Runs one node's agent."""

import sys

import aiohttp

from midplan import runtime
from midplan.cluster.agent.heartbeat import Heartbeat
from midplan.cluster.agent.log_server import serve_logs
from midplan.cluster.agent.node import AddressPool, Node, Settings
from midplan.cluster.agent.pods import Pods
from midplan.cluster.agent.probes import probe_connector
from midplan.cluster.waiting import await_api_server
from midplan.kube import connect


async def serve() -> None:
    settings = Settings.model_validate_json(sys.argv[1])
    async with (
        connect(settings.kubeconfig, timeout=10.0) as kube,
        aiohttp.ClientSession(
            connector=probe_connector(), headers={"User-Agent": "kube-probe"}
        ) as http,
    ):
        manager = runtime.Manager(kube, "midplan-agent")
        node = Node(settings, kube, http, manager.events, AddressPool(settings.address))
        pods = Pods(manager, node)
        async with serve_logs(settings, pods.container) as port:
            manager.job("heartbeat", Heartbeat(kube, settings, port).run)
            await await_api_server(kube)
            await manager.run()


if __name__ == "__main__":
    runtime.run(serve)
