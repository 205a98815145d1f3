"""`midplan lint`: what a service config, a policy or Go code will do when the worker dies."""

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
    from midplan.lint.go_folder import Folder
    from midplan.lint.report import Report

_NOTHING = "no grpc-go dial, service config or WaitForReady(true)"
_LIMITS = (
    "Lint reads each Go file alone. It does not see a dial that a library makes, or a deadline "
    "that a caller or an interceptor sets. It checks a call only if it has WaitForReady(true)."
)


def lint(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A gRPC service config (JSON or YAML), a policy file, a Go file or a folder "
            "of Go; - for standard input.",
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
    """Say what a service config or a Go client will do when the worker dies, and how to fix it.

    Exits 0 if it finds no hazard, 1 if it finds one, and 2 on input that cannot be read.
    """
    # gRPC reads this on import. It would log a rejection that the report already explains.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from midplan.lint.findings import Client

    named = _service(service, method or [])
    only = None if client is None else Client(choose("client", client, Client))
    # Path.is_dir would raise on a name that is too long.
    if file != "-" and os.path.isdir(file):  # noqa: PTH112
        folder = _lint_folder(file, named, only)
        reports = folder.reports
        typer.echo(_folder_as_json(folder) if as_json else _folder_as_text(folder))
    else:
        reports = [_lint_file(file, named, only)]
        typer.echo(_as_json(reports[0]) if as_json else _as_text(reports[0]))
    if any(report.hazards for report in reports):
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
    if not is_go(text, source):
        return lint_document(text, source, service, exhaustive=exhaustive, client=client)
    report = lint_go(text, source, service, exhaustive=exhaustive, client=client or Client.GO)
    if not report.findings and not report.configs:
        raise UsageError(f"{source} has {_NOTHING}. Lint the file that dials, or its whole folder")
    return report


def _lint_folder(path: str, named: Service | None, client: Client | None) -> Folder:
    from midplan.controller.policies import RUNNER
    from midplan.lint.findings import Client
    from midplan.lint.go_folder import lint_folder

    service, exhaustive = named or RUNNER, named is not None
    folder = lint_folder(path, service, exhaustive=exhaustive, client=client or Client.GO)
    if not folder.reports:
        raise UsageError(
            f"{path} has {_NOTHING} that lint can see. {folder.coverage()} "
            "To lint a config, a policy or something that was skipped, give its own path"
        )
    return folder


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
        result |= _go_keys([report])
    return json.dumps(result, indent=2)


def _folder_as_json(folder: Folder) -> str:
    reports = folder.reports
    result = {
        "source": folder.source,
        "kind": "Go folder",
        "ok": not any(report.hazards for report in reports),
        "accepted_by": None,
        "findings": [{"file": report.source, **row} for report in reports for row in _rows(report)],
        "corrected": None,
        **_go_keys(reports),
        "read": folder.read,
        "skipped": dict(sorted(folder.skipped.items())),
    }
    return json.dumps(result, indent=2)


def _go_keys(reports: list[Report]) -> dict[str, Any]:
    configs = [
        {"file": c.source, "line": c.line, "accepted_by": c.accepted_by, "corrected": c.corrected}
        for report in reports
        for c in report.configs
    ]
    return {
        "configs": configs,
        "dials": [{"file": r.source, "line": line} for r in reports for line in r.dials],
        "unseen": sum(report.unseen for report in reports),
    }


def _as_text(report: Report) -> str:
    from midplan.lint.go_folder import counted

    if report.kind == "Go file":
        lines = [_go_headline(report.source, [report]), *_body(report), "", *_wrap(_LIMITS)]
    else:
        count = counted(report.hazards, "hazard") if report.hazards else "no hazards"
        lines = [f"{report.source}: {count} in this {report.kind}", *_body(report)]
    return "\n".join(lines).rstrip()


def _folder_as_text(folder: Folder) -> str:
    lines = []
    for report in folder.reports:
        lines += [_go_headline(report.source, [report]), *_body(report), ""]
    lines += [_go_headline(folder.source, folder.reports), *_wrap(f"{folder.coverage()} {_LIMITS}")]
    return "\n".join(lines)


def _go_headline(source: str, reports: list[Report]) -> str:
    """Lint never understands the whole of a Go program, so this says only what it found."""
    from midplan.lint.go_folder import counted

    dials = counted(sum(len(report.dials) for report in reports), "dial")
    hazards = counted(sum(report.hazards for report in reports), "hazard")
    headline = f"{_printable(source)}: found {dials} and {hazards}"
    if unseen := sum(report.unseen for report in reports):
        return f"{headline}, but could not check {counted(unseen, 'thing')}"
    return headline


def _body(report: Report) -> list[str]:
    from midplan.lint.clients import who_accepts
    from midplan.lint.findings import Client, Kind

    lines = []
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
        lines += _wrap(message, row["code"] if row["code"] == Kind.UNSEEN else row["severity"])
    for part in (report, *report.configs):
        if part.hazards and part.corrected_text:
            where = f" for line {part.line}" if part.line else ""
            lines += ["", f"Corrected {part.kind}{where}:", part.corrected_text]
    return lines


def _wrap(message: str, label: str = "") -> list[str]:
    indent = 8 if label else 0
    return textwrap.wrap(
        _printable(message),
        width=100,
        initial_indent=label.ljust(indent),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in text)
