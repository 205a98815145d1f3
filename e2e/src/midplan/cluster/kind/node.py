"""A node's container, and the pods' processes inside it.

Signals are sent from the node, because a container's PID 1 ignores SIGKILL and SIGSTOP that come
from inside its own namespace.
"""

import json
import secrets
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

from midplan.cluster.interface import ProcessState, Unsupported
from midplan.cluster.kind.locks import named_lock
from midplan.cluster.tools import ToolFailed, Tools

# Each script is given a container's ID, which is part of the cgroup path of all its processes.
# Checking the cgroup guards against a PID that has been reused.
_FIND_MAIN = """
main=$(cat "/run/containerd/io.containerd.runtime.v2.task/k8s.io/$1/init.pid" 2>/dev/null)
[ -n "$main" ] && grep -qs "$1" "/proc/$main/cgroup" || exit 0
"""
_STAT = _FIND_MAIN + 'cat "/proc/$main/stat" 2>/dev/null || true'
_SIGNAL_MAIN = _FIND_MAIN + 'kill -s "$2" "$main" && echo sent'
# This script repeats until it finds no new process, since one may fork before it is signalled.
_SIGNAL_ALL = """
sent=' '
while before=$sent; do
  for file in $(grep -ls "$1" /proc/[0-9]*/cgroup); do
    pid=${file#/proc/}; pid=${pid%/cgroup}
    case $sent in *" $pid "*) ;; *) kill -s "$2" "$pid" 2>/dev/null; sent="$sent$pid " ;; esac
  done
  [ "$sent" != "$before" ] || break
done
[ "$sent" = ' ' ] || echo sent
"""
# Every rule of ours has a comment that starts with this word.
_OUR_RULE = "midplan"
_OUR_RULES = f'{_OUR_RULE}-[0-9a-f]{{8}}( |"|$)'
_RESUME_PROCESSES = "pkill -CONT -x 'etcd|kubelet'"
_DELETE_RULES = r"""
for table in filter nat; do
  rules=$(iptables --wait --table $table --list-rules) || exit
  echo "$rules" | grep -E -e "--comment \"?$1" | sed 's/^-A/--delete/' |
    xargs -r -L 1 iptables --wait --table $table || exit
done
"""


@dataclass(frozen=True)
class NodeContainer:
    name: str
    """The container and its Node have the same name."""
    tools: Tools

    async def docker(self, verb: str) -> None:
        await self.tools.run("docker", verb, self.name)

    async def run(self, *argv: str) -> str:
        async with named_lock(f"{self.name}-exec", shared=True):
            return await self.tools.run("docker", "exec", self.name, *argv)

    async def pause(self) -> None:
        """Freezes the node, at a moment when no `run` is under way in it.

        A pause can freeze runc while it is starting a `docker exec`. Docker then waits for runc
        for good, and can no longer inspect, unpause or remove the container.
        """
        async with named_lock(f"{self.name}-exec", every=0.005):
            await self.docker("pause")

    async def status(self) -> str:
        """Returns Docker's status for the container, such as running, paused or exited."""
        return (await self._inspect("{{.State.Status}}")).strip()

    async def id(self) -> str:
        return (await self._inspect("{{.Id}}")).strip()

    async def mounts(self) -> list[str]:
        return (await self._inspect("{{range .Mounts}}{{println .Destination}}{{end}}")).split()

    async def gateways(self) -> list[str]:
        """Returns the IPv4 address of Docker's host on each of the node's networks."""
        networks = json.loads(await self._inspect("{{json .NetworkSettings.Networks}}"))
        return [network["Gateway"] for network in networks.values() if network.get("Gateway")]

    async def signal(self, container: str, sig: signal.Signals, *, everything: bool) -> bool:
        """Returns False if there was no process to signal."""
        # The signal is sent by name, since this machine may not number signals as Linux does.
        script, name = _SIGNAL_ALL if everything else _SIGNAL_MAIN, sig.name.removeprefix("SIG")
        return bool(await self.run("sh", "-c", script, "sh", container, name))

    async def process_state(self, container: str) -> ProcessState:
        try:
            return state_in(await self.run("sh", "-c", _STAT, "sh", container))
        except ToolFailed:
            # `docker exec` fails on a paused or dead node, whose processes are paused or dead too.
            match await self.status():
                case "paused":
                    return "stopped"
                case "exited":
                    return "gone"
            raise

    def dropping(self, one: str, other: str) -> AbstractAsyncContextManager[None]:
        """Drops what this node forwards between two addresses."""
        ways = (one, other), (other, one)
        return self._rules("filter", *(f"FORWARD -s {a} -d {b} -j DROP" for a, b in ways))

    def redirecting(
        self, source: tuple[str, int], destination: tuple[str, int]
    ) -> AbstractAsyncContextManager[None]:
        """Sends its pods' new connections to one address and port to another.

        The rule goes before kube-proxy's. The node masquerades, since this machine has no route to
        its pods.
        """
        old, new = (f"-p tcp -d {host} --dport {port}" for host, port in (source, destination))
        return self._rules(
            "nat",
            f"POSTROUTING {new} -j MASQUERADE",
            f"PREROUTING {old} -j DNAT --to-destination {destination[0]}:{destination[1]}",
        )

    @asynccontextmanager
    async def _rules(self, table: str, *rules: str) -> AsyncIterator[None]:
        """The rules are in the node's network namespace and not a pod's, so they outlast pods."""
        comment = f"{_OUR_RULE}-{secrets.token_hex(4)}"
        try:
            for rule in rules:
                words = f"--wait --table {table} --insert {rule} -m comment --comment {comment}"
                try:
                    await self.run("iptables", *words.split())
                except ToolFailed as error:
                    raise Unsupported(f"{self.name} cannot filter packets: {error}") from None
            yield
        finally:
            await self.delete_rules(comment)

    async def delete_rules(self, comment: str) -> None:
        await self.run("sh", "-c", _DELETE_RULES, "sh", comment)

    async def resume(self) -> None:
        """Unpauses or starts the container, if it is not running."""
        if (status := await self.status()) != "running":
            await self.docker("unpause" if status == "paused" else "start")

    async def undo_faults(self) -> None:
        """Undoes what a run may have done to this node, without the API server's help."""
        await self.resume()
        await self.run("sh", "-c", _RESUME_PROCESSES + _DELETE_RULES, "sh", _OUR_RULES)

    async def _inspect(self, template: str) -> str:
        return await self.tools.run("docker", "container", "inspect", "-f", template, self.name)


def state_in(stat: str) -> ProcessState:
    """`stat` is the text of /proc/PID/stat, or empty if there is no such process."""
    # The state's letter follows the program's name, which is in brackets and may contain more.
    letter = stat.rpartition(")")[2].strip()[:1]
    if letter in ("", "Z", "X"):
        return "gone"
    return "stopped" if letter in ("T", "t") else "running"
