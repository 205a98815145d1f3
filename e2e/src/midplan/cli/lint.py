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

from midplan.base.errors import UsageError

if TYPE_CHECKING:
    from midplan.base.documents import Document
    from midplan.link.findings import Finding


@dataclass(frozen=True)
class _Report:
    document: Document
    kind: str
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
) -> None:
    """Say what a service config will do when the worker dies, and print a corrected one.

    Exits 0 with no hazard, 1 with a hazard, and 2 on input that cannot be read.
    """
    # gRPC reads this on import. It would log a rejection that the report already explains.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    report = _judge(_read(file), service)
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


def _judge(document: Document, service_name: str | None) -> _Report:
    from midplan.controller.policies import RUNNER
    from midplan.link import Policy
    from midplan.link.findings import Service
    from midplan.link.lint import lint_config, lint_policy
    from midplan.link.service_config import without_rejected

    named = service_name is not None
    if named and not re.fullmatch(r"\w+(\.\w+)*", service_name or ""):
        raise UsageError(f"--service takes a service's full name, such as {RUNNER.name}")
    service = Service(service_name) if service_name and service_name != RUNNER.name else RUNNER
    if not _is_policy(document):
        config, findings = lint_config(document.value, [service], exhaustive=named)
        config, rejected = without_rejected(config)
        text = json.dumps(config, indent=2)
        return _Report(document, "service config", rejected + findings, config, text)
    policy, findings = lint_policy(document.validate(Policy), service)
    config, rejected = without_rejected(policy.service_config)
    policy = policy.model_copy(update={"service_config": config})
    findings += [replace(finding, path=("serviceConfig", *finding.path)) for finding in rejected]
    data = policy.model_dump(mode="json", by_alias=True, exclude_none=True)
    return _Report(document, "policy", findings, data, policy.to_yaml().rstrip())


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
        "findings": _rows(report),
        "corrected": report.corrected,
    }
    return json.dumps(result, indent=2)


def _as_text(report: _Report) -> str:
    count = f"{report.hazards or 'no'} hazard{'s' * (report.hazards != 1)}"
    lines = [f"{report.document.source}: {count} in this {report.kind}", ""]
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
