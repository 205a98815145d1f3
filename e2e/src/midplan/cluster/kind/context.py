"""The repository's files that kind needs, whether midplan runs from a checkout or from a wheel."""

import shutil
from pathlib import Path

from midplan.base.errors import MidplanError

# A wheel has these in one folder, and the Dockerfiles expect them where the repository has them.
_PACKAGES = {
    "proto/midplan": ["proto"],
    "controller/src/midplan": ["base", "controller", "kube", "link", "lint", "runtime"],
    "runner/src/midplan": ["runner"],
    "e2e/src/midplan": ["testbed/known_bad"],
}
_HERE = Path(__file__).resolve().parent
_IN_WHEEL = _HERE / "files"


def project_file(name: str) -> Path:
    """`name` is its path in the repository."""
    return _existing((_IN_WHEEL if _IN_WHEEL.is_dir() else _checkout()) / name)


def assemble_context(folder: Path) -> None:
    """Fills `folder` with a Docker build context, from the very code that runs here."""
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
