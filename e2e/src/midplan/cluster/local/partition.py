"""Drops the packets between two pods, with no firewall change and no privilege.

A process may duplicate a descendant's socket (`pidfd_getfd`), and set its minimum TTL (`IP_MINTTL`)
to the highest value. Ordinary packets have a lower TTL, so the kernel discards them before TCP sees
them, and sends no ACK, no RST and no answer to a SYN. A socket filter would do the same, but newer
kernels allow that only to root.

Each duplicate is closed at once, because it would keep a connection open after the pod closed it.
"""

import ctypes
import errno
import os
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import psutil

from midplan.cluster.agent.probes import HIGHEST_TTL
from midplan.cluster.interface import Unsupported

_SYS_PIDFD_GETFD = 438
_IP_MINTTL = 21
_libc = ctypes.CDLL(None, use_errno=True)

_Address = tuple[str, int]


@dataclass(frozen=True)
class Side:
    ip: str
    processes: Callable[[], Sequence[psutil.Process]]


@dataclass(frozen=True)
class _Socket:
    pid: int
    fd: int
    local: _Address
    remote: _Address | None


class Partitions:
    """Counts the partitions that filter each socket, since two can share a peer's listener."""

    def __init__(self) -> None:
        self._holds: Counter[int] = Counter()

    @contextmanager
    def between(self, one: Side, other: Side) -> Iterator[None]:
        _require_lower_default_ttl()
        ours: set[int] = set()
        try:
            # Listeners are filtered first, so that no connection can open after the second listing.
            for listener in (s for s in _sockets(one) + _sockets(other) if s.remote is None):
                self._drop_incoming(listener, ours)
            near, far = _sockets(one), _sockets(other)
            for end in _connected_to(other, far, near) + _connected_to(one, near, far):
                self._drop_incoming(end, ours)
            yield
        finally:
            self._holds -= Counter(ours)
            if healed := ours - self._holds.keys():
                for end in _sockets(one) + _sockets(other):
                    _heal(end, healed)

    def _drop_incoming(self, end: _Socket, ours: set[int]) -> None:
        try:
            with _duplicate(end) as fd:
                _set_minimum_ttl(fd, HIGHEST_TTL)
                if (inode := os.fstat(fd).st_ino) not in ours:
                    ours.add(inode)
                    self._holds[inode] += 1
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                raise Unsupported(
                    "a pod has a Multipath TCP socket, which cannot be made to drop packets. For "
                    "a Go program, add multipathtcp=0 to its GODEBUG. Or use --cluster kind"
                ) from error
            closed_meanwhile = error.errno in (errno.ESRCH, errno.EBADF, errno.ENOTSOCK)
            if not closed_meanwhile:
                raise Unsupported(
                    f"the kernel refused access to a pod's sockets: {error.strerror}. A partition "
                    "takes Linux 5.6 or later, and the right to trace one's own child processes"
                ) from error


def _heal(end: _Socket, inodes: set[int]) -> None:
    with suppress(OSError), _duplicate(end) as fd:
        if os.fstat(fd).st_ino in inodes:
            _set_minimum_ttl(fd, 0)


def _connected_to(side: Side, its: list[_Socket], candidates: list[_Socket]) -> list[_Socket]:
    pairs = {(end.remote, end.local) for end in its}
    return [
        end
        for end in candidates
        if end.remote and (end.remote[0] == side.ip or (end.local, end.remote) in pairs)
    ]


def _sockets(side: Side) -> list[_Socket]:
    def plain(address: Sequence[object]) -> _Address:
        return str(address[0]).removeprefix("::ffff:"), int(str(address[1]))

    found = []
    for process in side.processes():
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            for each in process.net_connections("tcp"):
                remote = plain(each.raddr) if each.raddr else None
                if remote or each.status == psutil.CONN_LISTEN:
                    found.append(_Socket(process.pid, each.fd, plain(each.laddr), remote))
    return found


@contextmanager
def _duplicate(end: _Socket) -> Iterator[int]:
    with ExitStack() as stack:
        process = os.pidfd_open(end.pid)
        stack.callback(os.close, process)
        fd = _checked(_libc.syscall(_SYS_PIDFD_GETFD, process, end.fd, 0))
        stack.callback(os.close, fd)
        yield fd


def _set_minimum_ttl(fd: int, minimum: int) -> None:
    # This calls libc, because a Python socket object could change the pod's blocking mode.
    value = struct.pack("i", minimum)
    _checked(_libc.setsockopt(fd, socket.IPPROTO_IP, _IP_MINTTL, value, len(value)))


def _require_lower_default_ttl() -> None:
    with socket.socket() as plain:
        if plain.getsockopt(socket.IPPROTO_IP, socket.IP_TTL) == HIGHEST_TTL:
            raise Unsupported(f"a partition needs net.ipv4.ip_default_ttl below {HIGHEST_TTL}")


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
