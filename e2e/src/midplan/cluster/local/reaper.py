"""The reaper is the local cluster's init process. Every other process descends from it.

The program that owns the cluster cannot clean up if it is SIGKILLed, so the reaper does that. It
reads requests on standard input. When that pipe closes, for whatever reason, it kills all of its
descendants. Requests and reports are JSON lines, and `supervisor` is the other end of the pipes.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from midplan.cluster.shim import adopt_orphans, die_with_parent, kill_descendants


class Reaper:
    def __init__(self) -> None:
        self._children: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self._detached = False

    def serve(self) -> bool:
        """Returns True if the owner vanished, and False if a signal asked the reaper to stop."""
        signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        sources, pending = [signals, 0], b""
        while True:
            if signals in select.select(sources, [], [])[0]:
                if set(os.read(signals, 4096)) != {signal.SIGCHLD}:
                    return False
                self._reap()
            elif chunk := os.read(0, 65536):
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    self._handle(json.loads(line))
            elif self._detached:
                sources.remove(0)
            else:
                return True

    def _handle(self, request: dict[str, Any]) -> None:
        if request.get("detach"):
            self._detached = True
            return
        name = request["name"]
        try:
            with Path(request["log"]).open("ab") as log:
                child = subprocess.Popen(
                    request["argv"],
                    env=request["environment"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    preexec_fn=die_with_parent,
                    # Linux may divide the CPU among sessions. Each pod is a session, so each of
                    # these programs must be one too, to get an equal share.
                    start_new_session=True,
                )
        except OSError as error:
            _report(name=name, pid=None, ended=f"could not start ({error})")
        else:
            self._children[child.pid] = name, child
            _report(name=name, pid=child.pid)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if reaped[0] in self._children:
                    name, child = self._children.pop(reaped[0])
                    code = child.returncode = os.waitstatus_to_exitcode(reaped[1])
                    how = f"exited with code {code}" if code >= 0 else f"died of signal {-code}"
                    print(name, how, file=sys.stderr, flush=True)
                    _report(name=name, pid=reaped[0], ended=how)


def _report(**fields: object) -> None:
    with suppress(BrokenPipeError):
        os.write(1, json.dumps(fields).encode() + b"\n")


def main(directory: str, lifetime: str) -> None:
    adopt_orphans()
    reaper = Reaper()
    try:
        abandoned = reaper.serve()
    finally:
        kill_descendants()
    if abandoned and lifetime == "temporary":
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
