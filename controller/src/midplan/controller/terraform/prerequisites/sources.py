"""A module's files: a ConfigMap's keys, or the artifact of one of Flux's sources."""

import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from midplan.kube import Client, Json, Resource
from midplan.proto.v1.runner_pb2 import File

from ..resource.status import Terraform
from ..resource.transitions import Failed, Waiting
from .references import References

CHUNK = 256 * 1024
FLUX_SOURCES = {
    kind: Resource("source.toolkit.fluxcd.io/v1", kind, plural)
    for kind, plural in [
        ("GitRepository", "gitrepositories"),
        ("OCIRepository", "ocirepositories"),
        ("Bucket", "buckets"),
    ]
}
_DOWNLOAD = aiohttp.ClientTimeout(total=900, sock_connect=10, sock_read=60)
_NETWORK_POLICY = (
    "Flux's default NetworkPolicy keeps other namespaces from its source-controller. Apply the "
    "NetworkPolicy allow-midplan (deploy/flux-network-policy.yaml), and check that it is running."
)

Contents = tuple[list[File], AsyncIterator[bytes]]


async def read_source(kube: Client, references: References, tf: Terraform) -> "Source":
    kind, name = tf.spec.source_ref.kind, tf.spec.source_ref.name
    missing = Waiting("ArtifactFailed", f"Waiting for the source {kind} {name}: create it.")
    if kind == "ConfigMap":
        if (files := await references.read_files(name)) is None:
            raise missing
        return Files(dict(sorted(files.items())))
    if (raw := await kube.find(FLUX_SOURCES[kind], tf.sibling(name))) is None:
        raise missing
    artifact = artifact_of(raw)
    if not (artifact.url and artifact.digest):
        raise Waiting("ArtifactFailed", f"Waiting for {kind} {name} to have an artifact.")
    return artifact


@dataclass(frozen=True)
class Files:
    files: dict[str, bytes]

    @property
    def digest(self) -> str:
        return _sha256(json.dumps([(n, _sha256(body)) for n, body in self.files.items()]).encode())

    @property
    def revision(self) -> str:
        return self.digest

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Contents]:
        async def chunks() -> AsyncIterator[bytes]:
            for body in self.files.values():  # Each fits in a message, as a ConfigMap is small.
                yield body

        manifest = [
            File(name=n, length=len(b), digest=_sha256(b), archive=n.lower().endswith(".tar.gz"))
            for n, b in self.files.items()
        ]
        yield manifest, chunks()


@dataclass(frozen=True)
class Artifact:
    """An artifact is streamed to the runner, which checks the digest before it unpacks anything."""

    url: str
    revision: str
    digest: str
    size: int | None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Contents]:
        try:
            async with (
                aiohttp.ClientSession(timeout=_DOWNLOAD, auto_decompress=False) as session,
                session.get(self.url, skip_auto_headers=["Accept-Encoding"]) as response,
            ):
                length = self.size or response.content_length
                if response.status != 200 or length is None:
                    raise self._failed(f"HTTP {response.status}, length {length}")
                file = File(name="artifact.tar.gz", length=length, digest=self.digest, archive=True)
                yield [file], response.content.iter_chunked(CHUNK)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self._failed(type(error).__name__, _NETWORK_POLICY) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._failed(type(error).__name__) from None  # Its text may hold a signed URL.

    def _failed(self, cause: str, advice: str = "Check Flux's source-controller.") -> Failed:
        message = f"Could not download the artifact of {self.revision} ({cause}). {advice}"
        return Failed("ArtifactFailed", message)


Source = Files | Artifact


def artifact_of(raw: Json) -> Artifact:
    artifact = raw.get("status", {}).get("artifact") or {}
    url, revision, digest = (artifact.get(field, "") for field in ("url", "revision", "digest"))
    return Artifact(url, revision, digest, artifact.get("size"))


def _sha256(body: bytes) -> str:
    return "sha256:" + hashlib.sha256(body).hexdigest()
