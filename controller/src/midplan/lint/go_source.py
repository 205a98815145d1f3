"""Lints a Go file: its service configs, at the file's own lines, and its dials and calls."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tree_sitter import Node

from midplan.base.documents import KeyPath, ParseError, parse
from midplan.base.errors import UsageError
from midplan.lint.findings import Client, Finding, Kind, Service
from midplan.lint.go_calls import check_waiting
from midplan.lint.go_dials import check_dials, find_dials
from midplan.lint.go_file import GoFile, arguments, called, line_of, source_of
from midplan.lint.go_strings import Piece, Strings
from midplan.lint.hazards import NEEDS_KEEPALIVE
from midplan.lint.report import Report, lint_service_config, require_json
from midplan.lint.service_config import entry_for

_MAX_CONFIG = 32_768
_OPENS_A_CONFIG = re.compile(
    r'\s*\{\s*"(methodConfig|loadBalancing(Config|Policy)|retryThrottling|healthCheckConfig)"\s*:',
    re.IGNORECASE,
)
_STRINGS = ("raw_string_literal", "interpreted_string_literal", "binary_expression")
_UNKNOWN = re.compile("\u27e8([0-9]+)\u27e9")
"""In a config's JSON, an unknown piece is replaced by its index between these brackets."""


def is_go(text: str, source: str) -> bool:
    has_package_clause = re.search(r"^package \w+ *(//.*)?$", text, re.MULTILINE)
    return source.casefold().endswith(".go") or bool(has_package_clause)


def lint_go(
    text: str, source: str, service: Service, *, exhaustive: bool, client: Client
) -> Report:
    """The report has no finding if the file has nothing that lint checks."""
    file = GoFile(text)
    strings = Strings(file)
    try:
        found = _find_configs(file, strings)
        findings = [*_syntax_errors(file), *check_waiting(file, strings)]
    except OverflowError:
        raise UsageError(
            f"{source} builds strings that are too long to follow. Lint the config as a JSON file"
        ) from None
    configs, bounded = [], set[Node]()
    for pieces, calls in found.items():
        config = _lint(list(pieces), source, service, exhaustive, client)
        configs.append(config)
        bounded.update(calls if _bounds_every_call(config) else ())
    dials = find_dials(file)
    findings += check_dials(file, dials, bounded)
    for config in configs:
        findings += [
            replace(finding, line=finding.line or config.line)
            for finding in config.findings
            # Each dial has a finding of its own on keepalive.
            if not (dials and finding == NEEDS_KEEPALIVE)
        ]
    only = configs[0] if len(configs) == 1 else Report(source, "", [])
    return Report(
        source,
        "Go file",
        findings,
        only.accepted_by,
        only.corrected,
        configs=configs,
        dials=[line_of(dial) for dial in dials],
    )


def _bounds_every_call(config: Report) -> bool:
    """A correction shows what the config does only if the config has no hazard."""
    if config.hazards or not config.corrected or not entry_for(config.corrected, "", ""):
        return False
    return all("timeout" in entry for entry in config.corrected["methodConfig"])


def _find_configs(file: GoFile, strings: Strings) -> dict[tuple[Piece, ...], list[Node]]:
    """Each string that is passed to gRPC as a config or reads like one, with the calls it is in."""
    found: dict[tuple[Piece, ...], list[Node]] = {}
    in_a_config = set()
    for call in file.nodes:
        if _takes_a_config(file, call) and arguments(call):
            passed = arguments(call)[0]
            pieces = strings.evaluate(passed) or [Piece(" ", line_of(passed))]
            found.setdefault(tuple(pieces), []).append(call)
            in_a_config.add(passed)
    in_a_config |= strings.followed
    others = {}
    for node in file.nodes:
        is_string = node.type in _STRINGS or called(node) == "fmt.Sprintf"
        if is_string and node not in in_a_config:
            strings.followed.clear()
            pieces = strings.evaluate(node)
            if _OPENS_A_CONFIG.match("".join(piece.text for piece in pieces[:1000])):
                others[node] = pieces
                in_a_config |= strings.followed
            elif node.type == "binary_expression":
                # Evaluating each shorter sum inside a long one would take quadratic time.
                in_a_config |= {part for part in strings.followed if _is_prefix(part, node)}
    for node, pieces in others.items():
        if node not in in_a_config:
            found.setdefault(tuple(pieces), [])
    return dict(sorted(found.items(), key=lambda item: item[0][0].line))


def _takes_a_config(file: GoFile, call: Node) -> bool:
    name = called(call).rpartition(".")[2]
    if name == "ParseServiceConfig":
        # This is a method of a resolver's connection, and a likely name for other functions too.
        return file.may_use_grpc and called(call) != name
    return name == "WithDefaultServiceConfig"


