"""Downloads conda-forge packages, checks their hashes, and only then unpacks them."""

import asyncio
import hashlib
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from threading import Event
from typing import BinaryIO

from rattler import Channel, Client
from rattler.networking.middleware import RetryMiddleware
from rattler.package_streaming import download_to_writer, extract
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

from midplan.base.errors import MidplanError
from midplan.cluster.binaries import Package


class _Sink:
    def __init__(self, file: BinaryIO, advance: Callable[[int], None], abandoned: Event) -> None:
        self._file, self._advance, self._abandoned = file, advance, abandoned
        self.digest = hashlib.sha256()

    def write(self, chunk: bytes) -> int:
        if self._abandoned.is_set():
            raise OSError("the download was interrupted")
        self.digest.update(chunk)
        self._advance(len(chunk))
        return self._file.write(chunk)


def channel_url() -> str:
    return Channel("conda-forge").base_url


async def download(
    packages: Sequence[Package], into: Path, log: Path, timeout: float, abandoned: Event
) -> None:
    """Unpacks each package into a folder of its own under `into`."""
    console = Console(stderr=True)
    megabytes = sum(package.size for package in packages) / 1e6
    console.print(f"Fetching {megabytes:.0f} MB from conda-forge, once, into {log.parent}")
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn()
    try:
        with Progress(*columns, console=console) as progress:
            async with asyncio.timeout(timeout), asyncio.TaskGroup() as tasks:
                for package in packages:
                    bar = progress.add_task(package.file.rsplit("-", 1)[0], total=package.size)
                    tasks.create_task(
                        _fetch(package, into, partial(progress.advance, bar), abandoned)
                    )
    except (ExceptionGroup, TimeoutError) as error:
        log.write_text("".join(traceback.format_exception(error)))
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else "it took too long"
        raise MidplanError(
            f"the download failed: {cause}. Check the network and run it again. Log: {log}"
        ) from error


async def _fetch(
    package: Package, into: Path, advance: Callable[[int], None], abandoned: Event
) -> None:
    archive = into / package.file
    url = f"{channel_url().rstrip('/')}/linux-64/{package.file}"
    with archive.open("wb") as file:
        sink = _Sink(file, advance, abandoned)
        await download_to_writer(Client([RetryMiddleware(3)]), url, sink)
    if (found := sink.digest.hexdigest()) != package.sha256:
        raise MidplanError(f"{package.file} has SHA-256 {found}, not the pinned {package.sha256}")
    await asyncio.to_thread(extract, archive, into / package.sha256)
    archive.unlink()
