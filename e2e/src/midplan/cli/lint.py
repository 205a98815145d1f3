"""`midplan lint`: what a service config or a policy file will do when the worker dies."""

from __future__ import annotations

import json
import os
import re
import sys
import textwrap
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from midplan.base.errors import UsageError, choose

if TYPE_CHECKING:
    from midplan.base.documents import Document
    from midplan.lint.findings import Client, Finding, Service


@dataclass(frozen=True)
class _Report:
    document: Document
    kind: str
    accepted_by: list[Client]
    findings: list[Finding]
    corrected: dict[str, Any]
    corrected_text: str

    @property
    def hazards(self) -> int:
        return sum(finding.hazard for finding in self.findings)


def lint(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A gRPC service config (JSON or YAML) or a policy file; - for standard input.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    service: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The service's full name. An entry for any other is then a hazard.",
        ),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A method of that service; give it once for each. "
            "A deadline or an entry for any other is then a hazard.",
        ),
    ] = None,
    client: Annotated[
        str | None,
        typer.Option(
            metavar="core|go",
            help="The only client that will read it: gRPC core (Python, C++) or grpc-go. "
            "What only the other one rejects is then a note.",
        ),
    ] = None,
) -> None:
    """Say what a service config will do when the worker dies, and print a corrected one.

    Exits 0 with no hazard, 1 with a hazard, and 2 on input that cannot be read.
    """
    # gRPC reads this on import. It would log a rejection that the report already explains.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from midplan.lint.findings import Client

    named = _service(service, method or [])
    only = None if client is None else Client(choose("client", client, Client))
    report = _judge(_read(file), named, only)
    typer.echo(_as_json(report) if as_json else _as_text(report))
    if report.hazards:
        raise typer.Exit(1)


def _read(file: str) -> Document:
    from midplan.base.documents import parse, read_stream, read_text

    if file == "-":
        document = parse(read_stream(sys.stdin.buffer, "stdin"), "stdin")
    else:
        document = parse(read_text(file), file)
    if not isinstance(document.value, dict):
        raise UsageError(
            f"{document.source}, line 1, column 1: this is neither a service config nor a policy. "
            'Expected an object, such as {"methodConfig": [...]}'
        )
    return document


def _is_policy(document: Document) -> bool:
    from midplan.link import Policy

    keys = {str(key).casefold() for key in document.value}
    own = {str(field.alias).casefold() for field in Policy.model_fields.values()} - {"name"}
    return "methodconfig" not in keys and bool(keys & own)


def _service(name: str | None, methods: list[str]) -> Service | None:
    from midplan.controller.policies import RUNNER
    from midplan.lint.findings import Service

    if name is None:
        if methods:
            raise UsageError("--method needs --service, to say whose method it is")
        return None
    if not re.fullmatch(r"\w+(\.\w+)*", name):
        raise UsageError(f"--service takes a service's full name, such as {RUNNER.name}")
    if not all(re.fullmatch(r"\w+", method) for method in methods):
        raise UsageError("--method takes one method's name. Write --method Get --method Put")
    if name == RUNNER.name:
        return replace(RUNNER, methods=tuple(dict.fromkeys([*RUNNER.methods, *methods])))
    return Service(name, tuple(dict.fromkeys(methods)), not_idempotent=None)


def _judge(document: Document, named: Service | None, client: Client | None) -> _Report:
    from midplan.controller.policies import RUNNER
    from midplan.link import Policy
    from midplan.lint.clients import accepted_by, judge_text, name_clients
    from midplan.lint.findings import Client
    from midplan.lint.hazards import lint_config, lint_policy
    from midplan.lint.service_config import without_rejected

    service = named or RUNNER
    if not _is_policy(document):
        config, findings = lint_config(
            document.value, [service], exhaustive=named is not None, client=client
        )
        config, rejected = without_rejected(config)
        accepting, exponent = judge_text(document)
        findings = [*rejected, *name_clients(exponent, client), *findings]
        text = json.dumps(config, indent=2)
        return _Report(document, "service config", accepting, findings, config, text)
    if client is Client.GO:
        raise UsageError(f"{document.source} is a policy, which only Python reads. Drop --client")
    given = document.validate(Policy)
    policy, findings = lint_policy(given, service)
    config, rejected = without_rejected(policy.service_config)
    policy = policy.model_copy(update={"service_config": config})
    findings += [replace(finding, path=("serviceConfig", *finding.path)) for finding in rejected]
    data = policy.model_dump(mode="json", by_alias=True, exclude_none=True)
    accepting = accepted_by(given.service_config)
    return _Report(document, "policy", accepting, findings, data, policy.to_yaml().rstrip())


def _rows(report: _Report) -> list[dict[str, Any]]:
    """The findings, with errors first, then what can wedge a caller, and notes last."""
    from midplan.base.documents import dotted

    return [
        {
            "severity": "hazard" if finding.hazard else "note",
            "code": finding.kind.value,
            "path": dotted(finding.path) or None,
            "line": report.document.line(finding.path) if finding.path else None,
            "message": finding.message,
        }
        for finding in sorted(
            report.findings, key=lambda f: (not f.hazard, not f.refuses, bool(f.path))
        )
    ]


def _as_json(report: _Report) -> str:
    result = {
        "source": report.document.source,
        "kind": report.kind,
        "ok": not report.hazards,
        "accepted_by": report.accepted_by,
        "findings": _rows(report),
        "corrected": report.corrected,
    }
    return json.dumps(result, indent=2)


def _as_text(report: _Report) -> str:
    from midplan.lint.clients import who_accepts
    from midplan.lint.findings import Client

    count = f"{report.hazards or 'no'} hazard{'s' * (report.hazards != 1)}"
    lines = [f"{report.document.source}: {count} in this {report.kind}"]
    # A policy's service config is respelt before gRPC sees it.
    if report.kind != "policy" and len(report.accepted_by) < len(Client):
        lines.append(who_accepts(report.accepted_by, "it as it stands"))
    lines.append("")
    for row in _rows(report):
        where = f"line {row['line']}, {row['path']}: " if row["path"] else ""
        lines += textwrap.wrap(
            "".join(c if c.isprintable() else "?" for c in where + row["message"]),
            width=100,
            initial_indent=f"{row['severity']:<8}",
            subsequent_indent=" " * 8,
            break_long_words=False,
            break_on_hyphens=False,
        )
    if report.hazards:
        lines += ["", f"Corrected {report.kind}:", report.corrected_text]
    return "\n".join(lines).rstrip()
