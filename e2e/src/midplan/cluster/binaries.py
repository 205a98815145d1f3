"""The real programs behind the local cluster, fetched once from conda-forge by pinned hash.

A folder in the cache exists only when it is complete: it is built under a lock in a staging folder
and then renamed. Its name is a digest of its pins, so a changed pin can never meet an old file.
"""

import asyncio
import fcntl
import hashlib
import platform
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from time import monotonic

import platformdirs

from midplan.base.errors import MidplanError

KUBERNETES_VERSION = "1.34.3"
PROGRAMS = (
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
    "tofu",
)
_FETCH_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Package:
    file: str
    sha256: str
    size: int


BINARIES = (
    Package(
        f"kubernetes-server-{KUBERNETES_VERSION}-h6950dcc_0.conda",
        "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
        62_080_794,
    ),
    Package(
        f"kubernetes-client-{KUBERNETES_VERSION}-h6950dcc_0.conda",
        "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
        26_335_888,
    ),
    Package(
        "etcd-3.4.16-ha8f183a_0.tar.bz2",
        "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        23_939_076,
    ),
    Package(
        "opentofu-1.11.5-ha770c72_0.conda",
        "e960bb0f76a530a78c50a36f9e4cbfc69c64dcf2162382a1d250afa7f8dca27b",
        28_523_633,
    ),
)
_CLIENTS = {
    "kubectl": BINARIES[1],
    "helm": Package(
        "kubernetes-helm-4.2.0-h519d9b9_0.conda",
        "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
        14_583_884,
    ),
}
PROVIDERS = (
    Package(
        "terraform-provider-random-3.9.0-h520bb56_0.conda",
        "d502e018529db6294116ccee3cbae32208364ff47daaa02008ec9b773bfb255b",
        11_271_329,
    ),
    Package(
        "terraform-provider-local-2.9.0-h520bb56_0.conda",
        "d06723ca6a61c5fc4259156af0c9788b5c5ca09bce9a343d9700f35114826c92",
        11_282_426,
    ),
)


def supported() -> bool:
    """Whether the pinned programs can run on this machine."""
    return (sys.platform, platform.machine()) == ("linux", "x86_64")


def ensure_binaries(abandoned: Event | None = None) -> Path:
    """The folder that holds etcd, the control plane's programs, kubectl and tofu.

    A caller that runs this in a thread can set `abandoned` to end a download early.
    """
    return _ensure("bin", BINARIES, _keep_programs, abandoned or Event())


def ensure_providers() -> Path:
    """A folder with the `random` and `local` providers, for tofu's `filesystem_mirror`."""
    return _ensure("providers", PROVIDERS, _keep_providers, Event())


def find_client(name: str) -> Path:
    """The user's own `kubectl` or `helm`, or else a pinned one."""
    if found := shutil.which(name):
        return Path(found)
    if not supported():
        raise MidplanError(f"there is no {name} on PATH. Install it")
    return _ensure(name, [_CLIENTS[name]], partial(_keep_programs, names=[name]), Event()) / name


def _keep_programs(unpacked: Path, into: Path, names: Sequence[str] = PROGRAMS) -> None:
    for name in names:
        next(unpacked.glob(f"*/bin/{name}")).rename(into / name)


def _keep_providers(unpacked: Path, into: Path) -> None:
    # The packages file each provider under Terraform's address; tofu looks under its own.
    owner = into / "registry.opentofu.org" / "hashicorp"
    owner.mkdir(parents=True)
    for provider in list(unpacked.glob("**/hashicorp/*")):
        provider.rename(owner / provider.name)


def _ensure(
    kind: str, packages: Sequence[Package], keep: Callable[[Path, Path], None], abandoned: Event
) -> Path:
    if not supported():
        raise MidplanError(
            f"the local cluster needs Linux on x86-64, and this is {platform.system()} on "
            f"{platform.machine()}. Run midplan in an x86-64 Linux machine or container"
        )
    cache = platformdirs.user_cache_path("midplan")
    pins = hashlib.sha256("".join(package.sha256 for package in packages).encode())
    folder = cache / f"{kind}-{pins.hexdigest()[:12]}"
    if folder.is_dir():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with _locked(cache / f"{kind}.lock", abandoned):
            if not folder.is_dir():
                _build(folder, packages, keep, abandoned)
    except OSError as error:
        raise MidplanError(
            f"cannot fill the cache folder {cache}: {error}. XDG_CACHE_HOME moves it"
        ) from error
    return folder


@contextmanager
def _locked(path: Path, abandoned: Event) -> Iterator[None]:
    deadline = monotonic() + _FETCH_TIMEOUT
    announced = False
    with path.open("w") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if abandoned.wait(0.2) or monotonic() > deadline:
                    raise MidplanError(f"another download still holds {path}") from None
                if not announced:
                    print("Waiting for another midplan's download to finish", file=sys.stderr)
                    announced = True
        yield


def _build(
    folder: Path, packages: Sequence[Package], keep: Callable[[Path, Path], None], abandoned: Event
) -> None:
    from midplan.cluster.download import download  # Here, to keep rattler off the warm path.

    staging = folder.with_suffix(".partial")
    shutil.rmtree(staging, ignore_errors=True)
    unpacked, kept = staging / "unpacked", staging / "kept"
    unpacked.mkdir(parents=True)
    kept.mkdir()
    fetch = download(packages, unpacked, folder.parent / "download.log", _FETCH_TIMEOUT, abandoned)
    try:
        # A thread of its own, because the caller's may already run an event loop.
        with ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(asyncio.run, fetch).result()
            finally:
                abandoned.set()
        keep(unpacked, kept)
        kept.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
