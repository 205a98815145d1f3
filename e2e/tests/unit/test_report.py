"""Every form of the report but the page as a browser shows it.

The files in data/ are real runs in format version 1, which must always open. Never rewrite them.
"""

import cProfile
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from histories import DELETION, judged
from rich.console import Console

from midplan.base.errors import UsageError
from midplan.testbed.check.finding import VERDICTS
from midplan.testbed.history.entries import FaultMissed
from midplan.testbed.report import (
    load,
    overview,
    run_details,
    saved,
    table,
    to_html,
    to_json,
    to_junit,
    to_markdown,
)
from midplan.testbed.report.common import STYLES
from midplan.testbed.report.lanes import lanes
from midplan.testbed.verdict.judge import judge

DATA = Path(__file__).parent / "data"
INCIDENT = DATA / "incident-kill-plan.json"
(WEDGED,) = load(INCIDENT)
(RECOVERED,) = load(DATA / "hardened-kill-apply.json")
(SURVIVED,) = load(DATA / "hardened-blip-plan.json")
END = f"ready settled {DELETION}"
NEW = judged("kill", f"running:a busy:a hit:a running:b busy:b {END}", f"running:a busy:a {END}")
AWKWARD = "[/bold][red]<a>&\"']]>\x00\x1b[2J\ud800\uffff é"


def edited(outcome, **changes):
    return replace(outcome, history=outcome.history.model_copy(update=changes))


def missed(text="no such node", unsupported=True):
    entry = FaultMissed(text=text, unsupported=unsupported)
    return judge(edited(WEDGED, timeline=(entry,)).history)


def shown(renderable, width=80):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(renderable, crop=False)
    return console.file.getvalue()


def render_everything(outcomes):
    shown(overview(outcomes)).encode()
    to_markdown(outcomes).encode()
    for outcome in outcomes:
        shown(run_details(outcome)).encode()
    ElementTree.fromstring(to_junit(outcomes).encode())
    to_html(outcomes).encode()


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "run.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return write


def test_the_report_does_not_need_grpc():
    code = "import sys, midplan.testbed.report; print('grpc' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_every_verdict_has_a_sign_of_its_own():
    assert len({STYLES[verdict].sign for verdict in VERDICTS}) == len(VERDICTS)


def test_version_1_recordings_keep_their_verdicts():
    assert [o.verdict for o in (WEDGED, RECOVERED, SURVIVED)] == ["wedged", "recovered", "survived"]
    assert RECOVERED.detect_seconds < RECOVERED.recover_seconds


@pytest.mark.parametrize("path", sorted(DATA.glob("*.json")), ids=lambda path: path.name)
def test_what_an_earlier_release_saved_opens_whole_and_renders(path, write):
    document = json.loads(path.read_text())
    outcomes = load(path)
    for stored, outcome in zip(document.get("cells", [document]), outcomes, strict=True):
        now = outcome.to_json()
        assert (stored.pop("version"), now["version"]) == (1, 2)
        assert set(stored.pop("why")) <= set(now["why"])
        for run in stored, now:  # This is worked out from the facts, each time that they load.
            run.get("advice", {}).pop("What to fix", None)
        assert stored.items() <= now.items()
    assert load(write(to_json(outcomes).encode())) == outcomes
    render_everything(outcomes)


def test_an_old_matrix_now_says_what_could_hide_in_its_skipped_cell():
    outcomes = load(DATA / "kopf-matrix.json")
    for text in (shown(overview(outcomes), 300), to_html(outcomes), to_junit(outcomes)):
        assert "a call with no deadline" in text


def test_a_matrix_loads_back_equal_and_holds_each_unharmed_run_once(write):
    again = judge(NEW.history, NEW.compared_with)
    outcomes = [WEDGED, NEW, again, missed(), edited(SURVIVED, policy="é\x00")]
    text = to_json(outcomes)
    assert len(json.loads(text)["unharmed_runs"]) == 1
    assert load(write(text.encode())) == outcomes


def test_the_stored_verdict_is_ignored(write):
    forged = {"verdict": "stuck", "why": [], "recover_seconds": 1}
    assert load(write(json.loads(to_json([NEW], alone=True)) | forged)) == [NEW]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(write, encoding):
    assert load(write(INCIDENT.read_text().replace("\n", "\r\n").encode(encoding))) == [WEDGED]


def with_entry(kind, t=0, **data):
    entry = {"t": t, "lane": "pod", "kind": kind, "text": "", "data": data}
    return WEDGED.to_json() | {"timeline": [entry]}


