import re

import grpc
import pytest

from midplan.base.errors import UsageError
from midplan.proto.v1.runner_pb2 import DESCRIPTOR
from midplan.runner.chaos import METHODS, START, STATUS_CODES, Rule, parse_chaos


@pytest.mark.parametrize(
    ("text", "rules"),
    [
        (" ", []),
        ("Plan:exit", [Rule("Plan", "exit")]),
        ("Plan:exit@2s", [Rule("Plan", "exit", 2)]),
        ("init:UNAVAILABLE*2", [Rule("Init", "unavailable", count=2)]),
        ("FORCEUNLOCK:Delay@1M30S*3", [Rule("ForceUnlock", "delay", 90, 3)]),
        ("Start:delay@5s, Apply:pause", [Rule("Start", "delay", 5), Rule("Apply", "pause")]),
    ],
)
def test_rules_are_read_in_any_letter_case(text, rules):
    assert list(parse_chaos(text)) == rules


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("Plan", "METHOD:ACTION[@DURATION][*COUNT]"),
        ("Plan:hang,", "METHOD:ACTION[@DURATION][*COUNT]"),
        ("Plan:exit*2@1s", "METHOD:ACTION[@DURATION][*COUNT]"),
        ("Paln:hang", "Did you mean Plan?"),
        ("Plan:unavailble", "Did you mean unavailable?"),
        ("Plan:ok", "unknown action"),
        ("Plan:delay", "needs a duration"),
        ("Plan:delay@2", "not a duration"),
        ("Plan:hang@2s", "takes no duration"),
        ("Plan:hang*0", "whole number"),
        ("Plan:hang*", "whole number"),
        ("Start:exit", "Start takes only a delay"),
    ],
)
def test_a_bad_rule_gets_advice(text, advice):
    with pytest.raises(UsageError, match=re.escape(advice)):
        parse_chaos(text)


def test_the_vocabulary_matches_the_service_and_grpc():
    assert set(METHODS) == {START, *DESCRIPTOR.services_by_name["Runner"].methods_by_name}
    assert {"ok", *STATUS_CODES} == {code.name.lower() for code in grpc.StatusCode}
