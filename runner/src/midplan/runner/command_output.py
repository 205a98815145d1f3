"""The output of one tofu command. This is the only place where tofu's messages are parsed."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import structlog

from midplan.base.created import CREATED_EVENT
from midplan.proto.v1.runner_pb2 import Failure, Lock
from midplan.runner.failures import MESSAGE_BYTES, FailureError, shorten
from midplan.runner.process import STDERR, STDOUT
from midplan.runner.redaction import Redactor

log = structlog.get_logger()

_LOG_LINE_BYTES = 16 * 1024
_FIRST_PLAIN_LINES = 20
_LAST_PLAIN_LINES = 100
_LEAST_ERROR_BYTES = 512
_CANNOT_LOCK = "Error acquiring the state lock"
_CANNOT_UNLOCK = "Error releasing the state lock"
_CANNOT_SAVE = ("Failed to save state", "Failed to persist state to backend")
_CANNOT_WRITE_FILE = "Failed to create local state file"
_PROVIDER_DIED = "Plugin did not respond"
# Since 1.12, tofu reports this as an error after a destroy that did just what its plan said.
_FORGOT_INSTANCES = "Destroy was successful but left behind forgotten instances"
_LOCK_INFO = re.compile(
    r"Lock Info:\s+ID: *(?P<id>\S+)\s+Path:.*\s+Operation: *(?P<operation>.*)\s+"
    r"Who: *(?P<owner>.*)\s+Version:.*\s+"
    r"Created: *(?P<time>[\d-]+ [\d:]+)(?P<fraction>\.\d+)? (?P<zone>[+-]\d{4})"
)
# When the http back end cannot read who holds the lock, it prints the caller's details instead.
_HOLDER_UNKNOWN = re.compile(r"failed\s+to\s+(unmarshal|read)\s+body")


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    summary: str
    location: str
    detail: str

    def __str__(self) -> str:
        location = f" ({self.location})" if self.location else ""
        return f"{self.severity.title()}: {self.summary}{location}\n{self.detail}".strip()


class CommandOutput:
    """Logs each line as it arrives. With `capture`, standard output is kept and never logged."""

    def __init__(
        self,
        command: str,
        redactor: Redactor,
        *,
        capture: bool,
        old_values: Callable[[str], list[str]] = lambda address: [],
    ) -> None:
        """What is said of a resource that is being destroyed is cleared of its `old_values`."""
        self.command = command
        self.status = 0
        self.stdout = bytearray()
        self.summary: dict[str, Any] | None = None
        """A plan's counts of resources, under keys such as add, change and remove."""
        self.only_plain_changes = True
        """Whether each planned change is to create, update, replace or delete, and no more."""
        self.tofu_version = ""
        self.created: dict[str, str | None] = {}
        """The ID of each resource that an Apply has created, or None if it has only begun to."""
        self._redactor = redactor
        self._old_values = old_values
        self._destroying: dict[str, Redactor] = {}
        self._capture = capture
        self._errors: list[Diagnostic] = []
        self._plain: list[str] = []
        self._partial = {STDOUT: bytearray(), STDERR: bytearray()}

    def feed(self, fd: int, data: bytes) -> None:
        if fd == STDOUT and self._capture:
            self.stdout += data
            return
        self._partial[fd] += data
        if b"\n" in data:
            *lines, self._partial[fd] = self._partial[fd].split(b"\n")
            for line in lines:
                self._read(fd, line.decode(errors="replace"))

    def finish(self, status: int) -> None:
        self.status = status
        for fd in self._partial:
            self._read(fd, self._partial[fd].decode(errors="replace"))

    @property
    def succeeded(self) -> bool:
        return self.status == 0 or self._has_only_errors(_FORGOT_INSTANCES)

    @property
    def killed(self) -> bool:
        """Whether a signal or a crash ended tofu. It exits with 1 for every error of its own."""
        return self.status not in (0, 1)

    @property
    def provider_died(self) -> bool:
        """A provider that dies takes with it the ID of whatever it was creating."""
        return any(error.summary == _PROVIDER_DIED for error in self._errors)

    @property
    def only_saving_failed(self) -> bool:
        return self._has_only_errors(*_CANNOT_SAVE, _CANNOT_UNLOCK, _FORGOT_INSTANCES)

    @property
    def why_not_saved(self) -> str:
        """The back end's reason for refusing the state, or nothing."""
        causes = (error.detail for error in self._errors if error.summary == _CANNOT_SAVE[0])
        return self._redactor.redact(next(causes, ""))

    @property
    def state_lost(self) -> bool:
        """Neither the back end nor `errored.tfstate` could be written."""
        return any(error.summary == _CANNOT_WRITE_FILE for error in self._errors)

    @property
    def may_hold_lock(self) -> bool:
        text = self._backend_errors()
        # A request for the lock that got no answer may still have been granted.
        # init has no fixed message for that case, so any failure of init may be one.
        asked = _CANNOT_LOCK in text or self.command == "init"
        unanswered = asked and "Lock Info:" not in text
        return self.killed or unanswered or _CANNOT_UNLOCK in text

    @property
    def blocking_lock(self) -> Lock | None:
        text = self._backend_errors()
        match = _LOCK_INFO.search(text)
        if not match or _CANNOT_UNLOCK in text or _HOLDER_UNKNOWN.search(text):
            return None
        created = datetime.strptime(f"{match['time']} {match['zone']}", "%Y-%m-%d %H:%M:%S %z")
        return Lock(
            id=shorten(match["id"], 128),
            owner=shorten(match["owner"], 256),
            operation=shorten(match["operation"], 64),
            created=created.timestamp() + float(match["fraction"] or 0),
        )

    def diagnostics(self) -> str:
        errors = [self._redactor.redact(str(error)) for error in self._errors]
        if len("\n\n".join(errors).encode(errors="replace")) > MESSAGE_BYTES:
            # Each error is shortened by itself, so that each keeps the cause at its end.
            share = max(MESSAGE_BYTES // len(errors) - len("\n\n"), _LEAST_ERROR_BYTES)
            errors = [shorten(error, share) for error in errors]
        text = "\n\n".join(errors) or self._redactor.redact("\n".join(self._plain))
        if self.status < 0:
            text = f"tofu {self.command} was killed by signal {-self.status}\n{text}"
        return text.strip() or f"tofu {self.command} exited with status {self.status}"

    def failure(self) -> FailureError:
        lock = self.blocking_lock
        return FailureError(
            Failure.LOCK_HELD if lock else Failure.TOFU_FAILED,
            self.diagnostics(),
            lock=lock,
            may_hold_lock=self.may_hold_lock,
        )

    def _has_only_errors(self, *summaries: str) -> bool:
        found = {error.summary for error in self._errors}
        return self.status == 1 and bool(found) and found <= set(summaries)

    def _backend_errors(self) -> str:
        # An error with a source location comes from the module, and may quote another tofu's lock.
        if self._errors:
            return "\n".join(str(error) for error in self._errors if not error.location)
        return "\n".join(self._plain)

    def _read(self, fd: int, line: str) -> None:
        if not line.strip():
            return
        if (event := _event(line) if fd == STDOUT else None) is None:
            self._plain.append(line)
            if len(self._plain) > _FIRST_PLAIN_LINES + _LAST_PLAIN_LINES:
                self._plain[_FIRST_PLAIN_LINES : _FIRST_PLAIN_LINES + 2] = ["[cut]"]
        elif event.get("type") == "diagnostic":
            fields = event["diagnostic"]
            texts = {key: fields.get(key, "") for key in ("summary", "detail")}
            hidden = {key: self._about(fields.get("address"), text) for key, text in texts.items()}
            diagnostic = _diagnostic(fields | hidden)
            if diagnostic.severity == "error":
                self._errors.append(diagnostic)
            line = str(diagnostic)
        else:
            if event.get("type") == "version":
                self.tofu_version = event["tofu"]
            if event.get("type") == "change_summary":
                self.summary = event["changes"]
            if event.get("type") == "planned_change" and not _is_plain(event["change"]):
                self.only_plain_changes = False
            # The other fields can hold the values of outputs, or a whole state.
            line = event["@message"]
            if resource := event.get("hook", {}).get("resource"):
                self._note_progress(event["type"], resource["addr"], event["hook"])
                label, colon, text = line.partition(": ")
                if event["type"] == "provision_progress":
                    line = label + colon + self._about(resource["addr"], text)
            # init reports some errors as a bare message, with no diagnostic.
            if event.get("@level") == "error" and self.command == "init":
                summary, _, detail = line.strip().partition("\n")
                self._errors.append(
                    Diagnostic("error", summary.removeprefix("Error: "), "", detail)
                )
        line = shorten(self._redactor.redact(line), _LOG_LINE_BYTES)
        log.info("tofu.output", command=self.command, line=line)

    def _note_progress(self, step: str, address: str, hook: dict[str, Any]) -> None:
        if step == "apply_start" and hook["action"] == "delete":
            self._destroying[address] = Redactor(self._old_values(address))
        elif step in ("apply_start", "apply_complete") and hook["action"] == "create":
            redact = self._redactor.redact
            found = redact(hook.get("id_value", "")) if step == "apply_complete" else None
            self.created[redact(address)] = found
            # The controller reads these lines if the runner dies before it can answer.
            log.info(CREATED_EVENT, address=redact(address), id=found)

    def _about(self, address: str | None, text: str) -> str:
        redactor = self._destroying.get(address or "")
        return redactor.redact(text) if redactor else text


def _event(line: str) -> dict[str, Any] | None:
    try:
        event = json.loads(line)
    except ValueError:
        return None
    return event if isinstance(event, dict) and "@message" in event else None


def _is_plain(change: dict[str, Any]) -> bool:
    moved_or_imported = "previous_resource" in change or "importing" in change
    return change["action"] in ("create", "update", "replace", "delete") and not moved_or_imported


def _diagnostic(fields: dict[str, Any]) -> Diagnostic:
    span = fields.get("range")
    location = f"{span['filename']}:{span['start']['line']}" if span else fields.get("address", "")
    return Diagnostic(fields["severity"], fields["summary"], location, fields.get("detail", ""))
