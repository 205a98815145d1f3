"""Finds the last error in an operator's log, with the traceback or stack that belongs to it."""

import re

_LONGEST = 16_000
_SEARCHED = 1_000_000
_NEW_RECORD = re.compile(
    r"\[?\d{4}[-/]\d\d[-/]\d\d|\{\"|[IWEF]\d{4} |(time|ts|level)=|\[?(DEBUG|INFO|WARN|ERROR)"
)
_ERROR = re.compile(
    r"\b(ERROR|CRITICAL|FATAL)\b|^[EF]\d{4} |^(panic: |Traceback \()"
    r"|\b(level|severity)\"?[:=] ?\"?(error|fatal|panic)"
)


def last_error(log: str) -> str:
    """It is empty if there is none. One of over 16,000 characters loses its middle."""
    records: list[list[str]] = []
    for line in log[-_SEARCHED:].splitlines():
        first = records[-1][0] if records else ""
        # A traceback belongs to the error line above it, and otherwise stands by itself.
        if not records or _NEW_RECORD.match(line) or (_is_error(line) and not _is_error(first)):
            records.append([])
        records[-1].append(line)
    text = next(("\n".join(each) for each in reversed(records) if _is_error(each[0])), "").strip()
    if len(text) > _LONGEST:
        return f"{text[: _LONGEST // 2]}\n[...]\n{text[-_LONGEST // 2 :]}"
    return text


def _is_error(line: str) -> bool:
    return bool(_ERROR.search(line[:300]))
