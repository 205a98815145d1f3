"""What can be checked of the Dockerfiles and kind-config.yaml without Docker."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from midplan.cluster.kind.context import assemble_context, project_file
from midplan.cluster.kind.spare import SPARE, SPARE_NAME
from midplan.testbed.stage.opening import DOCKERFILES

ROOT = Path(__file__).parents[3]


def python(*arguments, **options):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, timeout=120, **options)


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_the_images_share_their_base_stage():
    texts = [project_file(name).read_text() for name in DOCKERFILES.values()]
    assert len({re.search(r"FROM \S+ AS base\n.*?\nFROM", text, re.S)[0] for text in texts}) == 1


@pytest.mark.parametrize("dockerfile", DOCKERFILES.values())
def test_an_image_is_given_every_module_of_ours_that_its_program_imports(dockerfile, tmp_path):
    text = project_file(dockerfile).read_text()
    assemble_context(tmp_path)
    for source, destination in re.findall(r"^COPY (\S+) /(app/\S+)$", text, re.M):
        shutil.copytree(tmp_path / source, tmp_path / destination, dirs_exist_ok=True)
    only_these = f"import midplan; midplan.__path__ = [{str(tmp_path / 'app/midplan')!r}]"
    imports = re.search(r'RUN python3 -c "(.*)"', text)[1]
    python("-c", f"{only_these}; {imports}")


def test_a_wheel_gives_the_same_build_context_as_the_checkout(tmp_path):

    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    site, from_wheel, from_checkout = (tmp_path / name for name in ("site", "wheel", "checkout"))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    from_wheel.mkdir()
    from_checkout.mkdir()
    code = (
        "import pathlib, sys; from midplan.cluster.kind import context as c; "
        "c.assemble_context(pathlib.Path(sys.argv[1])); [*map(c.project_file, sys.argv[2:])]"
    )
    # -S, so that the checkout cannot be found.
    python("-S", "-c", code, from_wheel, "kind-config.yaml", *DOCKERFILES.values(), cwd=site)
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
