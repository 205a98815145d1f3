"""Stands in for a container's PID namespace: when the main process dies, so does every descendant.

The node agent runs this file as `python -S -I shim.py LABEL`, once per container, and it is on the
path of every pod start. So it imports almost nothing, not even psutil or `signal`.

The shim reads a marshalled (argv, environment, folder) on standard input. It answers with one line,
which holds the main process's PID or the reason that it could not start. Once every descendant is
dead, it exits with the container's exit code.
"""

import ctypes
import marshal
import os
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SIGKILL, _SIGTERM = 9, 15
_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Makes this process a subreaper, so that even a daemonized descendant stays below it."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(signal_number: int = _SIGKILL) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal_number, 0, 0, 0)


def kill_descendants() -> None:
    """Kills and reaps every descendant. The caller must have called `adopt_orphans`."""
    try:
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in _descendants():
                _libc.kill(pid, _SIGKILL)
            os.wait()
    except ChildProcessError:
        return


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        try:
            with open(f"/proc/{name}/stat", "rb") as file:  # noqa: PTH123
                parent = int(file.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def _start(argv: list[str], environment: dict[str, str], folder: str) -> int:
    # A successful exec closes this pipe. After a failed one, the child writes the reason into it.
    failure, report = os.pipe()
    if pid := os.fork():
        os.close(report)
        if why := os.read(failure, 4096):
            raise OSError(why.decode(errors="replace"))
        return pid
    try:
        os.setsid()
        die_with_parent()
        for number in range(1, 32):  # Python ignores SIGPIPE, and exec would pass that on.
            _libc.signal(number, None)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        os.chdir(folder)
        os.execvpe(argv[0], argv, environment)
    except (OSError, ValueError) as error:
        os.write(report, f"cannot run {argv[0]!r} in {folder!r}: {error}".encode())
    finally:
        os._exit(128)


def _wait_for(main: int) -> int:
    while True:
        pid, status = os.wait()
        if pid == main:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def _main() -> int:
    import _signal  # type: ignore[import-not-found]

    adopt_orphans()
    _signal.signal(_SIGTERM, _signal.default_int_handler)
    try:
        die_with_parent(_SIGTERM)
        main = _start(*marshal.load(sys.stdin.buffer))
        os.write(1, b"%d\n" % main)
        return _wait_for(main)
    except OSError as error:
        os.write(1, f"{error}\n".encode())
        return 128
    except KeyboardInterrupt:
        return 128 + _SIGKILL
    finally:
        _signal.signal(_SIGTERM, _signal.SIG_IGN)
        kill_descendants()


if __name__ == "__main__":
    os._exit(_main())
