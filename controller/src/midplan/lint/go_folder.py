"""Lints the Go files in a folder, each alone, and counts what it leaves out."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from midplan.base.documents import MAX_BYTES, read_text
from midplan.base.errors import UsageError
from midplan.lint.findings import Client, Finding, Kind, Service
from midplan.lint.go_source import lint_go
from midplan.lint.report import Report

MAX_ENTRIES = 200_000
MAX_MIB = 256
_HEADER_BYTES = 16_384
_GENERATED = re.compile(r"^// Code generated .* DO NOT EDIT\.$", re.MULTILINE)
_ABOUT_GRPC = ("grpc", "serviceconfig", "methodconfig", "loadbalancing", "retrythrottling")


@dataclass
class Folder:
    source: str
    reports: list[Report] = field(default_factory=list)
    """One for each file that lint has something to say of."""
    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """How many of each kind were left out, such as "vendor folder"."""

    def coverage(self) -> str:
        skipped = ", ".join(counted(count, kind) for kind, count in sorted(self.skipped.items()))
        return f"Lint read {counted(self.read, 'Go file')}, and skipped {skipped or 'nothing'}."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def lint_folder(source: str, service: Service, *, exhaustive: bool, client: Client) -> Folder:
    """A file that cannot be read is a finding, so that it does not hide the others."""
    folder, size = Folder(source), 0
    for path in sorted(_walk(folder)):
        try:
            if _is_generated(path):
                folder.skipped["generated file"] += 1
                continue
            text = read_text(path)
            size += len(text)
            if size > MAX_MIB * MAX_BYTES:
                break
            # Most files have nothing to do with gRPC, and parsing takes nearly all the time.
            folded = text.casefold()
            if any(word in folded for word in _ABOUT_GRPC):
                report = lint_go(text, str(path), service, exhaustive=exhaustive, client=client)
                folder.reports += [report] if report.findings or report.configs else []
            folder.read += 1
        except (OSError, UsageError) as error:
            folder.reports.append(_unread(path, error))
    if size > MAX_MIB * MAX_BYTES:
        raise UsageError(f"{source} has over {MAX_MIB} MiB of Go. Lint a folder inside it")
    return folder


def _walk(folder: Folder) -> Iterator[Path]:
    pending, seen = [Path(folder.source)], 0
    while pending:
        directory = pending.pop()
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    seen += 1
                    if seen > MAX_ENTRIES:
                        raise UsageError(
                            f"{folder.source} has over {MAX_ENTRIES:,} files and folders. "
                            "Lint a folder inside it"
                        )
                    if not (entry.is_dir() or entry.name.endswith(".go")):
                        continue
                    if reason := _reason_to_skip(entry):
                        folder.skipped[reason] += 1
                    elif entry.is_dir():
                        pending.append(Path(entry.path))
                    else:
                        yield Path(entry.path)
        except OSError as error:
            if directory == Path(folder.source):
                raise UsageError(
                    f"cannot read {directory}: {error.strerror}. Check its permissions"
                ) from None
            folder.reports.append(_unread(directory, error))


def _reason_to_skip(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return "symbolic link"
    if entry.name.startswith("."):
        return "hidden folder" if entry.is_dir() else "hidden file"
    if entry.is_dir():
        return f"{entry.name} folder" if entry.name in ("vendor", "testdata") else ""
    if not entry.is_file():
        return "special file"
    return "_test.go file" if entry.name.endswith("_test.go") else ""


def _is_generated(path: Path) -> bool:
    """Go's convention is one comment of a fixed form, anywhere above the package clause."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = re.split(r"(?m)^package\s", file.read(_HEADER_BYTES), maxsplit=1)[0]
    return bool(_GENERATED.search(header))


def _unread(path: Path, error: OSError | UsageError) -> Report:
    reason = getattr(error, "strerror", error)
    finding = Finding(Kind.UNRESOLVED, (), f"Lint could not check this: {reason}")
    return Report(str(path), "Go file", [finding])
