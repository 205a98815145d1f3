"""True packet loss between two pods, with no firewall change and no privilege.

An ancestor may borrow a descendant's socket (`pidfd_getfd`) and demand of it the highest TTL
(`IP_MINTTL`). Ordinary packets have less, so the kernel discards them before TCP sees them: no ACK,
no RST, no answer to a SYN. A socket filter does the same, but newer kernels keep that for root.

A borrowed socket is closed again at once: holding it would keep open what its owner has closed.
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

from midplan.cluster.exempt import HIGHEST_TTL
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
    """Counts its holds on each socket, since two partitions can share a peer's listener."""

    def __init__(self) -> None:
        self._holds: Counter[int] = Counter()

    @contextmanager
    def between(self, one: Side, other: Side) -> Iterator[None]:
        _require_lower_default_ttl()
        ours: set[int] = set()
        try:
            # Listeners first, so that no connection can slip in after the second look.
            for listener in (s for s in _sockets(one) + _sockets(other) if s.remote is None):
                self._deafen(listener, ours)
            near, far = _sockets(one), _sockets(other)
            for end in _leading_to(other, far, near) + _leading_to(one, near, far):
                self._deafen(end, ours)
            yield
        finally:
            self._holds -= Counter(ours)
            if healed := ours - self._holds.keys():
                for end in _sockets(one) + _sockets(other):
                    _heal(end, healed)

    def _deafen(self, end: _Socket, ours: set[int]) -> None:
        try:
            with _borrow(end) as fd:
                _demand_ttl(fd, HIGHEST_TTL)
                if (inode := os.fstat(fd).st_ino) not in ours:
                    ours.add(inode)
                    self._holds[inode] += 1
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                raise Unsupported(
                    "a pod has a Multipath TCP socket, which cannot be made to drop packets. For "
                    "a Go program, add multipathtcp=0 to its GODEBUG. Or use --cluster kind"
                ) from error
            if error.errno not in (errno.ESRCH, errno.EBADF, errno.ENOTSOCK):  # Closed meanwhile.
                raise Unsupported(
                    f"the kernel refused access to a pod's sockets: {error.strerror}. A partition "
                    "takes Linux 5.6 or later, and the right to trace one's own child processes"
                ) from error


def _heal(end: _Socket, inodes: set[int]) -> None:
    with suppress(OSError), _borrow(end) as fd:
        if os.fstat(fd).st_ino in inodes:
            _demand_ttl(fd, 0)


def _leading_to(side: Side, its: list[_Socket], candidates: list[_Socket]) -> list[_Socket]:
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
def _borrow(end: _Socket) -> Iterator[int]:
    with ExitStack() as stack:
        process = os.pidfd_open(end.pid)
        stack.callback(os.close, process)
        fd = _checked(_libc.syscall(_SYS_PIDFD_GETFD, process, end.fd, 0))
        stack.callback(os.close, fd)
        yield fd


def _demand_ttl(fd: int, minimum: int) -> None:
    # Not through a socket object, which could change the blocking mode that the pod relies on.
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
