"""Starting and ending a run on kind, with scripts in place of `docker` and `kind`."""

import asyncio
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from midplan.base.errors import MidplanError
from midplan.cluster.kind import locks, preflight
from midplan.cluster.kind.preflight import Route, find_route
from midplan.cluster.kind.start import CREATED_MARK, KEPT_MARK, kind_cluster
from midplan.cluster.tools import ToolFailed, Tools
from midplan.cluster.waiting import poll
from midplan.controller import policies
from midplan.controller.manifests import Install, manifests
from midplan.kube import Listing
from midplan.testbed.stage.opening import refuse_other_controllers

GREP, SLEEP = shutil.which("grep"), shutil.which("sleep")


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


async def test_a_new_cluster_mounts_nothing_that_goes_with_the_run(programs):
    config = programs.folder / "config"
    programs.add("kind", {"create": f'{GREP} "" "$6" >{config}', "get kubeconfig": "exit 1"})
    programs.add("docker")
    await refusal(keep=True)
    (mount,) = yaml.safe_load(config.read_text())["nodes"][0]["extraMounts"]
    assert mount["containerPath"] == CREATED_MARK
    assert Path(mount["hostPath"]).exists()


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


def cluster_with(**install):
    async def deployments(*_):
        return Listing(manifests(Install(policies.resolve("hardened"), **install))[-1:], "1")

    return SimpleNamespace(list=deployments)


async def test_a_reused_cluster_is_refused_if_a_controller_in_it_watches_every_namespace():
    with pytest.raises(MidplanError, match="--namespace midplan-system scale deployment"):
        await refuse_other_controllers(cluster_with())
    await refuse_other_controllers(cluster_with(replicas=0))
    await refuse_other_controllers(cluster_with(variables={"MIDPLAN_NAMESPACE": "other"}))
