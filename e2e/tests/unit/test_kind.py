"""The kind back end's decisions, with scripts in place of `docker` and `kind`."""

import asyncio
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.interface import Unsupported
from midplan.cluster.kind import images, locks, preflight
from midplan.cluster.kind.images import holds, provide
from midplan.cluster.kind.node import NodeContainer, state_in
from midplan.cluster.kind.preflight import Route, find_route
from midplan.cluster.kind.spare import SPARE, SPARE_NAME, lend_spare
from midplan.cluster.kind.start import CREATED_MARK, KEPT_MARK, kind_cluster
from midplan.cluster.tools import ToolFailed, Tools
from midplan.cluster.waiting import poll
from midplan.controller import policies
from midplan.controller.manifests import Install, manifests
from midplan.kube import Listing
from midplan.kube.resources import NODES
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage.opening import DOCKERFILES, open_kind, refuse_other_controllers

GREP, SLEEP = shutil.which("grep"), shutil.which("sleep")


class Programs:
    """All that is on PATH. Each logs its call, and answers by the pattern that the call matches."""

    def __init__(self, folder):
        self.folder, self.log = folder, folder / "calls"
        self.log.touch()
        self.tools = Tools(folder / "kubeconfig")

    def add(self, name, answers=None):
        cases = "".join(f'*"{words}"*) {answer};;\n' for words, answer in (answers or {}).items())
        path = self.folder / name
        path.write_text(
            f'#!/bin/sh\necho "$KUBECONFIG|{name} $*" >>"{self.log}"\ncase "$*" in\n{cases}esac\n'
        )
        path.chmod(0o755)

    def calls(self, words):
        return [line for line in self.log.read_text().splitlines() if words in line]


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(locks, "FOLDER", tmp_path)
    return Programs(tmp_path)


async def refusal(**options):
    with pytest.raises(MidplanError) as raised:
        async with kind_cluster(**options):
            pass
    return str(raised.value)


async def test_each_reason_that_kind_cannot_work_is_named_with_its_fix(programs, monkeypatch):
    assert re.search(r"(?s)no docker on PATH.*MIDPLAN_CLUSTER=local", await refusal())
    programs.add("docker", {"version": "echo 'Is the daemon running?' >&2; exit 1"})
    assert "no kind on PATH" in await refusal()
    programs.add("kind")
    assert re.search(r"(?s)systemctl start docker.*Is the daemon running", await refusal())
    programs.add("docker", {"version": "echo 'permission denied while trying' >&2; exit 1"})
    assert "usermod -aG docker" in await refusal()

    monkeypatch.setattr(preflight, "INOTIFY", limit := programs.folder / "limit")
    limit.write_text("128\n")
    programs.add("docker", {"version": "echo the-kernel-of-a-virtual-machine"})
    await preflight.check_machine(programs.tools)
    programs.add("docker", {"version": f"echo {platform.release()}"})
    assert re.search(r"allows 128 inotify.*sysctl fs.inotify.max_user_instances", await refusal())
    limit.write_text("512\n")
    await preflight.check_machine(programs.tools)


@pytest.mark.parametrize(("wanted", "code"), [(None, 0), ("kind", 2)])
def test_make_e2e_falls_back_on_the_local_cluster_unless_kind_was_asked_for(programs, wanted, code):
    programs.add("kind")
    programs.add("docker", {"version": "echo 'permission denied' >&2; exit 1"})
    (test := programs.folder / "test_where.py").write_text(
        "import os\ndef test_it():\n    assert os.environ['MIDPLAN_CLUSTER'] == 'local'\n"
    )
    environment = {"PATH": str(programs.folder)} | ({"MIDPLAN_CLUSTER": wanted} if wanted else {})
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "run.py", test],
        env=environment,
        cwd=programs.folder,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == code, done
    assert "usermod -aG docker" in done.stdout + done.stderr
    assert ("NOT on kind" in done.stdout, "1 passed" in done.stdout) == (not wanted, not wanted)


