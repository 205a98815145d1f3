"""Work that lasts until the testbed has seen it. Work that sleeps can end before it is seen.

A worker asks the gate whether it may finish. A trial's victim may once a fault that spares it has
landed, and any other worker once the testbed has seen it busy.

As a script, this runs the `midplan` command with a gate: `held_work.py SOCKET_FD WORDS...`.
"""

import shutil
import socket
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qsl

from midplan.chaos.faults import Harm
from midplan.testbed.trial.run import TrialRun

EXAMPLES = Path(__file__).parents[3] / "examples"
# The gate sends its headers when it knows of the worker, and ends its answer to let the worker go.
WORK = (
    "import urllib.request as r; held = r.build_opener(r.ProxyHandler({{}})).open({url}); "
    "print({line!r}, flush=True); held.read()"
)
# A container's first process gets no default action for SIGTERM.
_DIES_ON_SIGTERM = "import os, signal, sys, time; signal.signal(15, lambda *_: os._exit(143))"
_CACHES = shutil.ignore_patterns("__pycache__")
_NAMESPACE = {"name": "NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}


class Gate:
    """An address that the cluster's pods can reach. `serve` answers on it."""

    def __init__(self, cluster):
        self.socket = socket.create_server((cluster.host_address, 0), backlog=128)
        self.address = f"http://{cluster.advertised_address}:{self.socket.getsockname()[1]}"
        self.url = f"{self.address}/$(NAMESPACE)"
        """midplan fills in the namespace, by which the gate knows the trial."""

    def command(self, line="working", seconds=0):
        """Returns the command of a worker that prints the line, is held, and then sleeps."""
        work = f"{WORK.format(url='sys.argv[1]', line=line)}; time.sleep({seconds})"
        return ["python3", "-S", "-c", f"{_DIES_ON_SIGTERM}; {work}", self.url]

    def midplan(self, *words):
        """Returns a `midplan` command that serves this gate. Pass it the socket's descriptor."""
        return [sys.executable, __file__, str(self.socket.fileno()), *words]

    def copy_kopf_example(self, folder):
        """Copies the example with its work held, and with a deadline that cannot end the hold."""
        shutil.copytree(EXAMPLES / "kopf-operator", folder, ignore=_CACHES)
        timed = 'print("rendering", flush=True)\n    time.sleep(int(seconds))'
        replace_once(folder / "worker.py", timed, self._work_in_own_namespace("rendering"))
        replace_once(folder / "workers.py", '"env": [', f'"env": [{_NAMESPACE}, ')
        replace_once(folder / "fixed.py", "seconds + 5", "600")
        return folder

    def copy_minimal_example(self, folder):
        """Copies the example with its work held. Only a hang's work still takes its seconds."""
        shutil.copytree(EXAMPLES / "minimal", folder, ignore=_CACHES)
        held = f"await asyncio.to_thread(exec, {self._work_in_own_namespace('working')!r})"
        replace_once(folder / "worker.py", 'print("working", flush=True)', held)
        # A thread that is still held would keep the worker from exiting.
        replace_once(folder / "worker.py", "await server.stop(grace=None)", "os._exit(0)")
        replace_once(folder / "controller.py", '"env": [', f'"env": [{_NAMESPACE}, ')
        replace_once(folder / "target.yaml", "{seconds: 10}", "{seconds: 0}")
        return folder

    def _work_in_own_namespace(self, line):
        url = f"'{self.address}/' + os.environ['NAMESPACE']"
        return "import os; " + WORK.format(url=url, line=line)


def replace_once(file, old, new):
    text = file.read_text()
    assert text.count(old) == 1, f"{file.name} must hold {old} once"
    file.write_text(text.replace(old, new))


@contextmanager
def open_gate(cluster):
    """Yields a gate for the trials that this process runs."""
    gate = Gate(cluster)
    with gate.socket, serve(gate.socket):
        yield gate


@contextmanager
def serve(listener):
    """Answers workers from a thread, so that one gate can outlive a test's event loop."""
    trials, asked, closed, start = {}, Counter(), threading.Event(), TrialRun.__init__
    counting = threading.Lock()

    def note_trial(run, trial, operator):
        trials[operator.sandbox.namespace] = trial
        start(run, trial, operator)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            namespace, _, query = self.path.removeprefix("/").partition("?")
            with counting:
                asked[namespace] += 1
                may_finish = _release(trials[namespace], asked[namespace], dict(parse_qsl(query)))
            with suppress(ConnectionError):
                self.send_response(200)
                self.end_headers()
            over = "finished", "missed", "aborted"
            while not (may_finish() or trials[namespace].timeline.last(*over) or closed.wait(0.1)):
                pass

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        with patch.object(TrialRun, "__init__", note_trial):
            yield
    finally:
        closed.set()
        server.shutdown()
        thread.join()


def _release(trial, number, query):
    """Returns the condition on which the trial's worker of that number, which asks now, may finish.

    The query may give its `pod`, and the kind of entry `until` which a victim is held.
    """
    timeline, point = trial.timeline, trial.point

    def seen_busy():
        return sum(entry.kind == "busy" for entry in timeline.entries) >= number

    step = timeline.last("step")
    aimed_here = trial.blank.harmed and not point.before and step.name == point.step
    if not aimed_here or timeline.last("injected"):
        return seen_busy
    # A deleted worker lives on for a while after its fault has landed, and must not finish then.
    spared = trial.fault.run_can_finish or trial.fault.harm is Harm.HANG
    until = query.get("until") or ("landed" if spared else "settled")
    earlier = timeline.last(until)

    def may_finish():
        aimed = timeline.last("aimed")
        if aimed and not aimed.text.startswith(query.get("pod", "")):
            return seen_busy()
        return timeline.last(until) is not earlier

    return may_finish


if __name__ == "__main__":
    from midplan.cli.main import main

    with serve(socket.socket(fileno=int(sys.argv.pop(1)))):
        main()
