import random

import pytest
import yaml
from pydantic import ValidationError

from midplan.base import durations as base
from midplan.link import Policy, durations


@pytest.mark.parametrize(
    ("name", "waits", "pings", "hardened"),
    [
        ("incident", True, False, False),
        ("fail-fast", False, False, False),
        ("keepalive", False, True, False),
        ("hardened", False, True, True),
    ],
)
def test_each_preset_adds_one_step_for_every_service(name, waits, pings, hardened):
    policy = Policy.preset(name.upper())
    (entry,) = policy.service_config["methodConfig"]
    assert (policy.name, entry["name"], entry["waitForReady"]) == (name, [{}], waits)
    assert ("retryPolicy" not in entry) is hardened
    assert bool(policy.keepalive) is pings
    assert policy.deadline_for("Anything") == (3600 if hardened else None)
    assert policy.pod_watch is hardened
    assert Policy.model_validate(yaml.safe_load(policy.to_yaml())) == policy


def test_changes_to_a_preset_are_validated_and_do_not_leak():
    assert Policy.preset("hardened", default_deadline="1m30s").deadline_for("Plan") == 90
    with pytest.raises(ValidationError, match="deadlnes"):
        Policy.preset("hardened", deadlnes={})
    Policy.preset("hardened").service_config["methodConfig"].clear()
    assert Policy.preset("hardened").service_config["methodConfig"]


@pytest.mark.parametrize(
    ("name", "hint"), [("hardend", r"Did you mean hardened\?"), ("", "Choose from: incident, ")]
)
def test_an_unknown_preset_gets_a_suggestion(name, hint):
    with pytest.raises(ValueError, match=hint):
        Policy.preset(name)


def test_the_link_reads_and_writes_durations_as_the_rest_of_midplan_does():
    rng = random.Random(1)
    for _ in range(500):
        seconds = round(10 ** rng.uniform(-3, 9), 3)
        text = durations.format_duration(seconds)
        assert durations.parse_duration(text) == pytest.approx(seconds, abs=1e-4)
        if seconds < 1e6:
            assert text == base.format_duration(seconds)
    for text in ("1.5h", "90m", "0.25s", "1s1h", "1m1ms", "007s"):
        assert durations.parse_duration(text) == pytest.approx(base.parse_duration(text))
    for text in ("", "1", "1d", "-1s", ".5s", "1s ", "1s\n", "9" * 40 + "s"):
        with pytest.raises(ValueError, match="is not a duration"):
            durations.parse_duration(text)
