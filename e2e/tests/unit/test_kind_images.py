"""What can be checked of the Dockerfiles and kind-config.yaml without Docker."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
import yaml

from midplan.cluster.binaries import TOFU_VERSION
from midplan.cluster.kind.images import TOFU_REPOSITORY, assemble_context, project_file
from midplan.cluster.kind.spare import SPARE, SPARE_NAME
from midplan.controller.manifests import CONTROLLER_IMAGE
from midplan.testbed.known_bad.controllers import COMMAND
from midplan.testbed.known_bad.image import TEST_IMAGE, controller_image
from midplan.testbed.stage.opening import DOCKERFILES

ROOT = Path(__file__).parents[3]


def python(*arguments, **options):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, timeout=120, **options)


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_images_share_their_base_stage():
    texts = [project_file(name).read_text() for name in DOCKERFILES.values()]
    assert len({re.search(r"FROM \S+ AS base\n.*?\nFROM", text, re.S)[0] for text in texts}) == 1


def only_from(folder):
    return f"import midplan; midplan.__path__ = [{str(folder / 'midplan')!r}]"


def mock_build(dockerfile, context, root):
    """Does the Dockerfile's copies into `root`, and then its import with those modules alone."""
    text = dockerfile.read_text()
    for source, destination in re.findall(r"^COPY (?:--\S+ )?(\S+) /(app/\S+)$", text, re.M):
        shutil.copytree(context / source, root / destination, dirs_exist_ok=True)
    imports = re.search(r'RUN python3 (?:-B )?-c "(.*)"', text)[1]
    python("-c", f"{only_from(root / 'app')}; {imports}")


@pytest.mark.parametrize("dockerfile", DOCKERFILES.values())
def test_a_production_image_has_the_modules_that_it_imports_and_none_of_the_testbed(
    dockerfile, tmp_path
):
    assemble_context(tmp_path)
    mock_build(project_file(dockerfile), tmp_path, tmp_path)
    assert not list(tmp_path.rglob("testbed"))
    assert "e2e" not in project_file(dockerfile).read_text() + (ROOT / ".dockerignore").read_text()


def test_the_test_image_adds_the_known_bad_controllers_to_the_controllers_image(tmp_path):
    assemble_context(tmp_path)
    mock_build(project_file(DOCKERFILES[CONTROLLER_IMAGE]), tmp_path, tmp_path)
    context = Path(*TEST_IMAGE.build)
    assert f"FROM {CONTROLLER_IMAGE}\n" in (context / "Dockerfile").read_text()
    mock_build(context / "Dockerfile", context, tmp_path)
    assert (tmp_path / "app/midplan/testbed/known_bad").is_dir()


async def test_the_test_image_is_provided_only_for_a_known_bad_controller():
    cluster = AsyncMock()
    for other in [], ["python3", "-m", "midplan.controller"]:
        assert await controller_image(cluster, other) == CONTROLLER_IMAGE
    cluster.provide.assert_not_called()
    assert await controller_image(cluster, COMMAND) == TEST_IMAGE.name
    cluster.provide.assert_awaited_once_with([TEST_IMAGE])


def test_the_runners_dockerfile_has_the_same_default_tofu_and_base_image_as_the_testbed():
    text = project_file("runner/Dockerfile").read_text()
    assert f"ARG MIDPLAN_TOFU_VERSION={TOFU_VERSION}\n" in text
    assert f"ARG TOFU_IMAGE={TOFU_REPOSITORY}:${{MIDPLAN_TOFU_VERSION}}-minimal\n" in text


def test_a_wheel_gives_the_same_build_context_as_the_checkout(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    site, from_wheel, from_checkout = (tmp_path / name for name in ("site", "wheel", "checkout"))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    from_wheel.mkdir()
    from_checkout.mkdir()
    code = (
        f"{only_from(site)}; import pathlib, sys; from midplan.cluster.kind import images as i; "
        "i.assemble_context(pathlib.Path(sys.argv[1])); [*map(i.project_file, sys.argv[2:])]"
    )
    python("-c", code, from_wheel, "kind-config.yaml", *DOCKERFILES.values())
    for name in "Dockerfile", ".dockerignore":
        assert (site / "midplan/testbed/known_bad" / name).is_file()
    assemble_context(from_checkout)
    assert files_in(from_wheel) == files_in(from_checkout)


def test_the_spare_worker_is_marked_with_the_name_that_kind_gives_it():
    _, _, spare = yaml.safe_load(project_file("kind-config.yaml").read_text())["nodes"]
    (taint,) = yaml.safe_load(spare["kubeadmConfigPatches"][0])["nodeRegistration"]["taints"]
    assert spare["labels"] == {SPARE: SPARE_NAME} == {taint["key"]: taint["value"]}
    assert SPARE_NAME == "midplan-worker2"


def test_no_patch_names_an_api_version_which_would_tie_it_to_some_releases_of_kind():
    assert "apiVersion" not in str(
        yaml.safe_load(project_file("kind-config.yaml").read_text())["kubeadmConfigPatches"]
    )
