"""Asks which of gRPC's clients accept a service config, and adds their answers to findings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import yaml

from midplan.base.documents import Document
from midplan.lint.findings import Client, Finding, Kind
from midplan.lint.grpc_go import BUILT_IN_BALANCERS, go_accepts
from midplan.lint.service_config import Config, grpc_accepts

_TITLES = {Client.CORE: "gRPC core (Python, C++)", Client.GO: "grpc-go"}


def accepted_by(config: Any) -> list[Client]:
    answers = {Client.CORE: grpc_accepts(config), Client.GO: go_accepts(config)}
    return [client for client, accepts in answers.items() if accepts]


def check_exponent(document: Document) -> tuple[list[Client], list[Finding]]:
    """The clients that accept the file, and a finding if its text has an exponent in tokenRatio."""
    accepting = accepted_by(document.value)
    path = ("retryThrottling", "tokenRatio")
    text, throttling = _text_at(document, path), document.value.get(path[0])
    ratio = throttling.get(path[1]) if isinstance(throttling, dict) else None
    if not isinstance(ratio, float) or "e" not in text.lower():
        return accepting, []
    # gRPC core reads a number and its quoted form alike, so the quoted form can stand for the text.
    if not grpc_accepts({"retryThrottling": {**throttling, "tokenRatio": text}}):
        accepting = [client for client in accepting if client is not Client.CORE]
    plain = f"{Decimal(str(ratio)):f}"
    message = f"Write {plain}, not {text[:60]}. Only grpc-go reads an exponent here."
    return accepting, [Finding(Kind.SPELLING, path, message, harmless_in=Client.GO)]


def _text_at(document: Document, path: Sequence[str]) -> str:
    node = document.root
    for step in path:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        node = next((child for key, child in pairs if key.value == step), None)
    return str(node.value) if isinstance(node, yaml.ScalarNode) else ""


def who_accepts(accepting: Sequence[Client], subject: str) -> str:
    """A sentence that gives each client's answer."""
    if len(accepting) == 1:
        (rejecting,) = set(Client) - set(accepting)
        return f"{_TITLES[rejecting]} rejects {subject}, but {_TITLES[accepting[0]]} accepts it."
    return f"{' and '.join(_TITLES.values())} both {'accept' if accepting else 'reject'} {subject}."


def name_clients(findings: Iterable[Finding], client: Client | None) -> Iterator[Finding]:
    """Adds each client's answer. What does no harm in the user's `client` becomes a note."""
    for finding in findings:
        message, harmless_in = finding.message, finding.harmless_in
        if finding.sample is not None:
            accepting = accepted_by(finding.sample)
            if not finding.refuses:
                if len(accepting) == len(Client):
                    continue
                harmless_in = accepting[0] if accepting else None
            message += f" {who_accepts(accepting, 'what is written')}"
        kind = Kind.NOTE if client is not None and client == harmless_in else finding.kind
        yield replace(finding, kind=kind, message=message, sample=None, harmless_in=harmless_in)


def go_notes(config: Config) -> Iterator[Finding]:
    """Notes on the settings that only grpcio has checked, and that grpc-go may treat otherwise."""
    built_in = f"It has only {' and '.join(BUILT_IN_BALANCERS)} unless the program imports more."
    if not go_accepts({"loadBalancingConfig": config.get("loadBalancingConfig")}):
        message = f"grpc-go may reject this setting. {built_in}"
        yield Finding(Kind.NOTE, ("loadBalancingConfig",), message)
    if config.get("loadBalancingPolicy", "pick_first") not in BUILT_IN_BALANCERS:
        message = f"grpc-go uses pick_first in place of a balancer that it lacks. {built_in}"
        yield Finding(Kind.NOTE, ("loadBalancingPolicy",), message)
    if "connectionScaling" in config:
        yield Finding(Kind.NOTE, ("connectionScaling",), "grpc-go ignores this setting.")
