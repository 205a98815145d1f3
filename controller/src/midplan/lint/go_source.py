"""Finds the service configs in a Go file, and lints each of them at the file's own lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tree_sitter import Node

from midplan.base.documents import KeyPath, ParseError, parse
from midplan.base.errors import UsageError
from midplan.lint.findings import Client, Finding, Kind, Service
from midplan.lint.go_strings import GoFile, Piece, arguments, called, line_of, source_of
from midplan.lint.report import Report, lint_service_config, require_json

_TAKE_A_CONFIG = ("WithDefaultServiceConfig", "ParseServiceConfig")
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
    file = GoFile(text)
    try:
        found = _find_configs(file)
        findings = [*_syntax_errors(file), *_waiting_call_options(file)]
    except OverflowError:
        raise UsageError(
            f"{source} builds strings that are too long to follow. Lint the config as a JSON file"
        ) from None
    if not found and not any(finding.hazard for finding in findings):
        raise UsageError(
            f"{source} has no service config. Lint the file that calls "
            "grpc.WithDefaultServiceConfig, or the one that defines its argument"
        )
    configs = [_lint(pieces, source, service, exhaustive, client) for pieces in found]
    # A note that is about no line, such as the one on keepalive, is given once for the file.
    findings += dict.fromkeys(finding for config in configs for finding in config.findings)
    only = configs[0] if len(configs) == 1 else Report(source, "", [])
    return Report(source, "Go file", findings, only.accepted_by, only.corrected, configs=configs)


def _find_configs(file: GoFile) -> list[list[Piece]]:
    """Each string that is passed to gRPC as a config, and each other one that reads like one."""
    passed = [
        arguments(node)[0]
        for node in file.nodes
        if _function(node) in _TAKE_A_CONFIG and arguments(node)
    ]
    found = [file.evaluate(node) or [Piece(" ", line_of(node))] for node in passed]
    in_a_config = {*passed, *file.followed}
    others = {}
    for node in file.nodes:
        is_string = node.type in _STRINGS or called(node) == "fmt.Sprintf"
        if is_string and node not in in_a_config:
            file.followed.clear()
            pieces = file.evaluate(node)
            if _OPENS_A_CONFIG.match("".join(piece.text for piece in pieces[:1000])):
                others[node] = pieces
                in_a_config |= file.followed
            elif node.type == "binary_expression":
                # Evaluating each shorter sum inside a long one would take quadratic time.
                in_a_config |= {part for part in file.followed if _is_prefix(part, node)}
    found += [pieces for node, pieces in others.items() if node not in in_a_config]
    distinct = dict.fromkeys(tuple(pieces) for pieces in found)
    return sorted(map(list, distinct), key=lambda pieces: pieces[0].line)


def _is_prefix(part: Node, whole: Node) -> bool:
    return part.start_byte == whole.start_byte


def _lint(
    pieces: list[Piece], source: str, service: Service, exhaustive: bool, client: Client
) -> Report:
    text, lines = _as_json(pieces)
    unknown = [piece for piece in pieces if not piece.known]
    report = Report(source, "service config", [], line=lines[0])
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


def _waiting_call_options(file: GoFile) -> Iterator[Finding]:
    """A call option overrides the service config, so it can bring the wait back."""
    defaults = {
        option
        for node in file.nodes
        if _function(node) == "WithDefaultCallOptions"
        for option in arguments(node)
    }
    waits_if = {"WaitForReady": "true", "FailFast": "false"}
    for node in file.nodes:
        if _function(node) not in waits_if or len(arguments(node)) != 1:
            continue
        value = file.evaluate(arguments(node)[0])
        waits = "".join(piece.text for piece in value) == waits_if[_function(node)]
        if node in defaults and not all(piece.known for piece in value):
            message = f"Lint cannot work out whether {source_of(node)[:80]} makes every call wait."
            yield Finding(Kind.UNRESOLVED, (), message, line=line_of(node))
        elif node in defaults and waits:
            message = (
                f"{source_of(node)[:80]} is a default call option, which overrides the service "
                "config. When the worker dies, a call with no deadline can wait for ever. "
                "Pass the option only to a health check that has a deadline."
            )
            yield Finding(Kind.WAITS_FOR_EVER, (), message, line=line_of(node))
        elif waits:
            message = f"A call with {source_of(node)[:80]} needs a deadline, which lint cannot see."
            yield Finding(Kind.NOTE, (), message, line=line_of(node))


def _syntax_errors(file: GoFile) -> Iterator[Finding]:
    """An error elsewhere is no concern of lint's, and may only be Go that is new to the parser."""
    for declaration in file.root.children:
        relevant = re.search("(?i)serviceconfig|methodconfig|waitforready", source_of(declaration))
        if declaration.has_error and relevant:
            node = declaration
            while child := next((child for child in node.children if child.has_error), None):
                node = child
            message = "Lint cannot parse this line as Go, so it may have missed a service config."
            yield Finding(Kind.UNRESOLVED, (), message, line=line_of(node))


def _function(node: Node) -> str:
    """The name of the function that is called, whatever its package was imported as."""
    return called(node).rpartition(".")[2]
