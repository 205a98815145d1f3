"""When an image is built and loaded, with scripts in place of `docker` and `kind`."""

import io
import json
import shutil
import tarfile

import pytest

from midplan.base.errors import UsageError
from midplan.cluster.kind import images
from midplan.cluster.kind.images import holds, load, provide
from midplan.cluster.kind.node import NodeContainer
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage.opening import DOCKERFILES, open_kind

COPY = shutil.which("cp")
ONLY_AN_ID = '[{"Id": "%s"}]'
INDEX = {"mediaType": "application/vnd.oci.image.index.v1+json"}
MANIFEST = {"mediaType": "application/vnd.oci.image.manifest.v1+json"}


@pytest.mark.parametrize(
    ("image", "image_id", "held"),
    [
        ("app:dev", "sha256:config", True),
        ("app:dev", "sha256:manifest", True),
        ("app:dev", "sha256:older", False),
        ("app:dev", "sha256:newer", False),
        ("other:dev", "sha256:newer", False),
        ("bare", "sha256:bare", True),
    ],
)
def test_an_image_is_loaded_unless_its_name_stands_for_the_same_build(image, image_id, held):
    listing = """REF TYPE DIGEST SIZE
        docker.io/library/app:dev manifest.v1+json sha256:manifest 90 MiB
        docker.io/library/bare:latest manifest.v1+json sha256:bare 90 MiB
        sha256:config manifest.v1+json sha256:manifest 90 MiB
        sha256:older manifest.v1+json sha256:older-manifest 90 MiB
    """
    assert holds(listing, image, image_id) == held


@pytest.mark.parametrize(
    ("descriptor", "on_node", "loads"),
    [
        (None, "sha256:older", ["docker-image"]),
        (MANIFEST, "sha256:older", ["docker-image"]),
        (INDEX, "sha256:older", ["image-archive"]),
        (INDEX, "sha256:arm", []),
        (INDEX, "sha256:id", []),
    ],
)
async def test_of_a_multi_platform_image_one_platform_is_loaded_once(
    programs, descriptor, on_node, loads
):
    index = json.dumps({"manifests": [{"digest": "sha256:arm"}]}).encode()
    with tarfile.open(saved := programs.folder / "saved.tar", "w") as archive:
        member = tarfile.TarInfo("index.json")
        member.size = len(index)
        archive.addfile(member, io.BytesIO(index))
    details = {"Id": "sha256:id", "Os": "linux", "Architecture": "arm64", "Variant": "v8"}
    details |= {"Descriptor": descriptor} if descriptor else {}
    programs.add("kind", {"image-archive": 'test -s "$3"'})
    programs.add(
        "docker",
        {
            "image inspect": f"echo '{json.dumps([details])}'",
            "State.Status": "echo running",
            "images list": f"echo docker.io/library/db:latest type {on_node}",
            "save --platform=linux/arm64/v8 ": f'{COPY} {saved} "${{3#--output=}}"',
        },
    )
    await load(programs.tools, [NodeContainer("worker", programs.tools)], ["db"])
    assert [call.split()[2] for call in programs.calls("kind load")] == loads
    assert descriptor == INDEX or not programs.calls("docker save")


async def test_a_tofu_with_no_image_is_refused_before_a_cluster_is_created(programs):
    programs.add("kind")
    tags = "echo 1.11.5-minimal 1.10.0 1.9.1-minimal"
    programs.add("docker", {"inspect": "exit 1", "pull": "echo unknown >&2; exit 1", "ls": tags})
    message = r"(?s)VERSION=9.9.9.*opentofu:9.9.9-minimal.*has \(1.11.5, 1.9.1\).*unknown"
    with pytest.raises(UsageError, match=message):
        async with open_kind(TestbedSettings(tofu_version="9.9.9"), print):
            pass
    assert not programs.calls("kind create")


@pytest.mark.parametrize(("version", "loads"), [("1.11.5", 0), ("1.9.1", 1)])
async def test_a_runner_image_that_was_built_for_another_tofu_is_replaced(programs, version, loads):
    built = programs.folder / "built"
    programs.add("kind")
    programs.add(
        "docker",
        {
            "--build-arg": f'echo "sha256:${{5#MIDPLAN_TOFU_VERSION=}}" >{built}',
            "inspect -f {{.Id}}": f"read id <{built}; echo $id",
            "image inspect": f"read id <{built}; printf '{ONLY_AN_ID}' $id",
            "State.Status": "echo running",
            "images list": "echo midplan-runner:dev type sha256:1.11.5",
        },
    )
    runner = {"midplan-runner:dev": DOCKERFILES["midplan-runner:dev"]}
    await provide(programs.tools, [NodeContainer("worker", programs.tools)], runner, version)
    assert built.read_text() == f"sha256:{version}\n"
    assert len(programs.calls("kind load")) == loads


async def test_an_image_is_built_again_only_if_its_inputs_or_its_id_have_changed(
    programs, monkeypatch
):
    image_id, runner = programs.folder / "id", {"runner:dev": DOCKERFILES["midplan-runner:dev"]}
    image_id.write_text("first\n")
    answers = {"{{.Id}}": "echo $id", "image inspect": f"printf '{ONLY_AN_ID}' $id"}
    programs.add("docker", {key: f"read id <{image_id}; {then}" for key, then in answers.items()})

    async def builds(version="1.11.5"):
        before = len(programs.calls("docker build"))
        await provide(programs.tools, [], runner, version)
        return len(programs.calls("docker build")) - before

    assert [await builds(), await builds()] == [1, 0]
    image_id.write_text("someone-elses\n")
    assert [await builds(), await builds()] == [1, 0]
    monkeypatch.setitem(images._PACKAGES, "runner/src/midplan", [])
    assert [await builds(), await builds(), await builds("1.9.1")] == [1, 0, 1]
