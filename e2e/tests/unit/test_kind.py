"""The kind back end's decisions, with scripts in place of `docker` and `kind`."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest

from midplan.base.errors import MidplanError
from midplan.cluster.interface import Unsupported
from midplan.cluster.kind import kind_unavailable
from midplan.cluster.kind.images import holds
from midplan.cluster.kind.node import NodeContainer, state_in
from midplan.cluster.kind.route import Route, find_route
from midplan.cluster.kind.spare import SPARE, Lender
from midplan.cluster.kind.start import kind_cluster
from midplan.cluster.kind.tools import ToolFailed, Tools
from midplan.controller import policies
from midplan.controller.manifests import Install, manifests
from midplan.kube import Listing
from midplan.kube.resources import NODES
from midplan.testbed.venue import refuse_rivals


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
    return Programs(tmp_path)


def test_the_reason_that_kind_is_unavailable_is_named(programs):
    assert kind_unavailable() == "there is no docker on PATH"
    programs.add("docker", {"version": "echo 'Is the daemon running?' >&2; exit 1"})
    assert kind_unavailable() == "there is no kind on PATH"
    programs.add("kind")
    assert kind_unavailable() == "no Docker engine answers (Is the daemon running?)"
    programs.add("docker")
    assert kind_unavailable() is None


def test_asking_about_kind_does_not_load_the_kubernetes_client():
    code = "import sys, midplan.cluster.kind; sys.exit('midplan.kube' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


async def test_asking_for_kind_without_it_is_an_error_with_a_way_out(programs):
    with pytest.raises(MidplanError, match=r"no docker on PATH.*MIDPLAN_CLUSTER=local"):
        async with kind_cluster():
            pass


@pytest.mark.parametrize(
    ("existing", "keep", "created", "deleted"),
    [("other", False, 1, 1), ("other", True, 1, 0), ("midplan", False, 0, 0)],
)
async def test_only_a_cluster_that_this_run_made_is_deleted_and_never_through_the_users_kubeconfig(
    programs, monkeypatch, existing, keep, created, deleted
):
    monkeypatch.setenv("KUBECONFIG", "the-users-own")
    programs.add("kind", {"get clusters": f"echo {existing}", "get nodes": "echo midplan-worker"})
    programs.add("docker", {"inspect": "echo paused"})
    with pytest.raises(MidplanError, match="docker unpause midplan-worker"):
        async with kind_cluster(keep=keep):
            pass
    assert len(programs.calls("kind create cluster")) == created
    assert len(programs.calls("kind delete cluster")) == deleted
    assert all("midplan-kind-" in call.partition("|")[0] for call in programs.calls("|kind "))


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


async def test_half_a_partition_is_undone_and_reported_as_unsupported(programs):
    programs.add("docker", {"--insert FORWARD -s b": "exit 1"})
    with pytest.raises(Unsupported, match="cannot filter packets"):
        async with NodeContainer("worker", programs.tools).dropping("a", "b"):
            pass
    (undone,) = programs.calls("--delete")
    assert undone.endswith("FORWARD -s a -d b -j DROP")


@pytest.mark.parametrize(
    ("image", "image_id", "held"),
    [
        ("app:dev", "sha256:config", True),
        ("app:dev", "sha256:manifest", True),
        ("app:dev", "sha256:older", False),
        ("app:dev", "sha256:newer", False),
        ("other:dev", "sha256:newer", False),
    ],
)
def test_an_image_is_loaded_unless_its_name_stands_for_the_same_build(image, image_id, held):
    listing = """REF TYPE DIGEST SIZE
        docker.io/library/app:dev manifest.v1+json sha256:manifest 90 MiB
        sha256:config manifest.v1+json sha256:manifest 90 MiB
        sha256:older manifest.v1+json sha256:older-manifest 90 MiB
    """
    assert holds(listing, image, image_id) == held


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

    name = "worker"

    def __init__(self, *, spare):
        self.state, self.heartbeats = "running", 0
        self.node = {
            "metadata": {"name": self.name, "labels": {SPARE: self.name} if spare else {}},
            "spec": {"taints": [{"key": SPARE}] if spare else []},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        }
        self.lender = Lender({self.name: self}, self)

    async def docker(self, verb):
        self.state = {"pause": "paused", "kill": "exited"}.get(verb, "running")

    async def status(self):
        return self.state

    async def list(self, resource, selection=None):
        return Listing([self.node] if resource == NODES else [], "1")

    async def find(self, resource, key):
        self.heartbeats += self.state == "running"
        return {"spec": {"renewTime": str(self.heartbeats)}}

    async def get(self, *_):
        return self.node

    patch = delete = get


async def test_an_ordinary_worker_is_never_lent():
    with pytest.raises(Unsupported, match="no spare worker"):
        async with Worker(spare=False).lender.lend():
            pass


async def test_borrowers_take_turns_and_each_gets_a_running_node():
    worker, found = Worker(spare=True), []

    async def borrow(fault):
        async with worker.lender.lend() as node:
            found.append(worker.state)
            await getattr(node, fault)()
            await asyncio.sleep(0)

    await asyncio.gather(*map(borrow, ["silence", "destroy", "reboot"]))
    assert [*found, worker.state] == ["running"] * 4


async def test_asking_for_a_second_spare_node_is_unsupported_and_not_a_deadlock():
    lender = Worker(spare=True).lender
    with pytest.raises(Unsupported, match="needs two"):
        async with lender.lend(), lender.lend():
            pass


def cluster_with(**install):
    async def deployments(*_):
        return Listing(manifests(Install(policies.resolve("hardened"), **install))[-1:], "1")

    return SimpleNamespace(list=deployments)


async def test_a_reused_cluster_is_refused_if_a_controller_in_it_watches_every_namespace():
    with pytest.raises(MidplanError, match="--namespace midplan-system scale deployment"):
        await refuse_rivals(cluster_with())
    await refuse_rivals(cluster_with(replicas=0))
    await refuse_rivals(cluster_with(variables={"MIDPLAN_NAMESPACE": "other"}))
