"""`make e2e`: checks the MIDPLAN_* variables, makes a cluster ready, and runs pytest on it.

It runs the tests that are marked `core`. With `--all`, `-k` or a path it chooses from them all,
and `--without-core` leaves the core out. Other arguments are passed to pytest.
"""

import asyncio
import logging
import os
import signal
import sys
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from midplan.base.errors import MidplanError, UsageError
from midplan.base.logs import configure_logs
from midplan.base.signals import sigterm_as_interrupt
from midplan.cluster.kind.preflight import KindUnusable
from midplan.cluster.shim import die_with_parent
from midplan.testbed.experiment import Experiment
from midplan.testbed.reference import Reference
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage.opening import open_kind

TESTS = Path(__file__).parent / "tests"
EXPERIMENT_VARIABLES = ("FAULT", "AT", "POLICY", "SERVICE_CONFIG", "WAIT_FOR_READY", "CHAOS")
LANES = {"local": 5, "kind": 4}
"""The number of pytest processes. More would starve the pods under test on two cores."""
NO_TESTS = 5
"""pytest exits with this status when it has selected no test."""
STARTED = time.monotonic()


def say(line: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - STARTED), 60)
    print(f"[{minutes:2}:{seconds:02}] {line}", flush=True)


async def run(settings: TestbedSettings, arguments: list[str]) -> int:
    just_one = not arguments and any(os.getenv(f"MIDPLAN_{name}") for name in EXPERIMENT_VARIABLES)
    async with AsyncExitStack() as stack:
        name, notice = "local", "make e2e: on the local cluster, as MIDPLAN_CLUSTER asks."
        if settings.cluster != "local":
            try:
                await stack.enter_async_context(open_kind(settings, say))
            except KindUnusable as error:
                if settings.cluster:
                    raise
                notice = f"make e2e: on the local cluster and NOT on kind, because {error.reason}"
            else:
                name, notice = "kind", "make e2e: on kind."
        os.environ["MIDPLAN_CLUSTER"] = name
        say(notice)
        limit = f"--timeout={600 * settings.time_scale:.0f}"
        if just_one:
            code = await pytest(TESTS / "e2e" / "test_chosen.py", "-rP", limit)
        else:
            code = await suite(name, [*arguments, limit])
    say(f"{notice} {'FAILED' if code else 'Passed'}.")
    return code


async def suite(cluster: str, arguments: list[str]) -> int:
    """Runs most tests in parallel, and then those that need the cluster to themselves."""
    names_tests = any(Path(word.partition("::")[0]).exists() for word in arguments)
    marked = "core and "
    if "--without-core" in arguments:
        marked = "not core and "
    elif names_tests or any(word == "--all" or word.startswith("-k") for word in arguments):
        marked = ""
    usual = [TESTS / "e2e", TESTS / "kind"] if cluster == "kind" else [TESTS / "e2e"]
    words: list[object] = [word for word in arguments if word not in ("--all", "--without-core")]
    words += ["-p", "lanes", *([] if names_tests else usual)]
    lanes = f"--numprocesses={LANES[cluster]}", "--dist=loadgroup"
    codes = [await pytest(*words, *lanes, "-m", f"{marked}not alone")]
    codes.append(await pytest(*words, "-m", f"{marked}alone"))
    return max((code for code in codes if code != NO_TESTS), default=NO_TESTS)


async def pytest(*arguments: object) -> int:
    """Runs pytest, and leaves none of its processes behind if this call is interrupted.

    The call needs no deadline, because each test has one.
    """
    stop_with_us = partial(die_with_parent, signal.SIGINT) if sys.platform == "linux" else None
    path = filter(None, [str(TESTS / "support"), os.getenv("PYTHONPATH")])
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "pytest", *map(str, arguments)),
        # The failures that tests provoke do not belong in a GitHub job's summary.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path), "GITHUB_STEP_SUMMARY": ""},
        preexec_fn=stop_with_us,
    )
    try:
        return abs(await process.wait())
    finally:
        if process.returncode is None:
            descendants = psutil.Process().children(recursive=True)
            with suppress(ProcessLookupError, TimeoutError):
                process.send_signal(signal.SIGINT)
                await asyncio.wait_for(process.wait(), 30)
            # A process that survived could inject a fault after the clean-up.
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()


def main() -> int:
    configure_logs(logging.WARNING)
    try:
        settings = TestbedSettings.load()
        Experiment(Reference(), settings.fault, settings.at)
        if "-m" in sys.argv:
            raise UsageError("make e2e uses -m itself. Choose tests with -k, or by their paths")
        with sigterm_as_interrupt():
            return asyncio.run(run(settings, sys.argv[1:]))
    except MidplanError as error:
        print(f"midplan: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | KindUnusable) else 1
    except KeyboardInterrupt:
        say("make e2e: interrupted.")
        return 130


if __name__ == "__main__":
    sys.exit(main())
