"""The one list of MIDPLAN_* variables, so that every program refuses the same misspellings.

It holds names alone because the runner reads it, and cannot afford to import the settings
classes that describe them. A test keeps the two in step.
"""

from collections.abc import Iterable

from midplan.base.errors import UsageError, suggest

PREFIX = "MIDPLAN_"

KNOWN = (
    "ALLOW_CHAOS",
    "API_TIMEOUT",
    "AT",
    "CHAOS",
    "CLUSTER",
    "FAULT",
    "FENCING_DELAY",
    "JANITOR_DRY_RUN",
    "JANITOR_GRACE",
    "JANITOR_NAMESPACE",
    "JANITOR_SELECTOR",
    "JANITOR_STUCK_REASONS",
    "KEEP",
    "LEASE_DURATION",
    "MAX_PARALLEL_RUNS",
    "NAMESPACE",
    "NOTICE_BUDGET",
    "POLICY",
    "QUEUE",
    "QUEUE_TRACE",
    "RECONCILE_TIMEOUT",
    "RUNNER_IMAGE",
    "RUNNER_LEASE_DURATION",
    "RUNNER_START_TIMEOUT",
    "SEED",
    "SERVICE_CONFIG",
    "SHUTDOWN_GRACE",
    "TIME_SCALE",
    "TOFU_VERSION",
    "WAIT_FOR_READY",
    "WATCH_LABEL_SELECTOR",
    "WORKERS",
)


def refuse_unknown(names: Iterable[str]) -> None:
    """Raises UsageError for the first name that starts with MIDPLAN_ and is not in KNOWN."""
    for name in sorted(names):
        if name.upper().startswith(PREFIX) and name.removeprefix(PREFIX) not in KNOWN:
            hint = suggest(name, (PREFIX + known for known in KNOWN))
            raise UsageError(f"unknown variable {name}. {hint}")