def _is_prefix(part: Node, whole: Node) -> bool:
    return part.start_byte == whole.start_byte


def _lint(
    pieces: list[Piece], source: str, service: Service, exhaustive: bool, client: Client
) -> Report:
    text, lines = _as_json(pieces)
    unknown = [piece for piece in pieces if not piece.known]
    report = Report(source, "service config", [], line=lines[0])
    if len(text) > _MAX_CONFIG:
        message = f"This config is over {_MAX_CONFIG:,} characters long. Lint it as a JSON file."
        return replace(report, findings=[Finding(Kind.UNRESOLVED, (), message)])
    try:
        require_json(text, source)
        document = parse(text.replace("\t", " "), source)
        if not isinstance(document.value, dict):
            raise ParseError(source, text, 0, "it is not a JSON object")
    except ParseError as error:
        if unknown:
            return replace(report, findings=[_unresolved(unknown[0], "this service config")])
        message = f"This service config cannot be read: {error.problem}."
        line = lines[min(error.offset, len(lines) - 1)]
        return replace(report, findings=[Finding(Kind.INVALID, (), message, line=line)])

    gaps = dict(_gaps(document.value, ())) if unknown else {}
    linted = lint_service_config(document, service, exhaustive=exhaustive, client=client)
    findings = []
    for finding in linted.findings:
        if not any(finding.path[: len(gap)] == gap for gap in gaps):
            mark = document.mark(finding.path or finding.cause)
            message = _UNKNOWN.sub(
                lambda number: f"<{pieces[int(number[1])].text}>", finding.message
            )
            findings.append(
                replace(finding, line=lines[mark.index] if mark else None, message=message)
            )
    for path, index in gaps.items():
        finding = replace(_unresolved(pieces[index], "this value"), path=path)
        # Without --service, lint would take any service's name on trust.
        unchecked = path[-1:] == ("service",) and not exhaustive
        findings.append(replace(finding, kind=Kind.NOTE) if unchecked else finding)
    if unknown:
        return replace(report, findings=findings)
    return replace(linted, findings=findings, line=lines[0])


def _as_json(pieces: list[Piece]) -> tuple[str, list[int]]:
    """The text with a JSON string for each unknown piece, and the Go line of each character."""
    parts, lines = [], []
    in_string = escaped = False
    for index, piece in enumerate(pieces):
        part = piece.text.replace("\u27e8", "<")
        if not piece.known:
            part = f"\u27e8{index}\u27e9" if in_string else f'"\u27e8{index}\u27e9"'
        elif part == '"' and not escaped:
            in_string = not in_string
        escaped = part == "\\" and not escaped
        parts.append(part)
        lines += [piece.line] * len(part)
    return "".join(parts), lines


def _gaps(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    """The path of each value that has an unknown piece, with the index of that piece."""
    is_balancer = bool(path) and str(path[0]).casefold().startswith("loadbalancing")
    if is_balancer or isinstance(value, str):
        if number := _UNKNOWN.search(json.dumps(value, ensure_ascii=False)):
            yield path, int(number[1])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _gaps(item, (*path, index))
    elif isinstance(value, dict):
        for key, item in list(value.items()):
            if number := _UNKNOWN.search(key):
                yield path, int(number[1])
            yield from _gaps(item, (*path, key))
            # An unknown timeout still bounds its calls, so it must not be dropped as invalid.
            if key.casefold() == "timeout" and _UNKNOWN.search(str(item)):
                value[key] = "1s"


def _unresolved(piece: Piece, subject: str) -> Finding:
    message = (
        f"Lint cannot work out `{piece.text}` from this file, so it has not checked {subject}. "
        "Make it a constant here, or print the config and pipe it to `midplan lint - --client go`."
    )
    return Finding(Kind.UNRESOLVED, (), message, line=piece.line)


def _syntax_errors(file: GoFile) -> Iterator[Finding]:
    """An error may only be Go that is new to the parser, so it counts only in code about gRPC."""
    for declaration in file.root.children:
        if not declaration.has_error:
            continue
        text = source_of(declaration)
        if re.search("(?i)serviceconfig|methodconfig|waitforready", text):
            kind, missed = Kind.UNRESOLVED, "a service config or a call option"
        elif re.search(r"(?i)grpc|\.(Dial|NewClient)", text) and file.may_use_grpc:
            kind, missed = Kind.UNSEEN, "a dial"
        else:
            continue
        node = declaration
        while child := next((child for child in node.children if child.has_error), None):
            node = child
        message = f"Lint cannot parse this line as Go, so it may have missed {missed}."
        yield Finding(kind, (), message, line=line_of(node))
