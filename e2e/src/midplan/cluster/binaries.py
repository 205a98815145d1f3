"""Downloads the local cluster's programs from conda-forge, once, and keeps them in a cache.

A folder in the cache exists only when it is complete: it is filled under another name, and then
renamed. py-rattler checks each package's hash. It and filelock are imported only when a download is
needed, so that a start with a full cache does not pay for them.
"""

import asyncio
import hashlib
import platform
import shutil
import sys
import tempfile
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import platformdirs

from midplan.base.errors import MidplanError, UsageError

KUBERNETES_VERSION = "1.34.3"
TOFU_VERSION = "1.11.5"
"""The default of MIDPLAN_TOFU_VERSION. runner/Dockerfile has the same default."""
PROGRAMS = (
    "etcd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
    "tofu",
)
CHANNEL = "conda-forge"
_SUBDIR: Final = "linux-64"
_DOWNLOAD_TIMEOUT = 1800.0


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
        f"opentofu-{TOFU_VERSION}-ha770c72_0.conda",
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


async def fetch_binaries() -> Path:
    """Returns the folder that holds etcd, the control plane, kubectl and the default tofu."""
    return await _pinned_programs("bin", BINARIES, PROGRAMS)


async def fetch_tofu(version: str) -> Path:
    """Returns the path of that version of tofu. Only the default version has a pinned hash.

    Any other version is checked against the hash that the channel publishes.
    """
    if version == TOFU_VERSION:
        return await fetch_binaries() / "tofu"

    async def fill(staging: Path) -> Path:
        package = await _find_tofu_package(version, staging)
        return await _install([package], staging) / "bin"

    return await _cached("bin-tofu", version, fill) / "tofu"


async def fetch_providers() -> Path:
    """Returns a folder with the `random` and `local` providers, for tofu's `filesystem_mirror`."""

    async def fill(staging: Path) -> Path:
        plugins = await _install(PROVIDERS, staging) / "plugins"
        # The packages put the providers under Terraform's address, and tofu looks under its own.
        (plugins / "registry.terraform.io").rename(plugins / "registry.opentofu.org")
        return plugins

    return await _cached("providers", _digest(PROVIDERS), fill)


async def find_client(name: str) -> Path:
    """Returns the user's own `kubectl` or `helm`, or a pinned one if there is none on PATH."""
    if found := shutil.which(name):
        return Path(found)
    if not supported():
        raise MidplanError(f"there is no {name} on PATH. Install it")
    return await _pinned_programs(name, [_CLIENTS[name]], [name]) / name


def ensure_binaries() -> Path:
    """Does `fetch_binaries` for a caller that is not async."""
    return _run_blocking(fetch_binaries())


def ensure_providers() -> Path:
    """Does `fetch_providers` for a caller that is not async."""
    return _run_blocking(fetch_providers())


def _run_blocking(fetch: Coroutine[None, None, Path]) -> Path:
    # The caller's thread may already be running an event loop, so this one gets its own thread.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, fetch).result()


async def _pinned_programs(kind: str, packages: Sequence[Package], names: Sequence[str]) -> Path:
    async def fill(staging: Path) -> Path:
        programs = await _install(packages, staging) / "bin"
        for program in list(programs.iterdir()):
            if program.name not in names:
                program.unlink()
        return programs

    return await _cached(kind, _digest(packages), fill)


def _digest(packages: Sequence[Package]) -> str:
    """The digest is part of a folder's name, so a changed pin never finds an old file."""
    return hashlib.sha256("".join(package.sha256 for package in packages).encode()).hexdigest()[:12]


async def _cached(kind: str, key: str, fill: Callable[[Path], Awaitable[Path]]) -> Path:
    """Returns the cache's folder `kind-key`, and first makes it if it is missing.

    `fill` is given an empty staging folder, and returns the folder inside it that is to be kept.
    """
    if not supported():
        raise MidplanError(
            f"the local cluster needs Linux on x86-64, and this is {platform.system()} on "
            f"{platform.machine()}. Run midplan in an x86-64 Linux machine or container"
        )
    cache = platformdirs.user_cache_path("midplan")
    folder = cache / f"{kind}-{key}"
    if folder.is_dir():
        return folder

    from filelock import AsyncFileLock

    print(f"Downloading from {CHANNEL}, once, into {folder}", file=sys.stderr)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        async with asyncio.timeout(_DOWNLOAD_TIMEOUT), AsyncFileLock(cache / f"{kind}.lock"):
            if folder.is_dir():  # Another process filled it while this one waited for the lock.
                return folder
            for left in cache.glob(f"{folder.name}*.partial"):  # By a download that was stopped.
                shutil.rmtree(left, ignore_errors=True)
            # py-rattler's threads go on writing after a cancellation, so no name is used twice.
            staging = Path(tempfile.mkdtemp(".partial", f"{folder.name}-", cache))
            try:
                (await fill(staging)).rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except TimeoutError:
        raise MidplanError(
            f"the download did not finish in {_DOWNLOAD_TIMEOUT:.0f} s. "
            "Check the network and run it again"
        ) from None
    except OSError as error:
        raise MidplanError(
            f"cannot fill the cache folder {cache}: {error}. XDG_CACHE_HOME moves it"
        ) from error
    return folder


async def _find_tofu_package(version: str, staging: Path) -> Package:
    from rattler import Gateway
    from rattler.exceptions import GatewayError

    gateway = Gateway(cache_dir=staging / "repodata")
    try:
        (records,) = await gateway.query([CHANNEL], [_SUBDIR], ["opentofu"], recursive=False)
    except GatewayError as error:
        raise _download_failed(error, staging) from error
    # The records are sorted, so the newest build of each version is the one that is kept.
    packages = {
        str(record.version): Package(record.file_name, record.sha256.hex(), record.size or 0)
        for record in sorted(records, key=lambda record: (record.version, record.build_number))
        if record.sha256
    }
    if version not in packages:
        raise UsageError(
            f"MIDPLAN_TOFU_VERSION={version}: {CHANNEL} has no such version of OpenTofu. "
            f"Choose from: {', '.join(packages)}"
        )
    return packages[version]


async def _install(packages: Sequence[Package], staging: Path) -> Path:
    """Installs the packages, without running their scripts, and returns the prefix."""
    from rattler import BuildString, Channel, PackageRecord, RepoDataRecord, install
    from rattler.exceptions import InstallerError

    channel = Channel(CHANNEL).base_url.rstrip("/")
    records = []
    for package in packages:
        stem = package.file.removesuffix(".conda").removesuffix(".tar.bz2")
        name, version, build = stem.rsplit("-", 2)
        sha256 = bytes.fromhex(package.sha256)
        record = PackageRecord(
            name, version, BuildString(build), 0, _SUBDIR, sha256=sha256, size=package.size
        )
        url = f"{channel}/{_SUBDIR}/{package.file}"
        records.append(RepoDataRecord(record, package.file, url, channel))
    prefix = staging / "prefix"
    try:
        await install(records, prefix, cache_dir=staging / "packages", execute_link_scripts=False)
    except InstallerError as error:
        raise _download_failed(error, staging) from error
    return prefix


def _download_failed(error: Exception, staging: Path) -> MidplanError:
    log = staging.with_name("download.log")
    log.write_text("".join(traceback.format_exception(error)))
    cause = " ".join(str(error).split())
    return MidplanError(
        f"the download failed: {cause}. Check the network and run it again. Log: {log}"
    )
