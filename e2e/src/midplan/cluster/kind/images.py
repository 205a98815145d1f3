"""Builds images, from a checkout or from an installed wheel, and loads them into kind's nodes."""

import hashlib
import json
import shutil
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.kind import NAME
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.tools import ToolFailed, Tools
from midplan.cluster.waiting import poll
from midplan.kube import Json

TOFU_REPOSITORY = "ghcr.io/opentofu/opentofu"
_BUILD_TIMEOUT, _LOAD_TIMEOUT = 1200.0, 600.0
_INDEX_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)

# A wheel has these packages in one folder. The Dockerfiles expect the repository's layout.
_PACKAGES = {
    "proto/midplan": ["proto"],
    "controller/src/midplan": ["base", "controller", "kube", "link", "lint", "runtime"],
    "runner/src/midplan": ["runner"],
}
_HERE = Path(__file__).resolve().parent
_IN_WHEEL = _HERE / "files"


def project_file(name: str) -> Path:
    """Finds a file by its path in the repository, even when midplan runs from a wheel."""
    return _existing((_IN_WHEEL if _IN_WHEEL.is_dir() else _checkout()) / name)


def assemble_context(folder: Path) -> None:
    """Fills `folder` with a Docker build context that holds the code that is running."""
    shutil.copyfile(project_file("constraints.txt"), folder / "constraints.txt")
    for home, packages in _PACKAGES.items():
        source = _HERE.parents[1] if _IN_WHEEL.is_dir() else _checkout() / home
        for package in packages:
            shutil.copytree(
                _existing(source / package),
                folder / home / package,
                ignore=shutil.ignore_patterns("__pycache__"),
            )


def _checkout() -> Path:
    return _HERE.parents[4]


def _existing(path: Path) -> Path:
    if not path.exists():
        raise MidplanError(f"{path} is missing. Install midplan again")
    return path


async def pull_tofu(tools: Tools, version: str) -> None:
    """Makes sure that Docker has the image from which runner/Dockerfile copies that tofu."""
    image = f"{TOFU_REPOSITORY}:{version}-minimal"
    if await in_docker(tools, image):
        return
    tools.say(f"Pulling {image}")
    try:
        await tools.run("docker", "pull", image, timeout=_BUILD_TIMEOUT)
    except ToolFailed as error:
        tags = await tools.run("docker", "image", "ls", "--format", "{{.Tag}}", TOFU_REPOSITORY)
        held = [tag.removesuffix("-minimal") for tag in tags.split() if tag.endswith("-minimal")]
        raise UsageError(
            f"MIDPLAN_TOFU_VERSION={version}: Docker cannot pull {image}. Choose a version that "
            f"Docker already has ({', '.join(held) or 'none'}), or one of OpenTofu's releases from "
            f"1.9.1 on, which is the first with such an image.\n{error}"
        ) from None


async def provide(
    tools: Tools, nodes: Sequence[NodeContainer], dockerfiles: Mapping[str, str], tofu_version: str
) -> None:
    """Builds and loads midplan's own images from the running code, unless they are up to date."""
    version = "--build-arg", f"MIDPLAN_TOFU_VERSION={tofu_version}"
    with tempfile.TemporaryDirectory(prefix="midplan-build-") as context:
        assemble_context(Path(context))
        files = sorted(path for path in Path(context).rglob("*") if path.is_file())
        code = [(str(path.relative_to(context)), path.read_bytes()) for path in files]
        # The images are built in turn, so that the second reuses the layers of the first.
        for image, name in dockerfiles.items():
            dockerfile = project_file(name)
            inputs = hashlib.sha256(repr((code, dockerfile.read_bytes(), version)).encode())
            # This file records what the image was last built from, and the ID that it got.
            record = platformdirs.user_cache_path("midplan", ensure_exists=True) / f"{image}.built"
            built = f"{inputs.hexdigest()} {await _image_id(tools, image)}"
            if not record.exists() or record.read_text() != built:
                await build(tools, image, *version, "--file", dockerfile, context)
                record.write_text(f"{inputs.hexdigest()} {await _image_id(tools, image)}")
    await load(tools, nodes, list(dockerfiles))