REFUSED = {
    "empty": (b"", "not JSON"),
    "cut short": (INCIDENT.read_bytes()[:900], "cut short, at line"),
    "the page": (b"<!doctype html>", "not JSON"),
    "binary": (b"\x89PNG\r\n\x1a\n\xff", "not text"),
    "deep": (b"[" * 100_000, "nested too deeply"),
    "a list": ([], "not a midplan recording"),
    "a service config": ({"methodConfig": []}, "not a midplan recording"),
    "a notebook": ({"cells": [{"cell_type": "code"}]}, "cells[0]: not a midplan recording"),
    "no cells": ({"version": 1, "cells": []}, "no runs"),
    "a later matrix": ({"version": 3, "cells": []}, "version 3, and this midplan reads 1 and 2"),
    "a later format": ({"version": 2, "runs": []}, "not a midplan recording"),
    "a later cell": ({"cells": [WEDGED.to_json() | {"version": 3}]}, "cells[0]: its format is"),
    "no policy": ({"timeline": [], "target": ""}, "policy: is missing"),
    "an endless bound": (WEDGED.to_json() | {"bound": float("inf")}, "bound: inf"),
    "an unknown kind": (with_entry("exploded"), "timeline[0].kind: must be"),
    "a negative time": (with_entry("ready", t=-1), "timeline[0].t: -1 is out of"),
    "a bare pod": ({"cells": [with_entry("pod")]}, "cells[0].timeline[0].data.uid: is missing"),
    "leaks as a number": (with_entry("settled", leaks=3), "data.leaks: must be a valid list"),
    "an unharmed run that is not there": (NEW.to_json() | {"compared_with": [0]}, "lacks"),
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_wrong_file_is_refused_with_its_cause_and_a_fix(write, content, cause):
    with pytest.raises(UsageError, match=r"run\.json: .*\. (Give a file|Open it with)") as error:
        load(write(content))
    assert cause in str(error.value)


@pytest.mark.parametrize("name", ["absent.json", "."])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match="Check the path"):
        load(tmp_path / name)


def test_the_size_limit_is_stated(write, monkeypatch):
    monkeypatch.setattr(saved, "MAX_BYTES", 1 << 20)
    padded = INCIDENT.read_bytes().ljust(1 << 20)
    assert load(write(padded)) == [WEDGED]
    with pytest.raises(UsageError, match="limit of 1 MiB"):
        load(write(padded + b" "))


def damaged(value):
    """Copies of `value`, each with one part missing or of another type."""
    yield from (None, [[]], {"": {}}, AWKWARD, 10**400, float("nan"))
    if isinstance(value, dict):
        for key, item in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: bad} for bad in damaged(item))
    elif isinstance(value, list) and value:
        yield from ([bad, *value[1:]] for bad in damaged(value[0]))


@pytest.mark.parametrize(
    "kind", ["pod", "status", "event", "lock", "call", "metrics", "visit", "finished"]
)
def test_damaged_data_is_refused_or_else_renders(write, kind):
    run = RECOVERED.to_json()
    entries = {entry["kind"]: entry for entry in run["timeline"] if all(entry["data"].values())}
    entries = {entry["kind"]: entry for entry in run["timeline"]} | entries
    accepted = []
    for data in damaged(entries[kind]["data"]):
        timeline = (entries | {kind: entries[kind] | {"data": data}}).values()
        try:
            accepted += load(write(run | {"timeline": sorted(timeline, key=lambda e: e["t"])}))
        except UsageError:
            continue
    render_everything(accepted)


@pytest.mark.parametrize("outcomes", [[], [missed()], [edited(WEDGED, timeline=())]])
def test_little_or_nothing_still_renders(outcomes):
    render_everything(outcomes)


def test_junit_has_passes_failures_and_skips():
    outcomes = [RECOVERED, WEDGED, missed(), missed(unsupported=False)]
    suite = ElementTree.fromstring(to_junit(outcomes))[0]
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["4", "2", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "failure", "skipped", "failure"]
    assert suite[1].get("name") == "incident + kill at plan"
    assert WEDGED.history.replay in suite[1].find("failure").text


def to_terminal(outcomes):
    return shown(overview(outcomes))


@pytest.mark.parametrize("render", [to_json, to_html, to_junit, to_terminal])
def test_ten_times_the_cells_take_no_more_than_ten_times_the_function_calls(render):
    def calls(size):
        with cProfile.Profile() as profile:
            render([RECOVERED, WEDGED] * size)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(100) <= 10 * calls(10)


def test_junit_passes_a_wedge_that_was_expected():
    assert "<failure" not in to_junit([edited(WEDGED, expected=("wedged",))])


def test_junit_is_valid_whatever_the_text():
    everything = "".join(map(chr, [*range(0x100), 0xD800, 0xFFFE, 0xFFFF, 0x1F4A5]))
    outcome = edited(missed(everything, unsupported=False), policy=AWKWARD)
    case = ElementTree.fromstring(to_junit([outcome]).encode())[0][0]
    assert case.get("name").startswith("[/bold][red]<a>&\"']]>")


