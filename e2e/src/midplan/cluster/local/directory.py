"""Lays out and locks a local cluster's folder, and stops the cluster that runs in one."""

import fcntl
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import psutil

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.kubeconfig import is_local_kubeconfig

REAPER_MODULE = "midplan.cluster.local.reaper"
# `midplan down` must also stop a cluster that was started when the reaper had this name.
_FORMER_REAPER_MODULE = "midplan.cluster.local.keeper"
_TOOLS = ("kubectl", "tofu")
_STOP_TIMEOUT = 30.0


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def kubeconfig(self) -> Path:
        return self.root / "kubeconfig"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def lock(self) -> Path:
        """This file holds the reaper's PID, and is locked for as long as the reaper lives."""
        return self.root / ".midplan" / "lock"

    @property
    def kind_record(self) -> Path:
        """This file exists while `midplan up` has a kind cluster here, and identifies it."""
        return self.root / ".midplan" / "kind"

    @property
    def state(self) -> Path:
        """This folder holds keys, etcd's data and the pods' folders. midplan may delete it all."""
        return self.root / ".midplan" / "state"

    @property
    def images(self) -> Path:
        return self.state / "images.json"

    @property
    def api_server(self) -> Path:
        """This file holds the URL at which a new container is told to find the API server."""
        return self.state / "api-server"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"


def claim(layout: Layout) -> TextIO:
    """Locks the folder and empties our part of it. The lock lasts while the file is open."""
    try:
        _refuse_foreign_files(layout)
        layout.root.mkdir(parents=True, exist_ok=True)
        layout.lock.parent.mkdir(mode=0o700, exist_ok=True)
        lock = layout.lock.open("a")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.truncate(0)
            shutil.rmtree(layout.state, ignore_errors=True)
            for folder in (layout.state, layout.logs, layout.root / "bin"):
                folder.mkdir(exist_ok=True)
        except OSError:
            lock.close()
            raise
    except BlockingIOError:
        raise UsageError(
            f"a cluster is already running in {layout.root}. "
            f"Stop it with: midplan down --dir {layout.root}"
        ) from None
    except OSError as error:
        raise UsageError(f"cannot keep a cluster in {layout.root}: {error}") from error
    return lock


def _refuse_foreign_files(layout: Layout) -> None:
    def our_link(path: Path) -> bool:
        return path.is_symlink() and path.readlink().match("midplan/bin-*/*")

    checks: dict[Path, Callable[[Path], bool]] = {layout.kubeconfig: is_local_kubeconfig}
    checks |= {layout.root / "bin" / tool: our_link for tool in _TOOLS}
    for path, is_ours in checks.items():
        if (path.exists() or path.is_symlink()) and not is_ours(path):
            raise UsageError(
                f"{path} exists and midplan did not write it. Move it, or choose another folder"
            )


def link_tools(layout: Layout, *programs: Path) -> None:
    """Links the programs into `bin`, in place of the links that an earlier cluster left there."""
    for tool in _TOOLS:
        (layout.root / "bin" / tool).unlink(missing_ok=True)
    for program in programs:
        (layout.root / "bin" / program.name).symlink_to(program)


def stop_cluster(directory: Path) -> bool:
    """Stops the cluster in `directory`, and keeps its logs. Returns False if none runs there."""
    layout = Layout(directory.resolve())
    try:
        reaper = psutil.Process(int(layout.lock.read_text()))
        # Another process may have been given that PID. After this check, psutil guards against it.
        is_reaper = {REAPER_MODULE, _FORMER_REAPER_MODULE} & set(reaper.cmdline())
        if not is_reaper or not _holds(reaper, layout.lock):
            return False
        reaper.terminate()
        reaper.resume()
    except PermissionError as error:
        raise MidplanError(f"the cluster in {directory} is another user's: {error}") from error
    except (OSError, ValueError, psutil.Error):
        return False
    _await_unlock(layout)
    return True


def _holds(process: psutil.Process, file: Path) -> bool:
    return any(opened.path == str(file) for opened in process.open_files())


def _await_unlock(layout: Layout) -> None:
    """Waits on the lock, because the reaper's PID stays in use for as long as it is a zombie."""
    deadline = time.monotonic() + _STOP_TIMEOUT
    with layout.lock.open() as lock:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.02)
            else:
                shutil.rmtree(layout.state, ignore_errors=True)
                return
    raise MidplanError(
        f"the cluster did not stop in {_STOP_TIMEOUT:.0f} s. Log: {layout.log('reaper')}"
    )
