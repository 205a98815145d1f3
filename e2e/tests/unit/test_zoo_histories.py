"""Judges the zoo's recorded histories, with no cluster. `make zoo` records them afresh."""

import gzip

import pytest
from zoo_truths import EVIDENCE, RECORDED, TRUTHS, by_cell, wrong_verdicts

from midplan.testbed import check
from midplan.testbed.report import load, to_html, to_json
from midplan.testbed.verdict.judge import judge


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    path = tmp_path_factory.mktemp("zoo") / "zoo.json"
    path.write_bytes(gzip.decompress(RECORDED.read_bytes()))
    outcomes = load(path)
    assert not any(each.judged_earlier for each in outcomes)
    return by_cell(outcomes)


@pytest.mark.parametrize("name", TRUTHS)
def test_every_history_gets_the_true_verdict(zoo, name):
    assert not wrong_verdicts(zoo, name), wrong_verdicts(zoo, name)


@pytest.mark.parametrize(("name", "fault", "at", "words"), EVIDENCE)
def test_the_report_gives_the_evidence(zoo, name, fault, at, words):
    assert words in str(zoo[name, fault, at])


@pytest.mark.parametrize(
    ("checker", "name"),
    [("work", "drops-a-shard"), ("end_state", "leaks"), ("progress", "correct")],
)
def test_a_verdict_is_wrong_without_its_checker(zoo, monkeypatch, checker, name):
    others = tuple(each for each in check.CHECKERS if not each.__module__.endswith(checker))
    monkeypatch.setattr(check, "CHECKERS", others)
    outcome = zoo[name, "kill", "busy"]
    assert judge(outcome.history, outcome.compared_with).verdict != outcome.verdict


def test_the_histories_load_back_equal_and_render(zoo, tmp_path):
    outcomes = list(zoo.values())
    (path := tmp_path / "again.json").write_text(to_json(outcomes))
    assert load(path) == outcomes
    assert to_html(outcomes).count('<section id="run-') == len(outcomes)
