from types import SimpleNamespace

import pytest

from midplan.controller.terraform.apply import report_unanswered
from midplan.controller.terraform.fencing import Proof
from midplan.controller.terraform.ledger import Ledger


@pytest.mark.parametrize(
    ("fields", "exit_code", "reason"),
    [
        ({}, 137, "ApplyInterrupted"),
        ({"lease_seconds": 300}, 3, "StateLost"),
        ({"lease_seconds": 300, "unsaved": "too large"}, None, "StateLost"),
        ({"lease_seconds": 300, "unsaved": "too large"}, 137, "StateLost"),
        ({"lease_seconds": 300, "unsaved": "too large"}, 0, "ApplyInterrupted"),
        ({"unsaved": "too large"}, 0, "StateLost"),  # an older runner always exits with 0
    ],
)
def test_state_is_lost_if_it_was_unsaved_when_its_runner_ended(
    terraform, record, fields, exit_code, reason
):
    ledger, parts = Ledger(None, terraform()), SimpleNamespace(event=lambda *_, **__: None)
    report_unanswered(parts, ledger, record("Apply", **fields), Proof("it ended", None, exit_code))
    assert ledger.status.condition("Apply").reason == reason
    assert bool(ledger.status.lost_state) == (reason == "StateLost")
