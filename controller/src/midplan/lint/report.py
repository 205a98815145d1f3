"""Lints a whole file, whether it holds a service config or a policy."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from midplan.base.documents import OPENS_AS_JSON, Document, ParseError, parse
from midplan.base.errors import UsageError
from midplan.link import Policy
from midplan.lint.clients import accepted_by, check_exponent, name_clients
from midplan.lint.findings import Client, Finding, Kind, Service
from midplan.lint.hazards import lint_config, lint_policy
from midplan.lint.service_config import without_rejected


@dataclass(frozen=True)
class Report:
    source: str
    kind: str
    findings: list[Finding]
    accepted_by: list[Client] | None = None
    """None if there is no one whole config to put to the clients. So is `corrected`."""
    corrected: dict[str, Any] | None = None
    corrected_text: str = ""
    configs: Sequence["Report"] = ()
    """The report on each service config in a Go file."""
    line: int | None = None
    """The line of a Go file at which this service config starts."""
    dials: Sequence[int] = ()
    """The line of each dial in a Go file."""

    @property
    def hazards(self) -> int:
        return sum(finding.hazard for finding in self.findings)

    @property
    def unseen(self) -> int:
        """How many findings say that lint could not see or work out something."""
        return sum(finding.kind in (Kind.UNSEEN, Kind.UNRESOLVED) for finding in self.findings)


def lint_document(
    text: str, source: str, service: Service, *, exhaustive: bool, client: Client | None
) -> Report:
    """`exhaustive` means that there is no other service. Raises UsageError."""
    if OPENS_AS_JSON.match(text):
        require_json(text, source)
    document = parse(text, source)
    if not isinstance(document.value, dict):
        raise UsageError(
            f"{source}, line 1, column 1: this is neither a service config nor a policy. "
            'Expected an object, such as {"methodConfig": [...]}'
        )
    if not _is_policy(document):
        report = lint_service_config(document, service, exhaustive=exhaustive, client=client)
    elif client is Client.GO:
        raise UsageError(f"{source} is a policy, which only Python reads. Drop --client")
    else:
        report = _lint_policy(document, service)
    findings = [
        replace(finding, line=document.line(finding.path)) if finding.path else finding
        for finding in report.findings
    ]
    return replace(report, findings=findings)


def require_json(text: str, source: str) -> None:
    """gRPC reads strict JSON, so lint must not pass JSON that only a YAML parser takes."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg.removesuffix(' at')}"
        if text.startswith(("/", "#"), error.pos):
            problem = "JSON has no comments. Remove this one"
        elif re.search(r",\s*[]}]$", text[: error.pos + 1]) or "trailing comma" in error.msg:
            problem = "JSON allows no comma before a closing bracket. Remove the comma"
        raise ParseError(source, text, error.pos, problem) from None
    except (RecursionError, ValueError):
        raise ParseError(source, text, 0, "nested too deeply, or a number is too long") from None


def lint_service_config(
    document: Document, service: Service, *, exhaustive: bool, client: Client | None
) -> Report:
    config, findings = lint_config(document.value, [service], exhaustive=exhaustive, client=client)
    config, rejected = without_rejected(config, client)
    accepting, exponent = check_exponent(document)
    findings = [*rejected, *name_clients(exponent, client), *findings]
    text = json.dumps(config, indent=2)
    return Report(document.source, "service config", findings, accepting, config, text)


def _is_policy(document: Document) -> bool:
    keys = {str(key).casefold() for key in document.value}
    own = {str(field.alias).casefold() for field in Policy.model_fields.values()} - {"name"}
    return "methodconfig" not in keys and bool(keys & own)


def _lint_policy(document: Document, service: Service) -> Report:
    given = document.validate(Policy)
    policy, findings = lint_policy(given, service)
    config, rejected = without_rejected(policy.service_config)
    policy = policy.model_copy(update={"service_config": config})
    findings += [replace(finding, path=("serviceConfig", *finding.path)) for finding in rejected]
    data = policy.model_dump(mode="json", by_alias=True, exclude_none=True)
    accepting = accepted_by(given.service_config)
    return Report(document.source, "policy", findings, accepting, data, policy.to_yaml().rstrip())
