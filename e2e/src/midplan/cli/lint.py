"""`midplan lint`: what a service config or a policy file will do when the worker dies."""

from __future__ import annotations

import json
import os
import re
import sys
import textwrap
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from midplan.base.errors import UsageError, choose

# gRPC and pydantic are imported inside functions, so that other commands start quickly.
if TYPE_CHECKING:
    from midplan.lint.findings import Client, Service
    from midplan.lint.report import Report


def lint(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A gRPC service config (JSON or YAML), a Go file that holds one, or a policy "
            "file; - for standard input.",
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
            "What only the other one rejects is then a note. For a Go file the default is go.",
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
    report = _lint_file(file, named, only)
    typer.echo(_as_json(report) if as_json else _as_text(report))
    if report.hazards:
        raise typer.Exit(1)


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


def _lint_file(file: str, named: Service | None, client: Client | None) -> Report:
    from midplan.base.documents import read_stream, read_text
    from midplan.controller.policies import RUNNER
    from midplan.lint.findings import Client
    from midplan.lint.go_source import is_go, lint_go
    from midplan.lint.report import lint_document

    source = "stdin" if file == "-" else file
    text = read_stream(sys.stdin.buffer, source) if file == "-" else read_text(file)
    service, exhaustive = named or RUNNER, named is not None
    if is_go(text, source):
        return lint_go(text, source, service, exhaustive=exhaustive, client=client or Client.GO)
    return lint_document(text, source, service, exhaustive=exhaustive, client=client)


def _rows(report: Report) -> list[dict[str, Any]]:
    """The findings, with errors first, then what can wedge a caller, and notes last."""
    from midplan.base.documents import dotted

    return [
        {
            "severity": "hazard" if finding.hazard else "note",
            "code": finding.kind.value,
            "path": dotted(finding.path) or None,
            "line": finding.line,
            "message": finding.message,
        }
        for finding in sorted(
            report.findings, key=lambda f: (not f.hazard, not f.refuses, bool(f.path), f.line or 0)
        )
    ]


def _as_json(report: Report) -> str:
    result: dict[str, Any] = {
        "source": report.source,
        "kind": report.kind,
        "ok": not report.hazards,
        "accepted_by": report.accepted_by,
        "findings": _rows(report),
        "corrected": report.corrected,
    }
    if report.kind == "Go file":
        result["configs"] = [
            {"line": config.line, "accepted_by": config.accepted_by, "corrected": config.corrected}
            for config in report.configs
        ]
    return json.dumps(result, indent=2)


def _as_text(report: Report) -> str:
    from midplan.lint.clients import who_accepts
    from midplan.lint.findings import Client

    count = "1 hazard" if report.hazards == 1 else f"{report.hazards or 'no'} hazards"
    lines = [f"{report.source}: {count} in this {report.kind}"]
    # A policy's service config is respelt before gRPC sees it.
    if report.kind == "service config" and report.accepted_by != list(Client):
        lines.append(who_accepts(report.accepted_by or [], "it as it stands"))
    for config in report.configs:
        subject = f"the service config at line {config.line}"
        if config.accepted_by is not None:
            lines.append(who_accepts(config.accepted_by, subject))
    lines.append("")
    for row in _rows(report):
        where = ", ".join(filter(None, [row["line"] and f"line {row['line']}", row["path"]]))
        message = f"{where}: {row['message']}" if where else row["message"]
        lines += textwrap.wrap(
            "".join(c if c.isprintable() else "?" for c in message),
            width=100,
            initial_indent=f"{row['severity']:<8}",
            subsequent_indent=" " * 8,
            break_long_words=False,
            break_on_hyphens=False,
        )
    for part in (report, *report.configs):
        if part.hazards and part.corrected_text:
            where = f" for line {part.line}" if part.line else ""
            lines += ["", f"Corrected {part.kind}{where}:", part.corrected_text]
    return "\n".join(lines).rstrip()