@pytest.mark.parametrize(
    ("found", "mounts", "kept", "keep", "steps"),
    [
        ("", "", "", False, ["create", "delete"]),
        ("", "", "", True, ["create", "delete"]),  # it is kept only once it is ready
        ("midplan-control-plane", "/var", "", False, []),
        ("midplan-control-plane", CREATED_MARK, "", False, ["delete", "create", "delete"]),
        ("midplan-control-plane", CREATED_MARK, "", True, []),
        ("midplan-control-plane", CREATED_MARK, "kept", False, []),
    ],
)
async def test_only_a_cluster_made_for_one_run_is_deleted_and_never_through_the_users_kubeconfig(
    programs, monkeypatch, found, mounts, kept, keep, steps
):
    monkeypatch.setenv("KUBECONFIG", "the-users-own")
    answers = {"get nodes": f"echo {found}", "get kubeconfig": "echo 'far enough' >&2; exit 1"}
    programs.add("kind", answers | {"create": f'{GREP} -q {CREATED_MARK} "$6"'})
    programs.add("docker", {"Mounts": f"echo {mounts}", KEPT_MARK: f"printf '{kept}'"})
    message = await refusal(keep=keep)
    assert "far enough" in message
    assert ("start afresh" in message) == ("create" not in steps)
    assert re.findall(r"kind (create|delete) cluster", programs.log.read_text()) == steps
    assert all("midplan-kind-" in call.partition("|")[0] for call in programs.calls("|kind "))


async def test_an_interrupt_during_the_deletion_waits_for_it(programs):
    gate, done = programs.folder / "gate", programs.folder / "done"
    slowly = f'until [ -e "{gate}" ]; do {SLEEP} 0.01; done; : >"{done}"'
    programs.add("kind", {"get kubeconfig": "exit 1", "delete": slowly})
    programs.add("docker")
    run = asyncio.create_task(refusal())
    await poll(lambda: programs.calls("kind delete"), "kind delete was not called", every=0.01)
    run.cancel()
    await asyncio.wait([run], timeout=0.2)
    gate.touch()
    await asyncio.wait([run], timeout=60)
    assert (run.cancelled(), done.exists()) == (True, True)


async def test_a_cluster_whose_creation_is_interrupted_is_deleted_even_if_it_was_to_be_kept(
    programs,
):
    programs.add("kind", {"create": f"exec {SLEEP} 600"})
    programs.add("docker")
    run = asyncio.create_task(refusal(keep=True))
    await poll(lambda: programs.calls("kind create"), "kind create was not called", every=0.01)
    run.cancel()
    await asyncio.wait([run], timeout=60)
    assert len(programs.calls("kind delete cluster")) == 1


def test_a_second_run_is_refused_by_name_and_the_owners_children_are_let_in(programs):
    code = (
        "import pathlib, sys; from midplan.cluster.kind import locks\n"
        "locks.FOLDER = pathlib.Path(sys.argv[1])\n"
        "with locks.claim_cluster('c') as owner: print(owner, flush=True); sys.stdin.read()"
    )

    def claimant():
        command = [sys.executable, "-c", code, programs.folder]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with claimant() as first:
        assert first.stdout.readline() == "True\n"
        refused = pytest.raises(MidplanError, match=rf"in use by process {first.pid} \(.*python")
        with refused, locks.claim_cluster("c"):
            pass
        first.kill()
    with locks.claim_cluster("c") as owner, claimant() as child:
        assert (owner, child.stdout.readline()) == (True, "False\n")


async def test_a_run_that_loses_the_race_for_the_name_leaves_the_winner_its_cluster(programs):
    programs.add("kind", {"create": "echo 'nodes already exist' >&2; exit 1"})
    programs.add("docker")
    with pytest.raises(MidplanError, match="nodes already exist"):
        async with kind_cluster():
            pass
    assert not programs.calls("kind delete")


async def test_a_program_that_hangs_is_ended_at_its_deadline(tmp_path):
    with pytest.raises(MidplanError, match=r"did not finish in 0.2 s.*MIDPLAN_TIME_SCALE"):
        await Tools(tmp_path / "kubeconfig", scale=2).run("sleep", "600", timeout=0.1)


@pytest.mark.parametrize(
    ("stat", "state"),
    [
        ("7 (python3) S 1 7", "running"),
        ("7 (python3) T 1 7", "stopped"),
        ("7 (a) T (b) R 1 7", "running"),
        ("7 (python3) Z 1 7", "gone"),
        ("", "gone"),
    ],
)
def test_a_process_state_is_read_from_the_kernels_line(stat, state):
    assert state_in(stat) == state


