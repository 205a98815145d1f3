"""`make e2e`: checks the MIDPLAN_* variables, picks a cluster, and runs pytest on it."""

import os
import sys
from pathlib import Path

import pytest

from midplan.base.errors import MidplanError
from midplan.cluster.kind import kind_unavailable
from midplan.testbed.experiment import Experiment
from midplan.testbed.reference import Reference
from midplan.testbed.settings import TestbedSettings

TESTS = Path(__file__).parent / "tests" / "e2e"
NAMES_AN_EXPERIMENT = ("FAULT", "AT", "POLICY", "SERVICE_CONFIG", "WAIT_FOR_READY", "CHAOS")


def choose_cluster(wanted: str | None) -> tuple[str, str]:
    """Its name, and a line that says so."""
    if wanted == "local":
        return "local", "make e2e: on the local cluster, as MIDPLAN_CLUSTER asks."
    if not (reason := kind_unavailable()):
        return "kind", "make e2e: on kind."
    if wanted:
        raise MidplanError(f"MIDPLAN_CLUSTER=kind, but {reason}")
    return "local", f"make e2e: on the local cluster and NOT on kind, because {reason}"


def main() -> int:
    try:
        settings = TestbedSettings.load()
        Experiment(Reference(), settings.fault, settings.at)
        os.environ["MIDPLAN_CLUSTER"], notice = choose_cluster(settings.cluster)
    except MidplanError as error:
        print(f"midplan: {error}", file=sys.stderr)
        return 2
    just_one = any(os.environ.get(f"MIDPLAN_{name}") for name in NAMES_AN_EXPERIMENT)
    tests = [str(TESTS / "test_chosen.py"), "-rP"] if just_one else [str(TESTS)]
    print(notice, flush=True)
    imported_early = "-Wignore::pytest.PytestAssertRewriteWarning"  # by the checks above
    code = pytest.main([*tests, imported_early, f"--timeout={600 * settings.time_scale:.0f}"])
    print(notice)
    return code


if __name__ == "__main__":
    sys.exit(main())