def test_the_table_fits_80_columns_with_four_policies():
    slow = replace(RECOVERED, verdict="inconclusive", detect_seconds=99.94, recover_seconds=119.7)
    outcomes = [
        replace(slow, history=edited(slow, policy=policy, fault="controller-kill").history)
        for policy in ("incident", "fail-fast", "keepalive", "hardened")
    ]
    head, _, verdicts, times, *_ = shown(table(outcomes)).splitlines()
    assert head.split()[-4:] == ["incident", "fail-fast", "keepalive", "hardened"]
    assert verdicts.split() == ["controller-kill", *["?", "inconclusive"] * 4]
    assert times.count("99.9s / 120s") == 4


def test_the_table_has_a_part_for_each_point_and_hides_no_repeat():
    text = shown(table([WEDGED, RECOVERED, SURVIVED, WEDGED]))
    assert (text.count("fault at plan"), text.count("fault at apply")) == (1, 1)
    assert text.count("wedged") == 2


def test_recorded_text_is_neither_markup_nor_an_escape_sequence():
    outcome = edited(missed(AWKWARD), policy=AWKWARD, replay=AWKWARD, not_checked=(AWKWARD,))
    both = [outcome, edited(SURVIVED, fault="kill")]
    for text, times in [(shown(table(both), 200), 1), (shown(run_details(outcome), 200), 5)]:
        assert text.count("[/bold][red]<a>") == times
        assert "\x1b" not in text


def test_recorded_text_is_not_markdown():
    hostile = "![a](http://a) <img> `a` *a* @someone #1 a|b\n# heading"
    text = to_markdown([edited(WEDGED, policy=hostile, replay=f"```\n{hostile}")])
    prose = re.sub(r"\\.|<br>|<!-- -->|\n    .*", "", text)
    assert not re.search(r"[\[<`@|]|\n# ", prose)


def test_faults_that_can_never_apply_are_one_line_and_no_rows():
    def skipped(fault, at):
        outcome = missed(f"{fault} works only through our runner")
        return judge(edited(outcome, fault=fault, at=at).history)

    cells = [skipped(fault, at) for fault in ("blip", "slow-start") for at in ("plan", "apply")]
    text = shown(overview([SURVIVED, *cells[2:], edited(cells[0], at="init")]), 300)
    assert "slow-start, blip: each works only through our runner" in text
    assert (text.count("slow-start"), text.count("fault at")) == (2, 1)


def test_a_long_replay_command_stays_on_one_line():
    replay = "midplan run" + " --fault kill" * 10
    assert f"Replay: {replay}\n" in shown(run_details(edited(WEDGED, replay=replay)))


def test_an_expected_verdict_is_told_of_where_it_decides_the_exit_status():
    wedged, recovered = (edited(each, expected=("wedged",)) for each in (WEDGED, RECOVERED))
    assert "Expected: wedged." in shown(run_details(recovered))
    assert "Expected" not in shown(run_details(wedged))
    assert "1 went wrong just as expected" in shown(overview([wedged, SURVIVED]), 200)
    assert "as expected" not in shown(overview([RECOVERED, SURVIVED]), 200)


def test_the_story_of_a_wedge():
    text = " ".join(shown(run_details(edited(WEDGED, not_checked=("the lock",)))).split())
    told = [
        "+0.00s fault kill injected",
        "exited 137",
        "+0.37s call Plan, channel TRANSIENT_FAILURE",
        "the bound has passed",
        "longest running 18s",
        "wedged",
        "nudge was absorbed",
        "bound 12s",
        "Not checked: the lock",
        "midplan run --policy incident --fault kill --at plan",
    ]
    places = [text.index(phrase) for phrase in told]
    assert places == sorted(places)


def test_the_story_of_a_recovery_is_short():
    text = shown(run_details(RECOVERED), 200)
    assert len(text.splitlines()) < 25 < len(RECOVERED.history.timeline)
    assert all(phrase in text for phrase in ("Lost the runner", "requeued", "free", "Ready in"))


def test_a_call_bar_ends_when_the_call_fails_and_otherwise_never():
    def last_call_before_the_fault(outcome):
        bars = lanes(outcome.history)["Channel and calls"][0].bars
        return [bar for bar in bars if bar.start <= outcome.entries("injected")[0].t][-1]

    assert last_call_before_the_fault(WEDGED).end is None
    assert last_call_before_the_fault(RECOVERED).end == RECOVERED.entries("failed")[0].t


def test_lanes_that_a_target_does_not_report_are_left_out():
    outside = tuple(WEDGED.entries("pod", "injected", "landed", "nudged", "finished"))
    assert list(lanes(edited(WEDGED, timeline=outside).history)) == ["Fault", "Pod"]
