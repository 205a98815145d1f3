"""The grammar of MIDPLAN_CHAOS: a comma-separated list of `METHOD:ACTION[@DURATION][*COUNT]`.

It imports no gRPC, so that the testbed can check a value before it starts anything.
"""

import re
from dataclasses import dataclass

from midplan.base.durations import parse_duration
from midplan.base.errors import UsageError, choose

START = "Start"
METHODS = ("Upload", "Init", "Plan", "Apply", "ForceUnlock", START)
STATUS_CODES = (
    "cancelled",
    "unknown",
    "invalid_argument",
    "deadline_exceeded",
    "not_found",
    "already_exists",
    "permission_denied",
    "resource_exhausted",
    "failed_precondition",
    "aborted",
    "out_of_range",
    "unimplemented",
    "internal",
    "unavailable",
    "data_loss",
    "unauthenticated",
)
ACTIONS = ("exit", "hang", "delay", "drop", "pause", *STATUS_CODES)

_RULE = re.compile(r"([^:@*]+):([^:@*]+)(?:@([^:@*]*))?(?:\*([^:@*]*))?")


@dataclass(frozen=True)
class Rule:
    """Hits `count` calls of `method`. Rules for one method take turns, in the order written."""

    method: str
    action: str
    duration: float = 0.0
    count: int = 1


def parse_chaos(text: str) -> tuple[Rule, ...]:
    if not text.strip():
        return ()
    rules = []
    for part in text.split(","):
        try:
            rules.append(_parse_rule(part.strip()))
        except (UsageError, ValueError) as error:
            raise UsageError(f"MIDPLAN_CHAOS rule {part.strip()[:80]!r}: {error}") from None
    return tuple(rules)


def _parse_rule(text: str) -> Rule:
    if not (match := _RULE.fullmatch(text)):
        raise UsageError(
            "write METHOD:ACTION[@DURATION][*COUNT], such as Plan:exit@2s or Init:unavailable*2"
        )
    method = choose("method", match[1], METHODS)
    action = choose("action", match[2], ACTIONS)
    duration, count = match[3], match[4]
    if method == START and (action != "delay" or count is not None):
        raise UsageError("Start takes only a delay. Write it like Start:delay@5s")
    if action == "delay" and duration is None:
        raise UsageError(f"delay needs a duration. Write it like {method}:delay@2s")
    if action not in ("delay", "exit") and duration is not None:
        raise UsageError(f"{action} takes no duration. Remove @{duration[:40]}")
    if count is not None and not re.fullmatch(r"[1-9][0-9]{0,8}", count.strip()):
        raise UsageError("the count after * must be a whole number from 1 to 999999999")
    seconds = 0.0 if duration is None else parse_duration(duration.strip().lower())
    return Rule(method, action, seconds, int(count or 1))
