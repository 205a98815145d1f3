"""What a service config, or a whole Policy, will do when the worker dies.

`lint_config` and `lint_policy` return their findings, and a corrected copy that has no hazard.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from midplan.base.documents import KeyPath
from midplan.link.policy import Keepalive, Policy
from midplan.lint.clients import go_notes, name_clients
from midplan.lint.findings import Client, Finding, Kind, Service
from midplan.lint.schema import SHORTEST_BACKOFF, milliseconds
from midplan.lint.service_config import (
    Config,
    Name,
    entry_for,
    label,
    names,
    repair_and_locate,
    repair_deadlines,
    spell,
)

_DEADLINE = 3600.0
_CALLER = "only a deadline set by the caller, which lint cannot see, ends the wait"
_KEEPALIVE = Keepalive(time=10, timeout=20)
NEEDS_KEEPALIVE = Finding(
    Kind.NOTE,
    (),
    "Silent deaths (a frozen worker, a lost node) also need keepalive, which a service config "
    "cannot set. Without it, such a call lasts until its deadline.",
)


def lint_config(
    raw: Any,
    services: Sequence[Service] = (),
    *,
    exhaustive: bool = False,
    client: Client | None = None,
) -> tuple[Config, list[Finding]]:
    """Deadlines and keepalive may be set in code, so the lack of them is only a note.

    With no `client`, the config has to work in all of them.
    """
    config, found, paths = repair_and_locate(raw, services, exhaustive)
    findings = list(name_clients([*found, *_fix_backoffs(config, paths)], client))
    for path, entry in zip(paths, config.get("methodConfig", ()), strict=True):
        findings += _fix_waiting(entry, path, bounded="timeout" in entry, limit=_CALLER)
    notes = [*go_notes(config), *_config_notes(config)]
    findings += _fix_retries(config, paths, services)
    return config, _as_written(findings) + notes


def lint_policy(policy: Policy, service: Service) -> tuple[Policy, list[Finding]]:
    """No code adds guards to a Policy, so a guard that the Policy lacks is a hazard."""
    config, found, paths = repair_and_locate(policy.service_config, [service], exhaustive=True)
    # Only grpcio ever reads a Policy.
    found = list(name_clients([*found, *_fix_backoffs(config, paths)], Client.CORE))
    deadlines, misnamed = repair_deadlines(policy.deadlines, service)
    entries = {
        method: entry_for(config, service.name, method)
        for method in service.methods or tuple(deadlines) or ("",)
    }
    unbounded = [m for m, entry in entries.items() if m not in deadlines and "timeout" not in entry]
    if policy.default_deadline:
        unbounded = []
    for path, entry in zip(paths, config.get("methodConfig", ()), strict=True):
        found += _fix_waiting(entry, path, bounded=all(entries[m] is not entry for m in unbounded))
    found = _as_written([*found, *_fix_retries(config, paths, [service])])
    findings = [replace(f, path=("serviceConfig", *f.path) if f.path else ()) for f in found]
    findings += [*misnamed, *_policy_findings(policy, unbounded)]
    if deadlines and not service.methods:
        message = (
            f"The methods of {service.name} are not known, so a deadline that is misspelt or "
            "missing cannot be found. Name each method with --method."
        )
        findings.append(Finding(Kind.NOTE, ("deadlines",), message))
    if "" in unbounded:
        _bound_every_call(config, service)
    update = {
        "service_config": config,
        "deadlines": deadlines | {method: _DEADLINE for method in unbounded if method},
        "keepalive": policy.keepalive or (_KEEPALIVE if unbounded else None),
    }
    return policy.model_copy(update=update), findings


def _as_written(findings: list[Finding]) -> list[Finding]:
    """An entry with no name does nothing yet, so what its correction would do is no hazard."""
    nameless = {finding.path for finding in findings if finding.kind is Kind.MATCHES_NOTHING}
    return [
        replace(finding, kind=Kind.NOTE, message=f"If this entry gets that name: {finding.message}")
        if finding.cause[:2] in nameless
        else finding
        for finding in findings
    ]


def _fix_waiting(
    entry: Config, path: KeyPath, *, bounded: bool, limit: str = "no deadline ends the wait"
) -> Iterator[Finding]:
    if not entry.get("waitForReady"):
        return
    if bounded:
        yield Finding(
            Kind.NOTE,
            (),
            f"With waitForReady, calls to {_scope(entry)} wait out their whole deadline when the "
            "worker dies. Without it, they would fail at once.",
            cause=(*path, "waitForReady"),
        )
        return
    entry["waitForReady"] = False
    call = "the retry of a call in flight" if "retryPolicy" in entry else "the next call"
    yield Finding(
        Kind.WAITS_FOR_EVER,
        (),
        f"Calls to {_scope(entry)} can wait for ever. When the worker dies, waitForReady parks "
        f"{call} until the worker returns, and {limit}. Set it to false.",
        cause=(*path, "waitForReady"),
    )


def _fix_backoffs(config: Config, paths: Sequence[KeyPath]) -> Iterator[Finding]:
    for path, entry in zip(paths, config.get("methodConfig", ()), strict=True):
        if not (retry := entry.get("retryPolicy")):
            continue
        shortest, last = milliseconds(SHORTEST_BACKOFF), milliseconds(retry["initialBackoff"])
        for _ in range(retry["maxAttempts"] - 2):
            last = int(last * min(1, retry["backoffMultiplier"]))
        if min(last, milliseconds(retry["maxBackoff"])) >= shortest:
            continue
        for key in "initialBackoff", "maxBackoff":
            retry[key] = max(retry[key], SHORTEST_BACKOFF, key=milliseconds)
        retry["backoffMultiplier"] = max(1, retry["backoffMultiplier"])
        yield Finding(
            Kind.CLIENTS_DIFFER,
            (*path, "retryPolicy"),
            "A back-off here can be under 2 ms. gRPC core (Python, C++) may round it to 0 and then "
            "never start the retry, so the call lasts until its deadline, if it has one. Keep "
            f'every back-off at "{SHORTEST_BACKOFF}" or more.',
            harmless_in=Client.GO,
        )


def _fix_retries(
    config: Config, paths: Sequence[KeyPath], services: Sequence[Service]
) -> Iterator[Finding]:
    for path, entry in zip(paths, list(config.get("methodConfig", ())), strict=True):
        if "retryPolicy" not in entry:
            continue
        wide = [service for service, method in names(entry) if not method]
        known = [
            service
            for service in services
            if service.methods and service.not_idempotent is not None
        ]
        unknown = [name for name in wide if name not in {service.name for service in known}]
        if any(not _has_exemption(config, service) for service in unknown):
            del entry["retryPolicy"]
            yield Finding(
                Kind.UNSAFE_RETRY,
                (),
                f"It retries {_scope(entry)}, so a method that is not idempotent can run twice "
                "while the caller sees one success. Give retryPolicy only to methods named as "
                "safe, or give each unsafe method an entry without one.",
                cause=(*path, "retryPolicy"),
            )
            continue
        for service in known:
            for method in service.not_idempotent or ():
                if entry_for(config, service.name, method) is entry and "retryPolicy" in entry:
                    scope = f"{_scope(entry)}, {method} included" if wide else _scope(entry)
                    _exempt(config, entry, (service.name, method))
                    yield Finding(
                        Kind.UNSAFE_RETRY,
                        (),
                        f"It retries {scope}. gRPC can send {method} again after the worker has "
                        f"acted on it. Give {method} an entry with no retryPolicy.",
                        cause=(*path, "retryPolicy"),
                    )


def _has_exemption(config: Config, service: str) -> bool:
    """If one method is exempt from retries, lint assumes that the author checked the others."""
    return any(
        method and service in ("", other) and "retryPolicy" not in entry
        for entry in config["methodConfig"]
        for other, method in names(entry)
    )


def _exempt(config: Config, entry: Config, name: Name) -> None:
    if names(entry) == [name]:
        del entry["retryPolicy"]
        return
    entry["name"] = [spell(other) for other in names(entry) if other != name]
    inherited = {key: value for key, value in entry.items() if key != "retryPolicy"}
    config["methodConfig"].append({**inherited, "name": [spell(name)]})


def _bound_every_call(config: Config, service: Service) -> None:
    if not entry_for(config, service.name, ""):
        config.setdefault("methodConfig", []).append({"name": [{"service": service.name}]})
    for entry in config["methodConfig"]:
        entry.setdefault("timeout", f"{_DEADLINE:g}s")


def _config_notes(config: Config) -> Iterator[Finding]:
    entries = config.get("methodConfig", ())
    unbounded = [_scope(entry) for entry in entries if "timeout" not in entry]
    if unbounded or not entries:
        yield Finding(
            Kind.NOTE,
            (),
            f"The config gives calls to {' and '.join(unbounded) or 'every method'} no timeout. "
            "Unless the caller sets a deadline, a stuck handler holds its call for ever.",
        )
    yield NEEDS_KEEPALIVE


def _policy_findings(policy: Policy, unbounded: Sequence[str]) -> Iterator[Finding]:
    methods = ", ".join(filter(None, unbounded)) or "any method"
    if unbounded:
        stuck = "a stuck handler, which still answers pings,"
        if not policy.keepalive:
            stuck = "with no keepalive either, a frozen worker, a lost node or a stuck handler"
        message = f"There is no deadline for {methods}: {stuck} makes the call wait for ever."
        yield Finding(Kind.WAITS_FOR_EVER, (), message)
    elif not policy.keepalive:
        message = "With no keepalive, a call to a frozen worker lasts until its deadline."
        yield Finding(Kind.NOTE, (), message)
    if not policy.pod_watch:
        message = "With podWatch off, a call goes on though Kubernetes knows that its pod is gone."
        yield Finding(Kind.NOTE, (), message)


def _scope(entry: Config) -> str:
    return " and ".join(map(label, names(entry)))
