"""Options that several commands share, and the files that they write."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from midplan.base.errors import UsageError

Policy = Annotated[
    str | None, Option(metavar="NAME|FILE", help="A preset or a policy file. [MIDPLAN_POLICY]")
]
Seed = Annotated[int | None, Option(metavar="N", help="The seed. [MIDPLAN_SEED]")]
Cluster = Annotated[str | None, Option(metavar="NAME", help="local or kind. [MIDPLAN_CLUSTER]")]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Save the result.")]
HtmlFile = Annotated[Path | None, Option("--html", metavar="FILE", help="Save a web page.")]
JunitFile = Annotated[Path | None, Option("--junit", metavar="FILE", help="Save JUnit XML.")]


def check_writable(*paths: Path | None) -> None:
    """Before a run, so that its result is not lost to a mistyped path."""
    for path in filter(None, paths):
        if not path.parent.is_dir():
            raise UsageError(
                f"cannot write {path}: there is no folder {path.parent}. Make it first"
            )
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(
                f"cannot write {path}: it is a folder, or read-only. Name another file"
            )


def save(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
