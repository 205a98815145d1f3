"""A cluster's folder: what is in it, who may use it, and how to stop what runs there."""

import fcntl
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import psutil
import yaml

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.kubeconfig import CONTEXT

KEEPER_MODULE = "midplan.cluster.local.keeper"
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
        """Locked for as long as the keeper lives, and holds its PID."""
        return self.root / ".midplan" / "lock"

    @property
    def kind_record(self) -> Path:
        """Exists while the folder stands for a kind cluster, and says which."""
        return self.root / ".midplan" / "kind"

    @property
    def state(self) -> Path:
        """Keys, etcd's data and the pods' folders. All of it is ours to delete."""
        return self.root / ".midplan" / "state"

    @property
    def images(self) -> Path:
        return self.state / "images.json"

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
    def our_kubeconfig(path: Path) -> bool:
        # By content and not by a comment, which `kubectl config` would drop on rewriting it.
        try:
            return [each["name"] for each in yaml.safe_load(path.read_bytes())["users"]] == [
                CONTEXT
            ]
        except (OSError, yaml.YAMLError, LookupError, TypeError):
            return False

    def our_link(path: Path) -> bool:
        return path.is_symlink() and path.readlink().match("midplan/bin-*/*")

    checks: dict[Path, Callable[[Path], bool]] = {layout.kubeconfig: our_kubeconfig}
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
    """Ends the cluster that runs in `directory`, keeping its logs. False if none does."""
    layout = Layout(directory.resolve())
    try:
        keeper = psutil.Process(int(layout.lock.read_text()))
        # The PID may have been recycled since; psutil guards against that from here on.
        if keeper.cmdline()[-3:-2] != [KEEPER_MODULE] or not _holds(keeper, layout.lock):
            return False
        keeper.terminate()
        keeper.resume()
    except PermissionError as error:
        raise MidplanError(f"the cluster in {directory} is another user's: {error}") from error
    except (OSError, ValueError, psutil.Error):
        return False
    _await_unlock(layout)
    return True


def _holds(process: psutil.Process, file: Path) -> bool:
    return any(opened.path == str(file) for opened in process.open_files())


def _await_unlock(layout: Layout) -> None:
    """The lock, unlike the PID, is freed even where nobody reaps the keeper."""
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
        f"the cluster did not stop in {_STOP_TIMEOUT:.0f} s. Log: {layout.log('keeper')}"
    )
