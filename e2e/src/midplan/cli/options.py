"""Options that several commands share, and the files that they write."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from midplan.base.errors import UsageError

Policy = Annotated[
    str | None, Option(metavar="NAME|FILE", help="A preset or a policy file. [MIDPLAN_POLICY]")
]
Seed = Annotated[int | None, Option(metavar="N", help="The seed. [MIDPLAN_SEED]")]
Cluster = Annotated[str | None, Option(metavar="NAME", help="local or kind. [MIDPLAN_CLUSTER]")]
Context = Annotated[
    str | None, Option(metavar="NAME", help="Test an operator on this context of your kubeconfig.")
]
HelperPods = Annotated[
    bool,
    Option(
        "--helper-pods",
        help="With --context: send signals and drop packets from a short-lived pod with hostPID.",
    ),
]
HelperImage = Annotated[
    str | None, Option(metavar="IMAGE", help="Any with python3. Default: python:3.13-slim.")
]
NoticeBudget = Annotated[
    str | None,
    Option(
        metavar="DURATION",
        help="Fail if a fault would go unnoticed for longer, under the policy's own timers. "
        "Default: 15m for a policy of your own. [MIDPLAN_NOTICE_BUDGET]",
    ),
]
AsWritten = Annotated[
    bool, Option("--timers-as-written", help="Do not shorten the policy's timers. It takes longer.")
]
Patience = Annotated[
    str | None,
    Option(
        metavar="DURATION",
        help="How long the operator may take after a fault at a write. Default: 2m30s, or the "
        "target's wait if that is longer.",
    ),
]
Jobs = Annotated[int | None, Option(min=1, help="Cells at once. Default: 4 a core, up to 16.")]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Save the result.")]
HtmlFile = Annotated[Path | None, Option("--html", metavar="FILE", help="Save a web page.")]
JunitFile = Annotated[Path | None, Option("--junit", metavar="FILE", help="Save JUnit XML.")]
MarkdownFile = Annotated[
    Path | None,
    Option("--markdown", metavar="FILE", help="Save a summary. $GITHUB_STEP_SUMMARY gets it too."),
]
BaselineFile = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Known failures, which fail nothing: an earlier run's JSON, or a list with reasons.",
    ),
]
RerunFile = Annotated[
    Path | None, Option(metavar="FILE", help="Run only the cells that did not pass in this file.")
]
Hold = Annotated[
    bool, Option("--hold", help="Stop at the first new failure, and leave it in place to look at.")
]


@dataclass(frozen=True)
class Files:
    """The reports to save."""

    json: Path | None
    html: Path | None
    junit: Path | None
    markdown: Path | None

    def __post_init__(self) -> None:
        check_writable(self.json, self.html, self.junit, self.markdown)


def usual_jobs() -> int:
    return min(4 * (os.cpu_count() or 1), 16)


def seconds(flag: str, text: str | None) -> float | None:
    from midplan.base.durations import parse_duration

    try:
        value = None if text is None else parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
    if value == 0:
        raise UsageError(f"{flag} must be more than 0s")
    return value


@dataclass(frozen=True)
class KubeContext:
    name: str
    helper_image: str | None = None
    """The image for helper pods, or None if helper pods are not allowed."""


def kube_context(name: str | None, helper_pods: bool, image: str | None) -> KubeContext | None:
    from midplan.cluster.existing.helper import IMAGE

    if helper_pods and name is None:
        raise UsageError("--helper-pods goes with --context: other clusters need none. Drop it")
    if image and not helper_pods:
        raise UsageError("--helper-image goes with --helper-pods. Add that")
    return None if name is None else KubeContext(name, (image or IMAGE) if helper_pods else None)


def check_target(target: object, policy: object, context: str | None, cluster: str | None) -> None:
    if target and policy:
        raise UsageError("--policy is for midplan's own controller. Drop it, or drop --target")
    if context is not None and cluster:
        raise UsageError("--context and --cluster each name a cluster. Keep one")
    if context is not None and not target:
        raise UsageError(
            "--context needs --target: midplan's own pair needs a CRD, cluster roles and a way "
            "back to this machine. Run that on the local cluster or on kind"
        )


def check_writable(*paths: Path | None) -> None:
    """Checks output paths before a run, so that its result is not lost to a mistyped path."""
    for path in filter(None, paths):
        if not path.parent.is_dir():
            raise UsageError(
                f"cannot write {path}: there is no folder {path.parent}. Make it first"
            )
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(
                f"cannot write {path}: it is a folder, or read-only. Name another file"
            )


def save(path: Path, text: str, *, append: bool = False) -> None:
    try:
        with path.open("a" if append else "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