async def test_a_failed_exec_is_no_proof_of_death_while_the_node_runs(programs):
    node = NodeContainer("worker", programs.tools)
    for status, state in ("paused", "stopped"), ("exited", "gone"):
        programs.add("docker", {"exec": "exit 1", "inspect": f"echo {status}"})
        assert await node.process_state("abc") == state
    programs.add("docker", {"exec": "exit 1", "inspect": "echo running"})
    with pytest.raises(ToolFailed):
        await node.process_state("abc")


async def test_a_node_is_paused_only_once_every_exec_in_it_has_ended(programs):
    go = programs.folder / "go"
    held = f"until [ -e {go} ]; do {SLEEP} 0.01; done; echo ended >>{programs.log}"
    programs.add("docker", {"exec": held})
    node = NodeContainer("worker", programs.tools)
    async with asyncio.TaskGroup() as tasks:
        for _ in range(2):
            tasks.create_task(node.run("true"))
        await poll(lambda: len(programs.calls("docker exec")) == 2, "the execs did not overlap")
        tasks.create_task(node.pause())
        await NodeContainer("other", programs.tools).pause()
        go.touch()
    calls = [line.rpartition("|")[2] for line in programs.calls("")]
    assert calls[2:] == ["docker pause other", "ended", "ended", "docker pause worker"]


async def test_half_a_partition_is_undone_and_reported_as_unsupported(programs):
    programs.add("docker", {"--insert FORWARD -s b": "exit 1"})
    with pytest.raises(Unsupported, match="cannot filter packets"):
        async with NodeContainer("worker", programs.tools).dropping("a", "b"):
            pass
    (comment,) = set(re.findall(r"--comment (\S+)", programs.log.read_text()))
    assert programs.log.read_text().endswith(f" sh {comment}\n")


@pytest.mark.parametrize(
    ("image", "image_id", "held"),
    [
        ("app:dev", "sha256:config", True),
        ("app:dev", "sha256:manifest", True),
        ("app:dev", "sha256:older", False),
        ("app:dev", "sha256:newer", False),
        ("other:dev", "sha256:newer", False),
        ("bare", "sha256:bare", True),
    ],
)
def test_an_image_is_loaded_unless_its_name_stands_for_the_same_build(image, image_id, held):
    listing = """REF TYPE DIGEST SIZE
        docker.io/library/app:dev manifest.v1+json sha256:manifest 90 MiB
        docker.io/library/bare:latest manifest.v1+json sha256:bare 90 MiB
        sha256:config manifest.v1+json sha256:manifest 90 MiB
        sha256:older manifest.v1+json sha256:older-manifest 90 MiB
    """
    assert holds(listing, image, image_id) == held


async def test_a_tofu_with_no_image_is_refused_before_a_cluster_is_created(programs):
    programs.add("kind")
    tags = "echo 1.11.5-minimal 1.10.0 1.9.1-minimal"
    programs.add("docker", {"inspect": "exit 1", "pull": "echo unknown >&2; exit 1", "ls": tags})
    message = r"(?s)VERSION=9.9.9.*opentofu:9.9.9-minimal.*has \(1.11.5, 1.9.1\).*unknown"
    with pytest.raises(UsageError, match=message):
        async with open_kind(TestbedSettings(tofu_version="9.9.9"), print):
            pass
    assert not programs.calls("kind create")


@pytest.mark.parametrize(("version", "loads"), [("1.11.5", 0), ("1.9.1", 1)])
async def test_a_runner_image_that_was_built_for_another_tofu_is_replaced(programs, version, loads):
    built = programs.folder / "built"
    programs.add("kind")
    programs.add(
        "docker",
        {
            "--build-arg": f'echo "sha256:${{5#MIDPLAN_TOFU_VERSION=}}" >{built}',
            "image inspect": f"read id <{built}; echo $id",
            "State.Status": "echo running",
            "images list": "echo midplan-runner:dev type sha256:1.11.5",
        },
    )
    runner = {"midplan-runner:dev": DOCKERFILES["midplan-runner:dev"]}
    await provide(programs.tools, [NodeContainer("worker", programs.tools)], runner, version)
    assert built.read_text() == f"sha256:{version}\n"
    assert len(programs.calls("kind load")) == loads


