"""Receives an Upload. Each file goes into the source folder only after its digest is checked."""

import hashlib
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from midplan.proto.v1.runner_pb2 import Failure, File, Manifest, UploadRequest
from midplan.runner.failures import FailureError, bad_input
from midplan.runner.jobs import in_thread
from midplan.runner.source_tree import MIB, Limits, SourceTree, relative_path

# These are the algorithms that Flux's source-controller can be told to use.
_DIGEST = re.compile(
    r"(sha256|blake3):[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}|sha1:[0-9a-f]{40}"
)


async def read_manifest(requests: AsyncIterator[UploadRequest], limits: Limits) -> Manifest:
    first = await anext(requests, None)
    if first is None:
        raise _corrupt("it ended before its manifest")
    if not first.HasField("manifest"):
        raise bad_input("an upload must start with its manifest")
    _check(first.manifest, limits)
    return first.manifest


async def receive(
    manifest: Manifest,
    requests: AsyncIterator[UploadRequest],
    source: Path,
    spool: Path,
    limits: Limits,
) -> None:
    body, tree = _Body(requests), SourceTree(source, limits)
    try:
        for file in manifest.files:
            await _spool(file, body, spool)
            await in_thread(tree.unpack if file.archive else tree.move_in, file.name, spool)
        if await body.read(1):
            raise _corrupt("it is longer than its manifest says")
        await in_thread(tree.make_symlinks)
    finally:
        await in_thread(spool.unlink, True)


def _check(manifest: Manifest, limits: Limits) -> None:
    if len(manifest.files) > limits.entries:
        raise bad_input(f"the upload has more than {limits.entries:,} files. Send fewer")
    if sum(file.length for file in manifest.files) > limits.upload_bytes:
        raise bad_input(
            f"the upload is larger than {limits.upload_bytes // MIB} MiB. "
            "Leave out what the module does not need"
        )
    for file in manifest.files:
        if not file.archive and not relative_path(file.name).parts:
            raise bad_input("a file in the manifest has no name. Give it one")
        if not _DIGEST.fullmatch(file.digest.lower()):
            raise bad_input(
                f"{file.name[:200]!r} has the digest {file.digest[:140]!r}. "
                "Write ALGORITHM:HEX, with sha256, sha384, sha512, blake3 or sha1"
            )


class _Body:
    """Joins the chunks into one stream of bytes, since a chunk may span files."""

    def __init__(self, requests: AsyncIterator[UploadRequest]) -> None:
        self._requests = requests
        self._rest = memoryview(b"")

    async def read(self, limit: int) -> memoryview:
        """Returns up to `limit` bytes, and no bytes only at the end of the stream."""
        while not self._rest and (request := await anext(self._requests, None)) is not None:
            if request.HasField("manifest"):
                raise bad_input("an upload must have only one manifest")
            self._rest = memoryview(request.chunk)
        data, self._rest = self._rest[:limit], self._rest[limit:]
        return data


async def _spool(file: File, body: _Body, spool: Path) -> None:
    algorithm, _, expected = file.digest.lower().partition(":")
    digest, left = _new_hash(algorithm), file.length
    with await in_thread(spool.open, "wb") as out:

        def store(data: memoryview) -> None:
            digest.update(data)
            out.write(data)

        while left:
            if not (data := await body.read(left)):
                raise _corrupt(f"{file.name[:200]!r} lacks {left} of its {file.length} bytes")
            await in_thread(store, data)
            left -= len(data)
    if digest.hexdigest() != expected:
        actual = f"{algorithm}:{digest.hexdigest()}"
        raise _corrupt(f"{file.name[:200]!r} has the digest {actual}, not {file.digest}")


def _new_hash(algorithm: str) -> Any:
    if algorithm != "blake3":
        return hashlib.new(algorithm)
    from blake3 import blake3  # Few sources use it, so it is kept out of the runner's start.

    return blake3()


def _corrupt(cause: str) -> FailureError:
    return FailureError(Failure.CORRUPT_UPLOAD, f"the upload is damaged: {cause}. Send it again")
