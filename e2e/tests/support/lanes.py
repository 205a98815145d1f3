"""A pytest plugin that shares the tests among processes, so that all finish at about one time.

Each process is a lane. The tests are cut into pieces that must stay together, and the longest piece
goes next to the lane that has least. `--store-durations` measures them anew.
"""

import json
import os
from collections import Counter, defaultdict
from pathlib import Path

import pytest

DURATIONS = Path(__file__).parents[1] / "durations.json"
"""The seconds that each test took on each cluster, if that was at least one."""
QUICK = 0.1
_NO_CLUSTER = ("controller/", "runner/", "e2e/tests/unit/")
_measured = Counter()


def pytest_addoption(parser):
    parser.addoption("--store-durations", action="store_true", help=f"Update {DURATIONS.name}.")
    parser.addoption("--record-zoo", action="store_true", help="Save the zoo's histories.")


def piece_of(item, cluster):
    if item.nodeid.startswith(_NO_CLUSTER):
        return "unit"  # They keep a core busy, which leaves one for the lanes that mostly wait.
    if cluster == "kind" and item.get_closest_marker("spare_node"):
        return "spare node"
    if item.get_closest_marker("heavy"):
        return "heavy"
    return item.nodeid.partition("::")[0]  # A file's tests share its fixtures.


def balance(seconds, lanes):
    """Takes the length of each piece, and returns its lane."""
    loads, found = [0.0] * lanes, {}
    for piece in sorted(seconds, key=lambda piece: (-seconds[piece], piece)):
        found[piece] = loads.index(min(loads))
        loads[found[piece]] += seconds[piece]
    return found


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """This runs last, since only the tests that stay selected count."""
    yield
    if not hasattr(config, "workerinput"):
        return
    cluster = os.environ["MIDPLAN_CLUSTER"]
    known, seconds = json.loads(DURATIONS.read_text())[cluster], defaultdict(float)
    for item in items:
        seconds[piece_of(item, cluster)] += known.get(item.nodeid, QUICK)
    lanes = balance(seconds, config.workerinput["workercount"])
    for item in items:
        item.add_marker(pytest.mark.xdist_group(f"lane-{lanes[piece_of(item, cluster)]}"))


def pytest_runtest_logreport(report):
    _measured[report.nodeid.partition("@lane-")[0]] += report.duration


def pytest_unconfigure(config):
    if config.getoption("--store-durations") and not hasattr(config, "workerinput"):
        stored, cluster = json.loads(DURATIONS.read_text()), os.environ["MIDPLAN_CLUSTER"]
        tests = [each for each in (stored[cluster] | _measured).items() if _exists(each[0])]
        stored[cluster] = {name: round(seconds) for name, seconds in sorted(tests) if seconds >= 1}
        DURATIONS.write_text(json.dumps(stored, indent=0) + "\n")


def _exists(nodeid):
    path, _, name = nodeid.partition("[")[0].partition("::")
    file = DURATIONS.parents[2] / path
    return file.is_file() and f"def {name}(" in file.read_text()
