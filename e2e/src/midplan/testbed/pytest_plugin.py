"""Fixtures for killing a worker from an operator's own test suite.

pytest loads this in every run, so it imports nothing of midplan until a fixture is used. The
cluster lives on the session's event loop, so the tests that use the fixtures are moved to it.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

if TYPE_CHECKING:
    from midplan.chaos.faults import Fault
    from midplan.testbed.experiment.target import Target
    from midplan.testbed.stage import Stage
    from midplan.testbed.verdict.outcome import Outcome

try:
    from pytest_asyncio import fixture as _async_fixture

    _session_fixture: Any = _async_fixture(scope="session", loop_scope="session")
    _test_fixture: Any = _async_fixture(loop_scope="session")
except (ImportError, TypeError):
    # pytest-asyncio is missing or too old, which pytest reports when a fixture is first used.
    _session_fixture, _test_fixture = pytest.fixture(scope="session"), pytest.fixture

_FAILED = pytest.StashKey[bool]()


@_session_fixture  # type: ignore[untyped-decorator]
async def midplan_stage(pytestconfig: pytest.Config) -> AsyncIterator[Stage]:
    """A cluster for the whole session. MIDPLAN_CLUSTER and MIDPLAN_TIME_SCALE apply."""
    from midplan.base.signals import sigterm_as_interrupt
    from midplan.testbed.settings import TestbedSettings
    from midplan.testbed.stage.diagnostics import Diagnostics
    from midplan.testbed.stage.opening import open_stage

    # Prints past pytest's capture, or the minutes that kind takes to set up would look like a hang.
    def say(line: str) -> None:
        capture = pytestconfig.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(line, file=sys.stderr, flush=True)

    with sigterm_as_interrupt():
        async with open_stage(TestbedSettings.load(), say) as stage:
            yield replace(stage, diagnostics=Diagnostics(stage.cluster))


@_test_fixture  # type: ignore[untyped-decorator]
async def _midplan_diagnostics(
    midplan_stage: Stage, request: pytest.FixtureRequest
) -> AsyncIterator[None]:
    """If the test fails, its pods' logs, their events and the kubelets' logs are saved."""
    if diagnostics := midplan_stage.diagnostics:
        diagnostics.begin_test()
    yield
    if diagnostics and request.node.stash.get(_FAILED, False):
        await diagnostics.save(folder := _artifact(request))
        print(f"The logs and events are in {folder}")


@pytest.fixture
def midplan_experiment(
    midplan_stage: Stage, _midplan_diagnostics: None, request: pytest.FixtureRequest
) -> Iterator[Callable[..., Awaitable[Outcome]]]:
    """`await midplan_experiment(target, fault, at)` runs one experiment, and gives its Outcome.

    If the test fails, a page with its timelines and logs is saved under artifacts/.
    """
    from midplan.testbed.experiment import Experiment
    from midplan.testbed.report import to_html

    outcomes: list[Outcome] = []

    async def run(
        target: str | os.PathLike[str] | Target,
        fault: str | Fault | None = None,
        at: str | None = None,
        seed: int = 0,
    ) -> Outcome:
        # A path names a target file, relative to the test's own file.
        if isinstance(target, str | os.PathLike):
            from midplan.testbed.external import load_target

            target = load_target(request.path.parent / target)
        outcomes.append(outcome := await Experiment(target, fault, at, seed).run(midplan_stage))
        if outcome.verdict == "skipped":
            skip_or_fail(str(outcome))
        return outcome

    yield run
    if outcomes and request.node.stash.get(_FAILED, False):
        # The reports are printed here because pytest cuts an assertion's message short.
        print(*outcomes, sep="\n\n")
        page = _artifact(request, ".html")
        page.write_text(to_html(outcomes), encoding="utf-8")
        print(f"The timelines and logs are in {page}")


def skip_or_fail(reason: str) -> NoReturn:
    """Skips a test whose fault cannot be injected, or fails it if CI or MIDPLAN_CLUSTER is set."""
    if os.environ.get("CI", "").lower() in ("true", "1") or os.environ.get("MIDPLAN_CLUSTER"):
        pytest.fail(f"{reason}\nA skip is not a pass when CI or MIDPLAN_CLUSTER is set.", False)
    pytest.skip(reason)


def _artifact(request: pytest.FixtureRequest, suffix: str = "") -> Path:
    (folder := request.config.rootpath / "artifacts").mkdir(exist_ok=True)
    return folder / (re.sub(r"[^\w.-]+", "_", request.node.nodeid)[-150:] + suffix)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        marker = item.get_closest_marker("asyncio")
        uses_stage = "midplan_stage" in getattr(item, "fixturenames", ())
        if marker and uses_stage and not marker.kwargs.keys() & {"loop_scope", "scope"}:
            item.add_marker(
                pytest.mark.asyncio(loop_scope="session", **marker.kwargs), append=False
            )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        item.stash[_FAILED] = True
    return report
