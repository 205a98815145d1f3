"""When an image is built and loaded, with scripts in place of `docker` and `kind`."""

import pytest

from midplan.base.errors import UsageError
from midplan.cluster.kind import images
from midplan.cluster.kind.images import holds, provide
from midplan.cluster.kind.node import NodeContainer
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage.opening import DOCKERFILES, open_kind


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
            "image inspect": f"read id <{built}; echo $id",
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
    programs.add("docker", {"image inspect": f"read id <{image_id}; echo $id"})

    async def builds(version="1.11.5"):
        before = len(programs.calls("docker build"))
        await provide(programs.tools, [], runner, version)
        return len(programs.calls("docker build")) - before

    assert [await builds(), await builds()] == [1, 0]
    image_id.write_text("someone-elses\n")
    assert [await builds(), await builds()] == [1, 0]
    monkeypatch.setitem(images._PACKAGES, "runner/src/midplan", [])
    assert [await builds(), await builds(), await builds("1.9.1")] == [1, 0, 1]