async def test_an_image_is_built_again_only_if_its_inputs_or_its_id_have_changed(
    programs, monkeypatch
):
    image_id, runner = programs.folder / "id", {"runner:dev": DOCKERFILES["midplan-runner:dev"]}
    image_id.write_text("first\n")
    programs.add("docker", {"image inspect": f"read id <{image_id}; echo $id"})

    async def builds(version="1.11.5"):
        before = len(programs.calls("docker build"))
        await provide(programs.tools, [], runner, version)
        return len(programs.calls("docker build")) - before

    assert [await builds(), await builds()] == [1, 0]
    image_id.write_text("someone-elses\n")
    assert [await builds(), await builds()] == [1, 0]
    monkeypatch.setitem(images._PACKAGES, "runner/src/midplan", [])
    assert [await builds(), await builds(), await builds("1.9.1")] == [1, 0, 1]


class LoopbackNode:
    """A node that is this machine, and can connect to the `reachable` addresses alone."""

    name = "worker"

    def __init__(self, tools, *reachable):
        self.tools, self.reachable = tools, reachable

    async def gateways(self):
        return ["127.0.0.2"]

    async def run(self, *argv):
        if argv[0] == "getent":
            return "127.0.0.1 STREAM host.docker.internal\n"
        if argv[-1].split("/")[3] not in self.reachable:
            raise ToolFailed("no route")
        return await self.tools.run(*argv)


async def test_the_route_to_the_witness_is_the_first_that_works(tmp_path):
    tools = Tools(tmp_path / "kubeconfig")
    gateway, desktop = Route("127.0.0.2", "127.0.0.2"), Route("127.0.0.1", "127.0.0.1")
    assert await find_route(LoopbackNode(tools, "127.0.0.2", "127.0.0.1")) == gateway
    assert await find_route(LoopbackNode(tools, "127.0.0.1")) == desktop
    with pytest.raises(MidplanError, match="firewall"):
        await find_route(LoopbackNode(tools))


class Worker:
    """One worker, as both its container and the API server show it."""

    def __init__(self, *, spare):
        self.state, self.heartbeats = "running", 0
        self.node = {
            "metadata": {"name": SPARE_NAME, "labels": {SPARE: SPARE_NAME} if spare else {}},
            "spec": {"taints": [{"key": SPARE}] if spare else [], "podCIDR": "10.244.2.0/24"},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        }

    def lend(self):
        return lend_spare({SPARE_NAME: self}, self)

    async def docker(self, verb):
        self.state = {"pause": "paused", "kill": "exited"}.get(verb, "running")

    async def resume(self):
        self.state = "running"

    async def pause(self):
        await self.docker("pause")

    async def status(self):
        return self.state

    async def run(self, *argv):
        return ""

    async def list(self, resource, selection=None):
        return Listing([self.node] if resource == NODES else [], "1")

    async def find(self, resource, key=None, patch=None):
        if resource == NODES:
            return self.node
        self.heartbeats += self.state == "running"
        return {"spec": {"renewTime": str(self.heartbeats)}}

    async def delete(self, resource, key):
        self.node = None

    async def create(self, resource, body):
        self.node = body | {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}

    get = patch = find


async def test_an_ordinary_worker_is_never_lent(programs):
    with pytest.raises(Unsupported, match="no spare worker"):
        async with Worker(spare=False).lend():
            pass


async def test_borrowers_take_turns_and_each_gets_a_running_node_with_the_same_addresses(programs):
    worker, found = Worker(spare=True), []

    async def borrow(fault):
        async with worker.lend() as node:
            found.append(worker.state)
            await getattr(node, fault)()
            await asyncio.sleep(0)

    await asyncio.gather(*map(borrow, ["silence", "destroy", "reboot"]))
    assert [*found, worker.state] == ["running"] * 4
    assert worker.node["spec"]["podCIDR"] == "10.244.2.0/24"


def cluster_with(**install):
    async def deployments(*_):
        return Listing(manifests(Install(policies.resolve("hardened"), **install))[-1:], "1")

    return SimpleNamespace(list=deployments)


async def test_a_reused_cluster_is_refused_if_a_controller_in_it_watches_every_namespace():
    with pytest.raises(MidplanError, match="--namespace midplan-system scale deployment"):
        await refuse_other_controllers(cluster_with())
    await refuse_other_controllers(cluster_with(replicas=0))
    await refuse_other_controllers(cluster_with(variables={"MIDPLAN_NAMESPACE": "other"}))
