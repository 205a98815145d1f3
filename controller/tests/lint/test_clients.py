"""What each client says to a value, and what lint makes of that.

The answers of grpc-go are those of its version 1.83.1, given each config through grpc.NewClient.
The answers of gRPC core are checked against the installed grpcio on every run.
"""

import json
import socket

import grpc
import pytest

from midplan.lint.clients import accepted_by
from midplan.lint.findings import Client, Kind
from midplan.lint.hazards import lint_config

BOTH, CORE, GO, NEITHER = [Client.CORE, Client.GO], [Client.CORE], [Client.GO], []
SENTENCES = {
    Client.CORE: "grpc-go rejects what is written, but gRPC core (Python, C++) accepts it.",
    Client.GO: "gRPC core (Python, C++) rejects what is written, but grpc-go accepts it.",
}


def entry(**fields):
    return {"methodConfig": [{"name": [{"service": "shop.Cart", "method": "Get"}], **fields}]}


def retry(**fields):
    policy = {
        "maxAttempts": 4,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
    return entry(retryPolicy=policy | fields)


def throttle(**fields):
    return {"methodConfig": [], "retryThrottling": {"maxTokens": 10, "tokenRatio": 0.1} | fields}


# A config, who accepts it, its one hazard, and its correction.
MENDED = [
    (retry(maxAttempts="4"), CORE, Kind.SPELLING, retry()),
    (retry(maxAttempts="+4"), CORE, Kind.SPELLING, retry()),
    (retry(backoffMultiplier="1.5"), CORE, Kind.SPELLING, retry(backoffMultiplier=1.5)),
    (entry(maxRequestMessageBytes="9"), CORE, Kind.SPELLING, entry(maxRequestMessageBytes=9)),
    (entry(maxResponseMessageBytes="0"), CORE, Kind.SPELLING, entry(maxResponseMessageBytes=0)),
    (throttle(maxTokens="10"), CORE, Kind.SPELLING, throttle()),
    (throttle(tokenRatio="0.1"), CORE, Kind.SPELLING, throttle()),
    (throttle(maxTokens=10.0), GO, Kind.SPELLING, throttle()),
    (throttle(maxTokens=10.5), GO, Kind.CLIENTS_DIFFER, throttle(maxTokens=11)),
    (throttle(maxTokens=0.001), GO, Kind.CLIENTS_DIFFER, throttle(maxTokens=1)),
    (retry(maxBackoff="0.0001s"), GO, Kind.CLIENTS_DIFFER, retry(maxBackoff="0.002s")),
    (
        entry(maxRequestMessageBytes=2**32),
        GO,
        Kind.CLIENTS_DIFFER,
        entry(maxRequestMessageBytes=2**32 - 1),
    ),
    (entry(timeout=".5s"), GO, Kind.SPELLING, entry(timeout="0.5s")),
    (entry(timeout="1.s"), GO, Kind.SPELLING, entry(timeout="1s")),
    (retry(retryableStatusCodes=[14]), GO, Kind.SPELLING, retry()),
    ({"loadBalancingConfig": None}, GO, Kind.SPELLING, {}),
    (retry(maxAttempts=4.0), NEITHER, Kind.SPELLING, retry()),
    (retry(retryableStatusCodes=["unavailable"]), NEITHER, Kind.SPELLING, retry()),
    (entry(timeout="100ms"), NEITHER, Kind.SPELLING, entry(timeout="0.1s")),
    (entry(waitForReady="false"), NEITHER, Kind.SPELLING, entry(waitForReady=False)),
    (throttle(maxTokens="10.5"), NEITHER, Kind.CLIENTS_DIFFER, throttle(maxTokens=11)),
]
# A config that is wrong whoever reads it, and who accepts it all the same.
INVALID = [
    (throttle(maxTokens=1001), CORE),
    ({"retryThrottling": {"maxTokens": 1001, "tokenRatio": 1}}, BOTH),
    (throttle(maxTokens=0), NEITHER),
    (throttle(tokenRatio=0.0001), GO),
    (throttle(tokenRatio=0), NEITHER),
    (entry(timeout="0s"), BOTH),
    (entry(timeout="-1s"), GO),
    (entry(timeout="--1s"), GO),
    (entry(timeout="1 s"), CORE),
    (entry(timeout="315576000001s"), NEITHER),
    (entry(maxRequestMessageBytes=-1), GO),
    (entry(maxRequestMessageBytes=2**63), NEITHER),
    (retry(maxAttempts=2.5), NEITHER),
    (retry(maxBackoff="0s"), NEITHER),
    (retry(backoffMultiplier=0), NEITHER),
    (retry(backoffMultiplier="inf"), CORE),
    (retry(retryableStatusCodes=[17]), NEITHER),
    (retry(retryableStatusCodes=["CANCELED"]), NEITHER),
    ({"methodConfig": None}, GO),
    ({"methodConfig": [None]}, GO),
]
RIGHT = [
    retry(backoffMultiplier=1e22),
    throttle(maxTokens=1000, tokenRatio=1001),
    entry(timeout="315576000000s"),
    entry(timeout="+1s"),
    entry(timeout=None),
    {"loadBalancingConfig": [{"mine": {}}, {"round_robin": {}}]},
]
# Faults that are not in one value.
OTHERS = [
    (retry(backoffMultiplier=0.0001), BOTH),
    (entry(Timeout=3), CORE),
    ({"other": float("nan")}, NEITHER),
    (retry(maxAttempts=1), NEITHER),
    (retry(maxBackoff=None), NEITHER),
    ({"methodConfig": [{"retryPolicy": {}}]}, GO),
    ({"methodConfig": [{"retryPolicy": {"maxBackoff": None}}]}, NEITHER),
    ({"methodConfig": [{"name": [{"method": ""}]}]}, GO),
    ({"methodConfig": [{"name": [{"method": "Get"}]}]}, NEITHER),
    ({"methodConfig": [{"name": [{}]}, {"name": [{"service": ""}]}]}, NEITHER),
    ({"loadBalancingPolicy": "best"}, GO),
    ({"loadBalancingConfig": []}, NEITHER),
    ({"loadBalancingConfig": [{"weighted_round_robin": {}}]}, CORE),
]


def hazards(config, client=None):
    return [finding for finding in lint_config(config, client=client)[1] if finding.hazard]


@pytest.mark.parametrize(("config", "accepting", "kind", "corrected"), MENDED)
def test_a_clear_value_is_mended_and_the_clients_named(config, accepting, kind, corrected):
    assert accepted_by(config) == accepting
    (hazard,) = hazards(config)
    assert hazard.kind is kind
    assert (SENTENCES[accepting[0]] if accepting else "both reject") in hazard.message
    assert [client for client in Client if not hazards(config, client)] == accepting
    assert lint_config(config)[0] == corrected
    assert accepted_by(lint_config(config)[0]) == BOTH


@pytest.mark.parametrize(("config", "accepting"), INVALID)
def test_a_senseless_value_is_a_hazard_even_for_a_client_that_accepts_it(config, accepting):
    assert accepted_by(config) == accepting
    both = "both accept" if accepting else "both reject"
    for client in (None, *Client):
        (hazard,) = hazards(config, client)
        assert hazard.kind is Kind.INVALID
        assert (SENTENCES[accepting[0]] if len(accepting) == 1 else both) in hazard.message


@pytest.mark.parametrize("config", RIGHT)
def test_an_unusual_value_that_both_clients_obey_passes(config):
    assert accepted_by(config) == BOTH
    assert not hazards(config)


@pytest.mark.parametrize(("config", "accepting"), OTHERS)
def test_who_accepts_a_whole_config(config, accepting):
    assert accepted_by(config) == accepting


def test_a_key_in_go_s_letter_case_is_a_hazard_unless_go_alone_reads_it():
    assert [client for client in (None, *Client) if not hazards(entry(Timeout="1s"), client)] == GO


@pytest.mark.parametrize(
    ("key", "value", "phrase"),
    [
        ("loadBalancingConfig", [{"weighted_round_robin": {}}], "grpc-go may reject"),
        ("loadBalancingPolicy", "grpclb", "grpc-go uses pick_first"),
        ("connectionScaling", {}, "grpc-go ignores"),
    ],
)
def test_a_setting_that_grpc_go_may_lack_gets_a_note(key, value, phrase):
    (note,) = (finding for finding in lint_config({key: value})[1] if finding.path == (key,))
    assert not note.hazard
    assert phrase in note.message


async def codes_from_a_closed_port(config, deadline):
    options = [("grpc.service_config", json.dumps(config)), ("grpc.enable_http_proxy", 0)]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        async with grpc.aio.insecure_channel(address, options) as channel:
            get = channel.unary_unary("/shop.Cart/Get")
            calls = [get(b"", timeout=deadline) for _ in range(50)]
            return {(await call.code()).name for call in calls}


@pytest.mark.parametrize(
    "config",
    [
        retry(initialBackoff="0.001s"),
        retry(maxBackoff="0.0019s"),
        retry(initialBackoff="0.005s", backoffMultiplier=0.65),
    ],
)
async def test_a_back_off_under_2_ms_loses_the_retry_in_core_and_is_a_hazard(config):
    assert accepted_by(config) == BOTH
    assert "DEADLINE_EXCEEDED" in await codes_from_a_closed_port(config, 1)
    assert [hazard.kind for hazard in hazards(config)] == [Kind.CLIENTS_DIFFER]
    assert not hazards(config, Client.GO)
    corrected, _ = lint_config(config)
    assert not hazards(corrected)
    assert await codes_from_a_closed_port(corrected, 60) == {"UNAVAILABLE"}
