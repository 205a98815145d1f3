import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from midplan.controller.policies import RUNNER, resolve
from midplan.link import Policy
from midplan.lint.findings import Client, Kind, Service
from midplan.lint.grpc_go import go_accepts
from midplan.lint.hazards import lint_config, lint_policy
from midplan.lint.service_config import entry_for, grpc_accepts, repair

RETRY = {
    "maxAttempts": 4,
    "initialBackoff": "0.1s",
    "maxBackoff": "1s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE"],
}
SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)


def one(name=None, **entry):
    return {
        "methodConfig": [{"name": [name or {"service": "shop.Cart", "method": "Get"}], **entry}]
    }


def hazards(findings):
    return [finding.kind for finding in findings if finding.hazard]


@pytest.mark.parametrize(
    ("config", "kind", "accepted"),
    [
        (one(waitForReady=True), Kind.WAITS_FOR_EVER, True),
        (one({"service": "shop.Cart"}, retryPolicy=RETRY), Kind.UNSAFE_RETRY, True),
        (one(waitForRedy=False), Kind.IGNORED_KEY, True),
        (one(wait_for_ready=False), Kind.IGNORED_KEY, True),
        (one(hedgingPolicy={"maxAttempts": 2}), Kind.IGNORED_KEY, True),
        (one(Timeout="1s"), Kind.SPELLING, True),
        (one(timeout=".5s"), Kind.SPELLING, False),
        (one(timeout="100ms"), Kind.SPELLING, False),
        (one(timeout="1.0000000001s"), Kind.SPELLING, False),
        (one({"method": ""}), Kind.MATCHES_NOTHING, False),
        (one(timeout=30), Kind.INVALID, False),
        (one(waitForReady="maybe"), Kind.INVALID, False),
        (one(retryPolicy={**RETRY, "maxAttempts": 1}), Kind.SPELLING, False),
        (one(retryPolicy={**RETRY, "maxAttempts": 9}), Kind.CAPPED_ATTEMPTS, True),
        (one(retryPolicy={**RETRY, "retryableStatusCodes": [14]}), Kind.SPELLING, False),
        (one(retryPolicy={**RETRY, "retryableStatusCodes": []}), Kind.INVALID, False),
        (one(retryPolicy={**RETRY, "maxBackoff": None}), Kind.INVALID, False),
        (one({"method": "Get"}), Kind.MATCHES_NOTHING, False),
        (one({"service": "/shop.Cart/Get"}), Kind.MATCHES_NOTHING, True),
        (one({"service": RUNNER.name, "method": "plan"}), Kind.MATCHES_NOTHING, True),
        ({"methodConfig": [{"timeout": "1s"}]}, Kind.MATCHES_NOTHING, True),
        ({"methodConfig": [{"name": [{}, {}]}]}, Kind.INVALID, False),
    ],
)
def test_each_hazard_is_found_alone_and_corrected(config, kind, accepted):
    corrected, findings = lint_config(config, [RUNNER])
    assert hazards(findings) == [kind]
    assert grpc_accepts(config) is accepted
    assert grpc_accepts(corrected)
    assert not hazards(lint_config(corrected, [RUNNER])[1])


def test_respelling_keeps_the_meaning():
    assert repair(one(Timeout="1m30s"))[0] == one(timeout="90s")
    assert repair(one(timeout="100ms"))[0] == one(timeout="0.1s")


def test_a_timeout_makes_waiting_a_note():
    assert not hazards(lint_config(one(waitForReady=True, timeout="5s"))[1])


def test_exempting_apply_keeps_its_timeout_and_the_other_retries():
    config = one({"service": RUNNER.name}, timeout="9s", retryPolicy=RETRY)
    corrected, _ = lint_config(config, [RUNNER])
    assert entry_for(corrected, RUNNER.name, "Plan")["retryPolicy"] == RETRY
    assert entry_for(corrected, RUNNER.name, "Apply") == {
        "name": [{"service": RUNNER.name, "method": "Apply"}],
        "timeout": "9s",
    }


def test_a_policy_s_deadlines_bound_its_waiting():
    waiting = resolve("hardened", wait_for_ready=True)
    assert not hazards(lint_policy(waiting, RUNNER)[1])
    _, findings = lint_policy(waiting.model_copy(update={"deadlines": {"Apply": 60}}), RUNNER)
    assert hazards(findings) == [Kind.WAITS_FOR_EVER] * 2


