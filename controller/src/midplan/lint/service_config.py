"""Repairs the service config that a user wrote, so that gRPC obeys all of it."""

import json
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

import grpc
import structlog

from midplan.base.documents import Document, KeyPath, dotted
from midplan.base.errors import suggest
from midplan.lint.findings import Client, Finding, Kind, Service
from midplan.lint.spelling import respell

MAX_ATTEMPTS = 5

Config = dict[str, Any]
Name = tuple[str, str]
"""A service and a method. An empty one stands for all."""


def normalise(raw: Any, service: Service, document: Document, at: KeyPath = ()) -> Config:
    """Corrects and logs each mistake whose meaning is clear, and raises UsageError for any other.

    `raw` is the value at the path `at` in `document`.
    """
    config, findings = repair(raw, [service], exhaustive=True)
    config, rejected = without_rejected(config)
    for finding in (*findings, *rejected):
        if finding.refuses:
            raise document.error((*at, *finding.path), finding.message)
    if findings:
        changes = [f"{dotted(finding.path)}: {finding.message}" for finding in findings]
        structlog.get_logger().warning(
            "service config normalised", source=document.source, changes=changes
        )
    return config


def repair(
    raw: Any, services: Sequence[Service] = (), *, exhaustive: bool = False
) -> tuple[Config, list[Finding]]:
    """A well-formed copy of `raw`, and what was wrong. `exhaustive`: there is no other service."""
    config, findings, _ = repair_and_locate(raw, services, exhaustive)
    return config, findings


def repair_and_locate(
    raw: Any, services: Sequence[Service], exhaustive: bool
) -> tuple[Config, list[Finding], list[KeyPath]]:
    """As `repair`, and also the path in `raw` of each methodConfig entry that was kept."""
    config, findings = respell(raw)
    if "methodConfig" not in config:
        return config, findings, []
    entries, taken = dict[KeyPath, Config](), set[Name]()
    findings += _name_the_nameless(config["methodConfig"])
    for index, entry in enumerate(config["methodConfig"]):
        if entry is not None:
            path = ("methodConfig", index)
            findings += _repair_attempts(entry, path)
            findings += _repair_names(entry, path, services, exhaustive, taken)
            if entry["name"]:
                entries[path] = entry
    return {**config, "methodConfig": list(entries.values())}, findings, list(entries)


def _name_the_nameless(entries: list[Config | None]) -> Iterator[Finding]:
    """Settings with no name were meant for every call, but only one entry can have that name."""
    items = [item for entry in entries if entry for item in entry.get("name", ())]
    taken = any(item is not None and _name(item) == ("", "") for item in items)
    for index, entry in enumerate(entries):
        if entry is None or entry.get("name"):
            continue
        settings = {key: value for key, value in entry.items() if key != "name"}
        fix = "Name its service, or remove it."
        if settings and not taken:
            entries[index] = {"name": [{}], **settings}
            taken = True
            fix = 'Add "name": [{}] to match every call.'
            if "retryPolicy" in entry:
                fix += " grpc-go checks the values of its retryPolicy only once it has a name."
        message = f"This entry has no name, so it matches nothing and has no effect. {fix}"
        yield Finding(Kind.MATCHES_NOTHING, ("methodConfig", index), message)


def _repair_attempts(entry: Config, path: KeyPath) -> Iterator[Finding]:
    if "retryPolicy" not in entry:
        return
    attempts, path = int(entry["retryPolicy"]["maxAttempts"]), (*path, "retryPolicy", "maxAttempts")
    if attempts == 1:
        del entry["retryPolicy"]
        yield Finding(Kind.SPELLING, path, "gRPC rejects 1. For no retry, leave retryPolicy out.")
    elif attempts > MAX_ATTEMPTS:
        entry["retryPolicy"]["maxAttempts"] = MAX_ATTEMPTS
        message = f"gRPC makes {MAX_ATTEMPTS} attempts at most, not {attempts}. Write 5 or fewer."
        yield Finding(Kind.CAPPED_ATTEMPTS, path, message)


def _repair_names(
    entry: Config, path: KeyPath, services: Sequence[Service], exhaustive: bool, taken: set[Name]
) -> Iterator[Finding]:
    written, entry["name"] = entry.get("name"), []
    for index, item in enumerate(written or ()):
        if item is None:
            continue
        where = (*path, "name", index)
        name, problem = _match(_name(item), services, exhaustive)
        if problem:
            yield Finding(Kind.MATCHES_NOTHING, where, problem)
        elif name in taken:
            yield Finding(Kind.INVALID, where, f"{label(name)} is named twice. Keep one.")
        if item == {"method": ""}:
            problem = "gRPC core rejects an empty method with no service, unlike grpc-go. Write {}."
            yield Finding(Kind.MATCHES_NOTHING, where, problem, harmless_in=Client.GO)
        if name is not None and name not in taken:
            taken.add(name)
            entry["name"].append(spell(name) if problem else item)


