"""The testbed's settings. Each is a MIDPLAN_* variable, which a flag of the same name overrides."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated

from pydantic import AfterValidator, Field

from midplan.base.documents import Seconds
from midplan.base.errors import choose
from midplan.base.settings import Settings
from midplan.chaos.faults import CHOICES, WRITE_FAULTS
from midplan.chaos.points import POINTS
from midplan.cluster.binaries import TOFU_VERSION
from midplan.runner.chaos import parse_chaos


def _one_of(kind: str, known: Iterable[str]) -> Callable[[str], str]:
    return lambda word: choose(kind, word, known)


def _point(text: str) -> str:
    """The name of a write is checked by the target, which knows its steps."""
    return text if ":" in text else choose("point", text, POINTS)


def _chaos(text: str) -> str:
    parse_chaos(text)
    return text


def _version(text: str) -> str:
    """The version becomes part of a folder's name and an image's tag, which limits its characters.

    Whether it exists is checked when a cluster starts.
    """
    version = text.strip().lower().removeprefix("v")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,39}", version):
        raise ValueError(f"it must be one version of OpenTofu, such as {TOFU_VERSION}")
    return version


class TestbedSettings(Settings):
    __test__ = False

    fault: Annotated[str, AfterValidator(_one_of("fault", CHOICES | WRITE_FAULTS))] = Field(
        "kill", description="The fault to inject."
    )
    at: Annotated[str, AfterValidator(_point)] = Field(
        "plan", description="The point at which to inject it."
    )
    seed: int = Field(0, ge=0, description="Seeds a soak's schedule, and how node-loss ends.")
    cluster: Annotated[str, AfterValidator(_one_of("cluster", ["local", "kind"]))] | None = Field(
        None, description="local or kind. Unset: local, but `make e2e` uses kind if it can."
    )
    keep: bool = Field(False, description="Keep a kind cluster that this run created.")
    tofu_version: Annotated[str, AfterValidator(_version)] = Field(
        TOFU_VERSION, description="The OpenTofu of the runner's image and of the local cluster."
    )
    time_scale: float = Field(
        1.0, ge=1, le=100, description="Multiplies every timer of the testbed, for a slow cluster."
    )
    notice_budget: Seconds | None = Field(
        None,
        description="The longest time to notice that passes. Unset: 15m for a policy of your own.",
    )
    chaos: Annotated[str, AfterValidator(_chaos)] = Field(
        "", description="Rules for the runner's chaos interceptor, such as `Plan:exit@2s`."
    )