# Values that grpcio may or may not take, for any key.
ODD = st.sampled_from(
    [
        *(None, True, "true", "", "x", [], {}, [{}], [None], [14], ["unavailable"], ["NOPE"]),
        *(-1, 0, 1, 2, 7, 4.0, 1.5, 1e-5, "4", "4.0", "0.5", 2**31, 2**32, float("nan")),
        *("0s", "-1s", "+1s", "1.s", ".01s", "1.5s", "100ms", "0.0001s", "1.0000000001s", "1S"),
        *(10.5, 0.5, 1001, "+4", "1e1", "10.5"),
    ]
)
NAMES = st.fixed_dictionaries(
    {},
    optional={
        "service": st.sampled_from([RUNNER.name, RUNNER.name, "shop.Cart", ""]),
        "method": st.sampled_from(["Plan", "Apply", "plan", ""]),
    },
)
ENTRIES = st.fixed_dictionaries(
    {"name": st.lists(NAMES, min_size=1, max_size=2)},
    optional={
        "waitForReady": st.booleans(),
        "timeout": st.just("30s"),
        "maxRequestMessageBytes": st.just(1024),
        "retryPolicy": st.just(RETRY),
    },
)


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@st.composite
def configs(draw):
    """A plausible config with up to two slips in it."""
    throttling = {"retryThrottling": st.just({"maxTokens": 10, "tokenRatio": 0.1})}
    shape = st.fixed_dictionaries(
        {"methodConfig": st.lists(ENTRIES, min_size=1, max_size=2)}, optional=throttling
    )
    config = json.loads(json.dumps(draw(shape)))
    for slip in draw(st.lists(st.sampled_from(["value", "value", "case", "drop"]), max_size=2)):
        parent, key = draw(st.sampled_from([*slots(config)] or [(config, "methodConfig")]))
        if slip == "value" or isinstance(parent, list) or key not in parent:
            parent[key] = copy.deepcopy(draw(ODD))
        elif slip == "case":
            parent[key.upper()] = parent.pop(key)
        else:
            del parent[key]
    return config


@SEEDED
@given(configs())
def test_what_lint_calls_valid_is_what_grpcio_accepts(config):
    repaired, findings = repair(config)
    assert grpc_accepts(repaired)
    kinds = {finding.kind for finding in findings}
    assert go_accepts(repaired)
    if kinds <= {Kind.CAPPED_ATTEMPTS}:
        assert grpc_accepts(config)
        assert go_accepts(config)
    # Lint is stricter only where grpcio lets a senseless number by, such as a timeout of 0s.
    lax = ("timeout", "backoffMultiplier", "maxTokens", "tokenRatio")
    if kinds == {Kind.INVALID} and not any(finding.path[-1] in lax for finding in findings):
        assert not grpc_accepts(config)


@SEEDED
@given(configs(), st.sampled_from(Client))
def test_lint_never_passes_what_the_chosen_client_rejects(config, client):
    accepts = grpc_accepts if client is Client.CORE else go_accepts
    assert accepts(config) or hazards(lint_config(config, client=client)[1])


@SEEDED
@given(configs(), st.sampled_from([RUNNER, Service("shop.Cart")]), st.booleans())
def test_a_correction_lints_clean_and_spares_its_input(config, service, exhaustive):
    before = json.dumps(config)
    corrected, _ = lint_config(config, [service], exhaustive=exhaustive)
    assert grpc_accepts(corrected)
    assert not hazards(lint_config(corrected, [service], exhaustive=exhaustive)[1])
    policy, _ = lint_policy(Policy(service_config=config), service)
    assert not hazards(lint_policy(policy, service)[1])
    assert json.dumps(config) == before


def test_an_entry_with_no_name_is_given_one_and_keeps_its_settings():
    corrected, findings = lint_config({"methodConfig": [{"timeout": "3s"}]})
    assert corrected == {"methodConfig": [{"name": [{}], "timeout": "3s"}]}
    assert hazards(findings) == [Kind.MATCHES_NOTHING]


def test_an_entry_with_no_name_does_not_displace_the_entry_for_every_call():
    named = {"name": [{}], "timeout": "9s"}
    corrected, findings = lint_config({"methodConfig": [{"timeout": "3s"}, named]})
    assert corrected == {"methodConfig": [named]}
    assert hazards(findings) == [Kind.MATCHES_NOTHING]


def test_an_entry_with_no_name_is_not_said_to_wait_or_retry():
    corrected, findings = lint_config(
        {"methodConfig": [{"waitForReady": True, "retryPolicy": RETRY}]}
    )
    assert hazards(findings) == [Kind.MATCHES_NOTHING]
    assert sum(f.message.startswith("If this entry gets that name") for f in findings) == 2
    assert not hazards(lint_config(corrected)[1])
