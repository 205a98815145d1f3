"""The helper pod's program, on a made-up /proc. No signal is sent, and no route is changed."""

import asyncio
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

from midplan.base.errors import MidplanError
from midplan.cluster.existing import helper_program
from midplan.cluster.existing.helper import Helper

MAIN, SIDECAR, OTHER = "a1" * 32, "b2" * 32, "c3" * 32
SLICE, FOLDER = "0::/kubepods.slice/kubepods-pod1.slice", "0::/kubepods/pod1"
CONMON = f"{SLICE}/crio-conmon-{MAIN}.scope"
PEER = "192.0.2.1"


class Machine:
    def __init__(self, folder):
        self.folder, self.proc = folder, folder / "proc"
        self.signals, self.entered, self.routes = [], [], []
        self.add(1, "0::/init.scope", network="node")
        self.add("self", f"{SLICE}/crio-{OTHER}.scope", network="helper")
        self.node = helper_program.Node(self.proc)

    def add(self, pid, cgroups, network="pod", state="S"):
        """A process with a lower PID is older."""
        (process := self.proc / str(pid)).mkdir(parents=True)
        (process / "cgroup").write_text(f"{cgroups}\n")
        (process / "stat").write_text(f"{pid} (a) b) {state} {'0 ' * 18}{pid} 0\n")
        (self.folder / network).mkdir(exist_ok=True)
        (self.folder / network / "dev").touch()
        (process / "net").symlink_to(self.folder / network)
        (process / "ns").mkdir()
        (process / "ns/net").write_text(network)

    def enter(self, namespace):
        self.entered.append(network := os.read(namespace, 100).decode())
        (self.proc / "self/net").unlink()
        (self.proc / "self/net").symlink_to(self.folder / network)

    def change_route(self, operation, flags, address):
        self.routes.append(((self.proc / "self/net").resolve().name, address))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    fake_os = SimpleNamespace(kill=lambda *sent: machine.signals.append(sent))
    monkeypatch.setattr(helper_program, "os", fake_os)
    monkeypatch.setattr(helper_program, "_enter_network", machine.enter)
    monkeypatch.setattr(helper_program, "_change_route", machine.change_route)
    return machine


@pytest.mark.parametrize(
    ("monitor", "own"),
    [
        (CONMON, f"{SLICE}/crio-{MAIN}.scope"),
        (CONMON, f"{SLICE}/crio-{MAIN}.scope/container"),
        (f"0::/system.slice/crio-conmon-{MAIN}.scope", f"0::/../crio-{MAIN}.scope/container"),
        (f"{FOLDER}/crio-conmon-{MAIN}", f"{FOLDER}/crio-{MAIN}"),
        ("0::/containerd.service", f"{SLICE}/cri-containerd-{MAIN}.scope"),
        ("0::/containerd.service", f"0::/system.slice/pod1.slice:cri-containerd:{MAIN}"),
        ("0::/containerd.service", f"4:memory:/kubepods/pod1/{MAIN}\n0::/containerd.service"),
        ("0::/docker.service", f"{SLICE}/docker-{MAIN}.scope"),
    ],
)
def test_it_acts_on_the_container_and_never_on_its_monitor(machine, monitor, own):
    machine.add(10, monitor, network="node")
    machine.add(11, own, state="T")
    machine.add(12, own)
    assert machine.node.state(MAIN) == "stopped"
    machine.node.signal("SIGTERM", MAIN)
    machine.node.signal_all("SIGKILL", MAIN)
    assert machine.signals == [(11, signal.SIGTERM), (11, signal.SIGKILL), (12, signal.SIGKILL)]
    machine.node.cut(MAIN, PEER)
    assert machine.routes == [("pod", PEER)]


def test_a_container_whose_monitor_outlives_it_is_gone(machine):
    machine.add(10, CONMON, network="node")
    assert machine.node.state(MAIN) == "gone"
    with pytest.raises(OSError, match="is gone"):
        machine.node.signal_all("SIGKILL", MAIN)
    with pytest.raises(OSError, match="is gone"):
        machine.node.cut(MAIN, PEER)
    assert machine.signals == machine.entered == []


def test_an_unknown_runtimes_container_is_neither_signalled_nor_called_gone(machine):
    machine.add(10, f"{SLICE}/novel-{MAIN}.scope")
    with pytest.raises(OSError, match="no process is known to be in the container"):
        machine.node.state(MAIN)
    with pytest.raises(OSError, match="no process is known to be in the container"):
        machine.node.signal("SIGKILL", MAIN)
    assert machine.signals == []


def test_the_nodes_network_is_not_entered(machine):
    machine.add(11, f"{FOLDER}/{MAIN}", network="node")
    with pytest.raises(OSError, match="its node's network"):
        machine.node.cut(MAIN, PEER)
    machine.node.undo()
    assert machine.entered == machine.routes == []


def test_no_route_is_added_if_the_process_left_the_nodes_network_only_just_now(machine):
    machine.add(11, f"{FOLDER}/{MAIN}")
    (machine.proc / "11/ns/net").write_text("node")
    with pytest.raises(OSError, match="its node's network"):
        machine.node.cut(MAIN, PEER)
    machine.node.undo()
    assert machine.routes == []


@pytest.mark.parametrize(("ended", "thawed"), [((), [11, 12, 21]), ((11, 12), [21])])
def test_undo_thaws_every_container_that_was_frozen_and_no_other(machine, ended, thawed):
    for pid, container in {11: MAIN, 12: MAIN, 21: SIDECAR, 31: OTHER}.items():
        machine.add(pid, f"{FOLDER}/{container}")
    machine.node.signal_all("SIGSTOP", MAIN, SIDECAR)
    for pid in ended:
        shutil.rmtree(machine.proc / str(pid))
    machine.node.undo()
    stops = [(pid, signal.SIGSTOP) for pid in (11, 12, 21)]
    assert machine.signals == stops + [(pid, signal.SIGCONT) for pid in thawed]


async def test_what_kubectl_and_its_plugin_print_is_not_taken_for_an_answer():
    script = 'printf "ok then\\nLogging in..."; head -n 1 | "$0" -I "$1" 60; read; echo lost'
    words = "bash", "-c", script, sys.executable, helper_program.__file__
    pipe = asyncio.subprocess.PIPE
    kubectl = await asyncio.create_subprocess_exec(*words, stdin=pipe, stdout=pipe)
    helper = Helper(kubectl)
    assert await helper.ask("heal") == "healed"
    with pytest.raises(MidplanError, match=r"failed at `heal`: it has ended\. lost"):
        await helper.ask("heal")
    await kubectl.wait()


def test_a_container_is_gone_though_its_dead_process_shows_a_deleted_cgroup(machine):
    machine.add(11, own := f"{FOLDER}/{MAIN}")
    assert machine.node.state(MAIN) == "running"
    (machine.proc / "11/cgroup").write_text(f"{own} (deleted)\n")
    assert machine.node.state(MAIN) == "gone"
