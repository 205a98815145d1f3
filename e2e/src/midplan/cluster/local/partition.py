"""True packet loss between two pods, with no firewall change and no privilege.

An ancestor may borrow a descendant's socket (`pidfd_getfd`) and attach a filter to it. The kernel
then discards what arrives before TCP sees it: no ACK, no RST, no answer to a SYN. A borrowed socket
is closed again at once, because holding it would keep a connection open after its owner closed it.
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

from midplan.cluster.interface import Unsupported

_SYS_PIDFD_GETFD = 438
_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
_LOAD_WORD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_SOURCE_ADDRESS = 0xFFF00000 + 12  # SKF_NET_OFF, and the field's place in an IPv4 header.
_libc = ctypes.CDLL(None, use_errno=True)

_Program = Sequence[tuple[int, int, int, int]]
_Address = tuple[str, int]
_DROP_ALL: _Program = [(_RETURN, 0, 0, 0)]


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
    """Counts filters by socket, since two partitions can share a peer's listener."""

    def __init__(self, host_address: str) -> None:
        self._filtered: Counter[int] = Counter()
        # A pod's connections all come from 127.0.0.1, so a listener cannot tell one pod from
        # another. It can tell the nodes and the host, 127.C.*.1, whose probes must still pass.
        self._drop_pods: _Program = [
            (_LOAD_WORD, 0, 0, _SOURCE_ADDRESS),
            (_AND, 0, 0, 0xFFFF00FF),
            (_JUMP_IF_EQUAL, 0, 1, int.from_bytes(socket.inet_aton(host_address))),
            (_RETURN, 0, 0, 0xFFFFFFFF),
            *_DROP_ALL,
        ]

    @contextmanager
    def between(self, one: Side, other: Side) -> Iterator[None]:
        ours: set[int] = set()
        try:
            # Listeners first, so that no connection can slip in after the second look.
            for listener in (s for s in _sockets(one) + _sockets(other) if s.remote is None):
                self._attach(listener, self._drop_pods, ours)
            near, far = _sockets(one), _sockets(other)
            for end in _leading_to(other, far, near) + _leading_to(one, near, far):
                self._attach(end, _DROP_ALL, ours)
            yield
        finally:
            self._filtered -= Counter(ours)
            if healed := ours - self._filtered.keys():
                for end in _sockets(one) + _sockets(other):
                    _detach(end, healed)

    def _attach(self, end: _Socket, program: _Program, ours: set[int]) -> None:
        code = b"".join(struct.pack("HBBI", *instruction) for instruction in program)
        buffer = ctypes.create_string_buffer(code)
        option = struct.pack("HP", len(program), ctypes.addressof(buffer))
        try:
            with _borrow(end) as fd:
                _set_option(fd, _SO_ATTACH_FILTER, option)
                if (inode := os.fstat(fd).st_ino) not in ours:
                    ours.add(inode)
                    self._filtered[inode] += 1
        except OSError as error:
            if error.errno not in (errno.ESRCH, errno.EBADF, errno.ENOTSOCK):  # Closed meanwhile.
                raise Unsupported(
                    "a partition needs pidfd_getfd and SO_ATTACH_FILTER on a pod's sockets, and "
                    f"the kernel refused: {error.strerror}. It takes Linux 5.6 or later, and the "
                    "right to trace one's own child processes"
                ) from error


def _detach(end: _Socket, inodes: set[int]) -> None:
    with suppress(OSError), _borrow(end) as fd:
        if os.fstat(fd).st_ino in inodes:
            _set_option(fd, _SO_DETACH_FILTER, struct.pack("i", 0))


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


def _set_option(fd: int, option: int, value: bytes) -> None:
    # Not through a socket object, which could change the blocking mode that the pod relies on.
    _checked(_libc.setsockopt(fd, socket.SOL_SOCKET, option, value, len(value)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
