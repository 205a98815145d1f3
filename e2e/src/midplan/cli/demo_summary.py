"""The summary that `midplan demo` prints. Every figure in it is read from the histories."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from midplan.testbed.history.entries import (
    Aimed,
    CallSampled,
    Entry,
    Kind,
    LockChanged,
    MetricsSampled,
    PodChanged,
    StatusChanged,
    select,
)
from midplan.testbed.verdict.outcome import Outcome

_EXPLANATION = """\
waitForReady parks the retry on a channel that will never be ready.
fail-fast turns it off. That cures a kill, which closes the socket.
A silent death closes nothing, so fail-fast still wedges. hardened adds
keepalive, deadlines and a pod watch. Next: midplan matrix --html report.html"""


def demo_summary(outcomes: Sequence[Outcome]) -> RenderableType:
    """Compares the outcomes, and shows the details of the first, which must be a wedge."""
    wedge = outcomes[0].history
    return Group(
        Text("\nThe runner dies in the middle of tofu plan. Seconds after the fault:", "bold"),
        _comparison(outcomes),
        Text(f"\nInside the wedge ({wedge.policy} + {wedge.fault})", "bold"),
        Padding(_wedge_details(outcomes[0]), (0, 0, 0, 2), expand=False),
        Text("\nThe lesson", "bold"),
        Padding(Text(_EXPLANATION), (0, 0, 0, 2), expand=False),
    )


def _comparison(outcomes: Sequence[Outcome]) -> Table:
    table = Table("policy", "fault", "verdict", box=None, header_style="dim", padding=(0, 0, 0, 2))
    for heading in ("call fails", "new pod", "lock freed", "Ready"):
        table.add_column(heading, justify="right")
    for outcome in outcomes:
        (aimed,) = select(outcome.history.timeline, Aimed)
        steps: list[Sequence[Entry]] = [
            _after(outcome, "failed"),
            [pod for pod in select(_after(outcome, "pod"), PodChanged) if pod.uid != aimed.uid],
            [lock for lock in select(_after(outcome, "lock"), LockChanged) if not lock.id],
            _after(outcome, "ready"),
        ]
        times = [f"{_offset(outcome, found[0]):.2f}" if found else "-" for found in steps]
        if not steps[0]:
            times[0] = f"not by {_offset(outcome, outcome.entries('finished')[0]):.0f}"
        verdict = Text(outcome.verdict, "bold red" if outcome.verdict == "wedged" else "green")
        table.add_row(outcome.history.policy, outcome.history.fault, verdict, *times)
    return table


def _wedge_details(outcome: Outcome) -> Table:
    entries = outcome.history.timeline
    status, call = select(entries, StatusChanged)[-1], select(entries, CallSampled)[-1]
    conditions = ", ".join(f"{each.type}={each.status}" for each in status.conditions)
    message = status.conditions[0].message
    samples = select(_after(outcome, "metrics"), MetricsSampled)
    ages = sorted({round(sample.longest or 0) for sample in samples})
    stride = max(len(ages) // 4, 1)  # About four ages are shown, ending with the highest.
    climb = " > ".join(map(str, reversed(ages[::-stride])))
    (nudged,) = outcome.entries("nudged")
    frames = [frame for frame in call.stack if frame.startswith(("midplan.link", "grpc"))]
    rows = {
        "the pod": outcome.entries("pod")[-1].text,
        "conditions": f'stuck at {conditions}, "{message}"',
        "the nudge": f"requestedAt, set at {_offset(outcome, nudged):.0f}s, is ignored: "
        f"workqueue_depth stays {samples[-1].depth:.0f}",
        "the metric": f"workqueue_longest_running_processor_seconds\n{climb}, and climbing",
        "parked in": "\n".join([call.text, *frames[-2:]]),
    }
    table = Table.grid(padding=(0, 2))
    for name, text in rows.items():
        table.add_row(Text(name, "dim", no_wrap=True), Text(text))
    return table


def _offset(outcome: Outcome, entry: Entry) -> float:
    return entry.t - outcome.entries("injected")[0].t


def _after(outcome: Outcome, kind: Kind) -> list[Entry]:
    return [entry for entry in outcome.entries(kind) if _offset(outcome, entry) >= 0]