async def build(tools: Tools, image: str, *arguments: str | Path) -> None:
    tools.say(f"Building {image}")
    await tools.run("docker", "build", "--tag", image, *arguments, timeout=_BUILD_TIMEOUT)


async def in_docker(tools: Tools, image: str) -> bool:
    return await _image_id(tools, image) is not None


async def _image_id(tools: Tools, image: str) -> str | None:
    try:
        return (await tools.run("docker", "image", "inspect", "-f", "{{.Id}}", image)).strip()
    except ToolFailed:
        return None


async def load(tools: Tools, nodes: Sequence[NodeContainer], images: Sequence[str]) -> None:
    """Loads each image unless every node already has the same build of it."""
    # The control plane runs none of our pods, unless there is no worker.
    nodes = [node for node in nodes if "control-plane" not in node.name] or nodes
    inspected = json.loads(await tools.run("docker", "image", "inspect", *images))

    async def all_running() -> bool:
        return all([await node.status() == "running" for node in nodes])

    # Another experiment may have silenced the spare node for a while.
    await poll(all_running, "the nodes were not all running", every=0.5, within=_LOAD_TIMEOUT)
    listings = [await node.run("ctr", "--namespace", "k8s.io", "images", "list") for node in nodes]

    def everywhere(image: str, image_id: str) -> bool:
        return all(holds(listing, image, image_id) for listing in listings)

    async def kind_load(what: Sequence[str], *source: str | Path) -> None:
        tools.say(f"Loading {' and '.join(what)} into the nodes")
        where = "--name", NAME, "--nodes", ",".join(node.name for node in nodes)
        await tools.run("kind", "load", *source, *where, timeout=_LOAD_TIMEOUT)

    whole = []
    for image, details in zip(images, inspected, strict=True):
        if everywhere(image, details["Id"]):
            continue
        if not (platform := _platform_to_save(details)):
            whole.append(image)
            continue
        with tempfile.TemporaryDirectory(prefix="midplan-image-") as folder:
            archive = Path(folder, "image.tar")
            options = f"--platform={platform}", f"--output={archive}"
            await tools.run("docker", "save", *options, _tagged(image), timeout=_LOAD_TIMEOUT)
            if not any(everywhere(image, digest) for digest in _digests_in(archive)):
                await kind_load([image], "image-archive", archive)
    if whole:  # One command loads them all, so that shared layers are copied once.
        await kind_load(whole, "docker-image", *whole)


def _platform_to_save(details: Json) -> str | None:
    """Returns the platform that Docker has of a multi-platform image, or None for any other image.

    The containerd image store keeps the index of all platforms, and pulls the layers of one. kind
    imports all that the index lists, and fails. Only that store gives a `Descriptor`, and only from
    Docker 28 on, which is also the first to have `docker save --platform`.
    """
    if (details.get("Descriptor") or {}).get("mediaType") not in _INDEX_TYPES:
        return None
    return "/".join(filter(None, map(details.get, ("Os", "Architecture", "Variant"))))


def _digests_in(archive: Path) -> list[str]:
    """A node knows a saved platform by its manifest's digest, and not by the index's."""
    with tarfile.open(archive) as files:
        index = files.extractfile("index.json")
        assert index
        return [manifest["digest"] for manifest in json.load(index)["manifests"]]


def holds(listing: str, image: str, image_id: str) -> bool:
    """Whether, in the output of `ctr images list`, the name refers to the image with that ID.

    If Docker uses the containerd image store, an image's ID is the digest of its manifest.
    Otherwise it is the digest of its configuration, which the node lists as a second name.
    """
    rows = (line.split() for line in listing.splitlines())
    digests = {_short(row[0]): row[2] for row in rows if len(row) > 2}
    found = digests.get(_short(_tagged(image)))
    return found is not None and found in (image_id, digests.get(image_id))


def _tagged(image: str) -> str:
    return image if ":" in image.rpartition("/")[2] else f"{image}:latest"


def _short(image: str) -> str:
    return image.removeprefix("docker.io/").removeprefix("library/")
