"""Builds a folder from untrusted names and archives, within limits.

Symbolic links are made last, so no file is ever written through one. Until then, a relative name
without `..` cannot lead out of the folder.
"""

import errno
import gzip
import os
import shutil
import tarfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from midplan.proto.v1.runner_pb2 import Failure
from midplan.runner.failures import FailureError, bad_input

MIB = 1 << 20
_NAME_BYTES = 1024
_NAME_DEPTH = 64


@dataclass(frozen=True)
class Limits:
    upload_bytes: int = 512 * MIB
    expanded_bytes: int = 1024 * MIB
    entries: int = 100_000


def relative_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise bad_input(f"{name[:200]!r} is outside the source. Use a relative path without '..'")
    if len(name.encode(errors="replace")) > _NAME_BYTES or len(path.parts) > _NAME_DEPTH:
        raise bad_input(
            f"the path {name[:200]!r} is too long. "
            f"Keep it within {_NAME_BYTES} bytes and {_NAME_DEPTH} levels"
        )
    return path


class SourceTree:
    """A later file replaces an earlier one of the same name. Every method blocks."""

    def __init__(self, root: Path, limits: Limits) -> None:
        self._root = root
        self._limits = limits
        self._bytes = 0
        self._entries = 0
        self._folders = {PurePosixPath()}
        self._symlinks: dict[Path, tarfile.TarInfo] = {}

    def move_in(self, name: str, file: Path) -> None:
        self._count(file.stat().st_size)
        try:
            file.replace(self._make_room(name))
        except OSError as error:
            raise write_error(name, error) from None

    def unpack(self, name: str, file: Path) -> None:
        # Each entry may add a header, an extended header and padding to the files' own bytes.
        budget = self._limits.expanded_bytes + 4096 * self._limits.entries + MIB
        try:
            with (
                _BoundedGzip(file, budget) as stream,
                tarfile.open(fileobj=stream, mode="r:") as archive,
            ):
                for member in archive:
                    self._extract(archive, member)
                # gzip checks its CRC only at the very end.
                while stream.read(MIB):
                    pass
        except (tarfile.TarError, OSError, EOFError, zlib.error, ValueError, RecursionError) as why:
            raise bad_input(
                f"{name[:200]!r} is not a readable gzipped tar: {why}. Make it with `tar czf`"
            ) from None

    def make_symlinks(self) -> None:
        """Call this once, after the last file."""
        for path, member in self._symlinks.items():
            try:
                path.symlink_to(member.linkname)
            except OSError as error:
                raise write_error(member.name, error) from None
            except ValueError:
                raise _bad_link(member, "has a NUL character") from None
        # One link can change where another leads, so they are checked only once they all exist.
        for path, member in self._symlinks.items():
            try:
                # The filter takes a link that it cannot follow to be harmless, so follow it here.
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.stat()
                    os.path.realpath(path, strict=True)
                tarfile.data_filter(member, str(self._root))
            except tarfile.FilterError:
                raise _bad_link(member, "leads outside the source") from None
            except OSError as error:
                raise _bad_link(member, f"cannot be followed ({error.strerror})") from None

    def _extract(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        supported = member.isdir() or member.isreg() or member.issym() or member.islnk()
        if not supported or member.issparse() or member.size < 0:
            raise bad_input(
                f"{member.name[:200]!r} in the archive is a special file. "
                "Pack only plain files, folders and links"
            )
        self._count(member.size)
        if member.islnk() and PurePosixPath(member.linkname) == PurePosixPath(member.name):
            return  # tar stores a file that it was given twice as a hard link to itself.
        try:
            target = self._make_room(member.name)
            if member.isdir():
                target.mkdir(exist_ok=True)
                self._folders.add(relative_path(member.name))
            elif member.issym():
                self._symlinks[target] = member
            elif member.islnk():
                self._hard_link(target, member)
            elif content := archive.extractfile(member):
                _write(target, content, executable=bool(member.mode & 0o111))
        except gzip.BadGzipFile:
            raise
        except OSError as error:
            raise write_error(member.name, error) from None

    def _hard_link(self, target: Path, member: tarfile.TarInfo) -> None:
        original = self._root / relative_path(member.linkname)
        if symlink := self._symlinks.get(original):
            self._symlinks[target] = symlink.replace(name=member.name)
        elif original.is_file():
            target.hardlink_to(original)
        else:
            raise _bad_link(member, "names no earlier file")

    def _make_room(self, name: str) -> Path:
        """Makes the folders above `name`, and removes any earlier file or link of that name."""
        path = relative_path(name)
        for folder in reversed(path.parents):
            if folder not in self._folders:
                self._count(0)
                (self._root / folder).mkdir()
                self._folders.add(folder)
        target = self._root / path
        self._symlinks.pop(target, None)
        if path not in self._folders:
            # Writing over the file in place would also change its hard links.
            target.unlink(missing_ok=True)
        return target

    def _count(self, size: int) -> None:
        self._entries += 1
        self._bytes += size
        if self._entries > self._limits.entries:
            raise bad_input(
                f"the source has more than {self._limits.entries:,} files and folders. "
                "Leave out what the module does not need"
            )
        if self._bytes > self._limits.expanded_bytes:
            raise bad_input(
                f"the source expands past {self._limits.expanded_bytes // MIB} MiB. "
                "Leave out what the module does not need"
            )


class _BoundedGzip(gzip.GzipFile):
    """tarfile reads an extended header into memory whole, whatever size it claims."""

    def __init__(self, file: Path, budget: int) -> None:
        super().__init__(file, "rb")
        self._budget = budget

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= MIB or self.tell() > self._budget:
            raise ValueError("its headers or padding are too large")
        return super().read(size)


def _write(target: Path, content: IO[bytes], *, executable: bool) -> None:
    with target.open("wb") as file:
        shutil.copyfileobj(content, file)
    target.chmod(0o755 if executable else 0o644)


def _bad_link(member: tarfile.TarInfo, problem: str) -> FailureError:
    return bad_input(
        f"the link from {member.name[:200]!r} to {member.linkname[:200]!r} {problem}. "
        "Point it at a relative path inside the archive, or pack with `tar --dereference`"
    )


def write_error(name: str, error: OSError) -> FailureError:
    cause = f"cannot write {name[:200]!r}: {error.strerror}."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS):
        return FailureError(Failure.RUNNER_FAILED, f"{cause} Check the runner's disk")
    return bad_input(f"{cause} Check that no name is both a file and a folder")