def _match(name: Name, services: Sequence[Service], exhaustive: bool) -> tuple[Name | None, str]:
    """The name that was meant, if that is clear, and what is wrong with the one written."""
    service, method = name
    if not service:
        return (None, f"The method {method} needs a service. Add one.") if method else (name, "")
    by_name, problem = {known.name: known for known in services}, ""
    if service not in by_name and exhaustive:
        problem = f"The entry matches nothing: there is no service {service}. "
        if len(by_name) > 1:
            return None, problem + suggest(service, by_name)
        service = services[0].name
        problem += f"Did you mean {service}?"
    elif "/" in service + method:
        return None, "The entry matches nothing. Write service and method apart, with no slash."
    methods = by_name[service].methods if service in by_name else ()
    if method and methods and method not in methods:
        problem = problem or (
            f"The entry matches nothing: {service} has no method {method}. "
            + suggest(method, methods)
        )
        close = get_close_matches(method.capitalize(), methods, n=1)
        return ((service, close[0]) if close else None), problem
    return (service, method), problem


def repair_deadlines(
    deadlines: dict[str, float], service: Service
) -> tuple[dict[str, float], list[Finding]]:
    """A policy's deadlines under the service's own spelling of each method, and what was wrong."""
    methods = {method.casefold(): method for method in service.methods or deadlines}
    repaired, guessed, findings = dict[str, float](), dict[str, float](), []
    for written, seconds in deadlines.items():
        path, method = ("deadlines", written), methods.get(written.casefold())
        if method is None:
            message = f"{service.name} has no such method. {suggest(written, service.methods)}"
            findings.append(Finding(Kind.MATCHES_NOTHING, path, message))
            if close := get_close_matches(written[:200].casefold(), methods, n=1):
                guessed.setdefault(methods[close[0]], seconds)
        elif method in repaired:
            findings.append(Finding(Kind.INVALID, path, f"{method} is given twice. Keep one."))
        else:
            repaired[method] = seconds
    return guessed | repaired, findings


def _name(item: Config) -> Name:
    return item.get("service", ""), item.get("method", "")


def spell(name: Name) -> Config:
    return {key: part for key, part in zip(("service", "method"), name, strict=True) if part}


def names(entry: Config) -> list[Name]:
    return [_name(item) for item in entry["name"]]


def label(name: Name | None) -> str:
    service, method = name or ("", "")
    return f"{service}/{method}" if method else f"every method of {service or 'every service'}"


def entry_for(config: Config, service: str, method: str) -> Config:
    """The one entry that governs a method. It inherits nothing from a wider one."""
    entries: dict[Name, Config] = {
        name: entry for entry in config.get("methodConfig", ()) for name in names(entry)
    }
    return entries.get((service, method)) or entries.get((service, "")) or entries.get(("", ""), {})


def with_wait_for_ready(config: Config, service: Service, wait: bool) -> Config:
    """Sets that one field for every method of the service."""
    entries = list(config.get("methodConfig", ()))
    if not entry_for(config, service.name, ""):
        entries.append({"name": [{"service": service.name}]})
    return {**config, "methodConfig": [{**entry, "waitForReady": wait} for entry in entries]}


def without_rejected(config: Config, client: Client | None = None) -> tuple[Config, list[Finding]]:
    """Removes each setting that grpcio rejects. `repair` does not check those for balancers."""
    rejected = [key for key, value in config.items() if not grpc_accepts({key: value})]
    message = "Python's gRPC rejects this setting, and would fail every call. Correct or remove it."
    if client is Client.GO:
        message = (
            "gRPC core rejects this setting. It is right for grpc-go only if it names a balancer "
            "that your program registers, which lint cannot tell."
        )
    kept = {key: value for key, value in config.items() if key not in rejected}
    return kept, [Finding(Kind.INVALID, (key,), message) for key in rejected]


def grpc_accepts(config: Any) -> bool:
    """A new channel is IDLE unless grpcio rejected its config. This channel never connects."""
    options = [("grpc.service_config", json.dumps(config, default=str, skipkeys=True))]
    with grpc.insecure_channel("127.0.0.1:1", options) as channel:
        # The public ways to read the state need a running event loop, or start a thread.
        state = channel._channel.check_connectivity_state(False)  # type: ignore[attr-defined]
    return bool(state == grpc.ChannelConnectivity.IDLE.value[0])
