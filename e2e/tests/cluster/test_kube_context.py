"""No command reads, changes or dials the user's current kube context."""

import ctypes
import os
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
import pytest

from midplan.cluster.kubeconfig import CONTEXT, render_kubeconfig

ROOT = Path(__file__).parents[3]
MIDPLAN = [sys.executable, "-m", "midplan.cli"]
DEADLINE = 240
IN_ALL_EVENTS = 0xFFF

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


class User:
    """Has both kinds of kubeconfig. The kernel reports any use of them, by any process."""

    def __init__(self, home, listener, events):
        self.home, self.listener, self.events = home, listener, events
        self.files = {"HOME": home / ".kube/config", "KUBECONFIG": home / "work/config"}
        server = "http://{}:{}".format(*listener.getsockname())
        for file in self.files.values():
            file.parent.mkdir()
            file.write_text(render_kubeconfig({"server": server}, {"token": "theirs"}, "default"))
            watch = ctypes.CDLL(None).inotify_add_watch(events, bytes(file.parent), IN_ALL_EVENTS)
            assert watch > 0

    def environment(self, way):
        kept = {k: v for k, v in os.environ.items() if k not in ("KUBECONFIG", "MIDPLAN_CLUSTER")}
        kept |= {"XDG_CACHE_HOME": platformdirs.user_cache_dir(), "HOME": str(self.home)}
        return kept | ({"KUBECONFIG": str(self.files[way])} if way == "KUBECONFIG" else {})

    def run(self, way, *commands):
        for words in commands:
            done = subprocess.run(
                [*MIDPLAN, *words],
                env=self.environment(way),
                cwd=self.home,
                capture_output=True,
                text=True,
                timeout=DEADLINE,
            )
            assert done.returncode == 0, (words, done.stdout, done.stderr)

    def touched(self):
        return bool(select.select([self.events], [], [], 0)[0])

    def dialled(self, within=0):
        return bool(select.select([self.listener], [], [], within)[0])


@pytest.fixture
def user(tmp_path_factory):
    events = ctypes.CDLL(None).inotify_init()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield User(tmp_path_factory.mktemp("home"), listener, events)
    os.close(events)


def test_no_command_touches_it(user):
    config = ROOT / "controller/tests/lint/service-configs/bounded.json"
    cheap = [["list"], ["manifests"], ["lint", config]]
    run = [["run", "--json", "run.json"], ["report", "run.json"]]
    try:
        with ThreadPoolExecutor() as pool:
            sessions = [
                pool.submit(user.run, "KUBECONFIG", *run),
                pool.submit(user.run, "HOME", ["up"], *cheap),
            ]
        for session in sessions:
            session.result()
    finally:
        user.run("KUBECONFIG", ["down"])
    assert not user.touched()
    assert not user.dialled()


@pytest.mark.parametrize("way", ["HOME", "KUBECONFIG"])
def test_a_context_that_is_named_is_seen_to_be_read_and_dialled(user, way):
    words = ["run", "--target", ROOT / "examples/kopf-operator/fixed.yaml", "--context", CONTEXT]
    with subprocess.Popen([*MIDPLAN, *words], env=user.environment(way)) as process:
        try:
            assert user.dialled(DEADLINE)
            assert user.touched()
        finally:
            process.kill()
