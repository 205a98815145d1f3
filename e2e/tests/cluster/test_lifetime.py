"""What ends a cluster, and what is left afterwards."""

import fcntl
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import AsyncMock

import psutil
import pytest

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.binaries import PROGRAMS, ensure_binaries
from midplan.cluster.local import start
from midplan.cluster.local.directory import stop_cluster
from midplan.cluster.local.processes import state_of
from midplan.cluster.local.start import local_cluster

# Prints the cluster's folder once a pod has a stopped process in a session of its own.
OWNER = """
import asyncio, signal, sys
from pathlib import Path
from midplan.cluster.local.start import local_cluster
from midplan.kube import Key, Pod, resources

async def main(directory=None):
    async with local_cluster(directory and Path(directory), images={"sh": ["sh", "-c"]}) as cluster:
        if directory:
            return cluster.detach()
        security = {
            "allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"},
        }
        script = "setsid sh -c 'echo up; sleep 600' & wait"
        main = {"name": "m", "image": "sh", "args": [script], "securityContext": security}
        pod = {"metadata": {"name": "p", "namespace": "default"}, "spec": {"containers": [main]}}
        await cluster.kube.create(resources.PODS, pod)
        while True:
            pod = Pod.model_validate(await cluster.kube.get(resources.PODS, Key("default", "p")))
            if pod.ready and await cluster.logs(pod):
                break
            await asyncio.sleep(0.05)
        await cluster.signal(pod, signal.SIGSTOP, everything=True)
        print(cluster.directory, flush=True)
        await asyncio.sleep(600)

asyncio.run(main(*sys.argv[1:]))
"""


def survivors(processes, seconds=30):
    deadline = time.monotonic() + seconds
    while (left := [p for p in processes if state_of(p) != "gone"]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def test_sigkill_of_the_owner_leaves_nothing():
    ensure_binaries()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], stdout=subprocess.PIPE, text=True
    ) as owner:
        try:
            assert select.select([owner.stdout], [], [], 120)[0]
            directory = Path(owner.stdout.readline().strip())
            everything = psutil.Process(owner.pid).children(recursive=True)
            assert "stopped" in map(state_of, everything)
            assert (directory / "kubeconfig").exists()
        finally:
            owner.kill()
    assert survivors(everything) == []
    assert not directory.exists()


def test_a_detached_cluster_lives_until_it_is_stopped(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/mine.txt").write_text("mine")
    ensure_binaries()
    try:
        # Capturing shows that the cluster holds none of its owner's pipes open.
        command = [sys.executable, "-c", OWNER, tmp_path]
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        reaper = psutil.Process(int((tmp_path / ".midplan/lock").read_text()))
        everything = [reaper, *reaper.children(recursive=True)]
        kubectl = [tmp_path / "bin/kubectl", "--kubeconfig", tmp_path / "kubeconfig"]
        nodes = subprocess.check_output(
            [*kubectl, "get", "nodes"], text=True, timeout=60, env={"HOME": str(tmp_path)}
        )
        assert nodes.count(" Ready ") == 2
    finally:
        stopped = stop_cluster(tmp_path)
    assert stopped
    assert survivors(everything) == []
    assert not stop_cluster(tmp_path)
    assert (tmp_path / "logs/mine.txt").read_text() == "mine"


def test_stopping_never_signals_a_recycled_pid(tmp_path):
    assert not stop_cluster(tmp_path)
    (tmp_path / ".midplan").mkdir()
    with subprocess.Popen(["sleep", "600"]) as stranger:
        (tmp_path / ".midplan/lock").write_text(str(stranger.pid))
        try:
            assert not stop_cluster(tmp_path)
            assert stranger.poll() is None
        finally:
            stranger.kill()


def test_a_cluster_that_the_first_release_started_is_stopped(tmp_path):
    (tmp_path / ".midplan/state").mkdir(parents=True)
    lock = tmp_path / ".midplan/lock"
    arguments = "midplan.cluster.local.keeper", tmp_path, "kept"
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        command = [sys.executable, "-c", "import time; time.sleep(600)", *arguments]
        process = subprocess.Popen(command, pass_fds=[file.fileno()])
        file.write(str(process.pid))
    with process:
        try:
            assert stop_cluster(tmp_path)
            assert process.wait(30) == -signal.SIGTERM
        finally:
            process.kill()
    assert not (tmp_path / ".midplan/state").exists()


@pytest.mark.parametrize("name", ["kubeconfig", "bin/tofu"])
async def test_someone_elses_file_is_not_replaced(tmp_path, name):
    (tmp_path / "bin").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="midplan did not write it"):
        async with local_cluster(tmp_path):
            pass
    assert (tmp_path / name).read_text() == "mine"


@pytest.fixture
def broken_etcd(tmp_path, monkeypatch):
    folder = tmp_path / "midplan/bin-broken"
    folder.mkdir(parents=True)
    for program in PROGRAMS:
        script = "echo disk full; exit 3" if program == "etcd" else "exec sleep 600"
        (folder / program).write_text(f"#!/bin/sh\n{script}\n")
        (folder / program).chmod(0o755)
    monkeypatch.setattr(start, "fetch_binaries", AsyncMock(return_value=folder))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.mark.usefixtures("broken_etcd")
async def test_a_failed_start_names_its_log_and_the_folder_can_be_used_again(tmp_path):
    before = set(psutil.Process(os.getpid()).children(recursive=True))
    directory = None
    for _ in range(2):
        with pytest.raises(MidplanError, match=r"(?s)etcd exited with code 3.*disk full") as error:
            async with local_cluster(directory):
                pass
        (log,) = tmp_path.glob("midplan-*/logs/etcd.log")
        assert str(log) in str(error.value)
        directory = log.parent.parent
    assert set(psutil.Process(os.getpid()).children(recursive=True)) <= before
