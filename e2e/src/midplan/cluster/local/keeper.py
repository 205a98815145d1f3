"""The process that every other process of a local cluster descends from.

A process that is SIGKILLed cannot clean up, so the cluster's owner leaves that to this one. The
keeper takes requests on standard input, and when that closes, for whatever reason, it kills all
that is below it. Requests and reports are JSON lines; `supervisor` is the other end.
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


class Keeper:
    def __init__(self) -> None:
        self._children: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self._detached = False

    def serve(self) -> bool:
        """Returns True if the owner vanished, and False if we were asked to stop."""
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
                    self._obey(json.loads(line))
            elif self._detached:
                sources.remove(0)
            else:
                return True

    def _obey(self, request: dict[str, Any]) -> None:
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
                    # Linux may share the CPU out by session, and each pod has one of its own.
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
    keeper = Keeper()
    try:
        abandoned = keeper.serve()
    finally:
        kill_descendants()
    if abandoned and lifetime == "temporary":
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
