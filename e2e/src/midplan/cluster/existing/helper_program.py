"""The program of a helper pod. It injects faults into containers on its node, and undoes them.

Its source is passed to `python3 -c`, so it uses the standard library alone. Its argument is a
deadline in seconds. It answers each line of its input with one line. It undoes what it can and
exits when the input ends, on SIGTERM, or at the deadline.
"""

import ctypes
import ipaddress
import os
import re
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

ANSWER = "midplan-helper:"
_CLONE_NEWNET = 0x40000000
_RTM_NEWROUTE, _RTM_DELROUTE = 24, 25
_REQUEST_WITH_ACK, _CREATE_EXCLUSIVE = 0x5, 0x600
_MAIN_TABLE, _STATIC, _BLACKHOLE, _DESTINATION = 254, 4, 6, 1


class Node:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._stopped: set[str] = set()
        self._recognised: set[str] = set()
        self._cut_off: list[str] = []

    def state(self, container: str) -> str:
        letter = next(iter(self._processes(container).values()), "X")
        return {"Z": "gone", "X": "gone", "T": "stopped", "t": "stopped"}.get(letter, "running")

    def signal(self, name: str, container: str) -> str:
        self._send(name, container, self._main_process(container))
        return "sent"

    def signal_all(self, name: str, *containers: str) -> str:
        """Repeats until it finds no new process, since one may fork before it is stopped."""
        sent: set[int] = set()
        while new := {
            pid: each for each in containers for pid in self._processes(each) if pid not in sent
        }:
            for pid, container in new.items():
                self._send(name, container, pid)
            sent.update(new)
        if not sent:
            raise OSError("its process is gone")
        return "sent"

    def cut(self, container: str, address: str) -> str:
        """Adds a route, in the pod's own network namespace, that discards its packets to a peer."""
        pid = self._main_process(container)
        with (self._proc / f"{pid}/ns/net").open() as namespace:
            if pid not in self._processes(container):  # Its PID may have been reused.
                raise OSError("its process is gone")
            self._refuse_the_nodes_network(str(pid))
            _enter_network(namespace.fileno())
        self._refuse_the_nodes_network("self")  # This is where the route would go.
        self._cut_off.append(address)
        _change_route(_RTM_NEWROUTE, _CREATE_EXCLUSIVE, address)
        return "cut"

    def heal(self) -> str:
        while self._cut_off:
            with suppress(OSError):  # Adding the route may have failed.
                _change_route(_RTM_DELROUTE, 0, self._cut_off.pop())
        return "healed"

    def undo(self) -> None:
        self.heal()
        for container in sorted(self._stopped):
            with suppress(OSError):  # One that has ended must not keep the others frozen.
                self.signal_all("SIGCONT", container)

    def _send(self, name: str, container: str, pid: int) -> None:
        if name == "SIGSTOP":
            self._stopped.add(container)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.Signals[name])

    def _refuse_the_nodes_network(self, process: str) -> None:
        """Each network namespace has its own `net/dev`, and PID 1 is the node's first process.

        `ns/net` would tell the same, but AppArmor's usual profile hides that of PID 1.
        """
        if (self._proc / process / "net/dev").samefile(self._proc / "1/net/dev"):
            raise OSError("it has its node's network, and midplan leaves that alone")

    def _main_process(self, container: str) -> int:
        if not (processes := self._processes(container)):
            raise OSError("its process is gone")
        return next(iter(processes))

    def _processes(self, container: str) -> dict[int, str]:
        """Maps each PID to its state's letter. The main process, the oldest, comes first."""
        found, unproven = [], False
        for folder in self._proc.glob("[0-9]*"):
            with suppress(OSError):
                cgroups = (folder / "cgroup").read_text(errors="replace")
                if _is_inside(container, cgroups):
                    stat = (folder / "stat").read_text(errors="replace")
                    fields = stat.rpartition(")")[2].split()
                    found.append((int(fields[19]), int(folder.name), fields[0]))
                elif container in cgroups and f"conmon-{container}" not in cgroups:
                    unproven = True
        if found:
            self._recognised.add(container)
        # A dead process that is not yet reaped may show its cgroup as `NAME (deleted)`.
        if unproven and container not in self._recognised:
            raise OSError(
                "its cgroup is not named as containerd, CRI-O or Docker would name it, so no "
                "process is known to be in the container. Run without --helper-pods"
            )
        return {pid: letter for _, pid, letter in sorted(found)}


def _is_inside(container: str, cgroups: str) -> bool:
    """Whether one of these cgroups is the container's own, or is below it, as crun's is.

    The ID alone proves nothing. CRI-O's monitor runs on the node, in `crio-conmon-ID.scope`.
    """
    own = rf"[/:](?:cri-containerd-|crio-|docker-)?{re.escape(container)}(?:\.scope)?(?:/|$)"
    return bool(container and re.search(own, cgroups, re.MULTILINE))


def _enter_network(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter its network namespace")


def _change_route(operation: int, flags: int, address: str) -> None:
    packed = ipaddress.ip_address(address).packed
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    route = struct.pack(
        "8BI", family, 8 * len(packed), 0, 0, _MAIN_TABLE, _STATIC, 0, _BLACKHOLE, 0
    )
    body = route + struct.pack("HH", 4 + len(packed), _DESTINATION) + packed
    header = struct.pack("IHHII", 16 + len(body), operation, _REQUEST_WITH_ACK | flags, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header + body)
        (error,) = struct.unpack_from("i", kernel.recv(4096), 16)
    if error:
        raise OSError(-error, os.strerror(-error))


def main(seconds: str) -> None:
    node = Node()
    endings = signal.SIGTERM, signal.SIGALRM
    for ending in endings:
        signal.signal(ending, lambda number, frame: sys.exit(0))
    signal.alarm(int(seconds))
    try:
        for line in sys.stdin:
            verb, *arguments = line.split()
            try:
                print(ANSWER, "ok", getattr(node, verb)(*arguments), flush=True)
            except OSError as error:
                print(ANSWER, "error", error, flush=True)
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, endings)
        node.undo()


if __name__ == "__main__":
    main(*sys.argv[1:])
