"""The program of a helper pod. It injects faults into one container on its node, and undoes them.

Its source is passed to `python3 -c`, so it uses the standard library alone. Its arguments are the
container's ID and a deadline in seconds. It answers each line of its input with one line. It undoes
what it can and exits when the input ends, on SIGTERM, or at the deadline.
"""

import ctypes
import ipaddress
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_RTM_NEWROUTE, _RTM_DELROUTE = 24, 25
_REQUEST_WITH_ACK, _CREATE_EXCLUSIVE = 0x5, 0x600
_MAIN_TABLE, _STATIC, _BLACKHOLE, _DESTINATION = 254, 4, 6, 1


class Container:
    def __init__(self, container_id: str) -> None:
        self._id = container_id
        self._stopped = False
        self._cut_off: list[str] = []

    def state(self) -> str:
        letter = next(iter(self._processes().values()), "X")
        return {"Z": "gone", "X": "gone", "T": "stopped", "t": "stopped"}.get(letter, "running")

    def signal(self, name: str, which: str) -> str:
        """Repeats until it finds no new process, since one may fork before it is stopped."""
        if name == "SIGSTOP":
            self._stopped = True
        sent: set[int] = set()
        while pids := [pid for pid in self._processes() if pid not in sent]:
            for pid in pids if which == "all" else pids[:1]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.Signals[name])
                sent.add(pid)
            if which != "all":
                break
        if not sent:
            raise OSError("its process is gone")
        return "sent"

    def cut(self, address: str) -> str:
        """Adds a route, in the pod's own network namespace, that discards its packets to a peer."""
        if not (processes := self._processes()):
            raise OSError("its process is gone")
        with Path(f"/proc/{next(iter(processes))}/ns/net").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter its network namespace")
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
        if self._stopped and self._processes():
            self.signal("SIGCONT", "all")

    def _processes(self) -> dict[int, str]:
        """Maps each PID to its state's letter. The main process, the oldest, comes first."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if self._id in (folder / "cgroup").read_text():
                    fields = (
                        (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()
                    )
                    found.append((int(fields[19]), int(folder.name), fields[0]))
        return {pid: letter for _, pid, letter in sorted(found)}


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


def main(container_id: str, seconds: str) -> None:
    container = Container(container_id)
    endings = signal.SIGTERM, signal.SIGALRM
    for ending in endings:
        signal.signal(ending, lambda number, frame: sys.exit(0))
    signal.alarm(int(seconds))
    try:
        for line in sys.stdin:
            verb, *arguments = line.split()
            try:
                print("ok", getattr(container, verb)(*arguments), flush=True)
            except OSError as error:
                print("error", error, flush=True)
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, endings)
        container.undo()


if __name__ == "__main__":
    main(*sys.argv[1:])
