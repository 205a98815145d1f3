"""Tells a wedge from a wait, for an operator whose calls cannot be seen.

Silence alone proves nothing: a back-off is silent too. So each sign here counts only if the same
operator behaves otherwise in its unharmed run, or if its own metrics say so.
"""

from collections.abc import Sequence

from midplan.testbed.verdict.entries import Entry, Probed, Sibling, latest
from midplan.testbed.verdict.timeline import Unharmed

_MOST_OF_THE_BOUND = 0.8


def signs_of_a_wedge(
    entries: Sequence[Entry], unharmed: Unharmed | None, bound: float
) -> list[str]:
    """Returns a sentence for each sign that a reconcile is blocked."""
    if not (probe := latest(entries, Probed)):
        return []
    control, sibling, signs = unharmed or Unharmed(), latest(entries, Sibling), []
    if probe.longest is not None and probe.longest >= _MOST_OF_THE_BOUND * bound:
        signs.append(
            f"One reconcile has run for {probe.longest:.0f}s, by the operator's own "
            "workqueue_longest_running_processor_seconds."
        )
    # An operator that has recorded the failure may ignore a change until its back-off is over.
    if not probe.answered and not probe.wrote:
        if control.answers_nudge:
            signs.append("A change to the object was absorbed, though it is answered unharmed.")
        elif control.answers_nudge is None and probe.longest is None:
            signs.append("A requestedAt nudge was absorbed.")
    if sibling and not sibling.answered and control.answers_sibling:
        signs.append("A sibling object was ignored, so the whole operator is stuck.")
    elif signs and sibling and sibling.answered:
        signs.append("A sibling object was taken up, so only this object's key is stuck.")
    return signs


def sign_of_life(entries: Sequence[Entry], bound: float) -> str:
    """Returns a sentence that shows that no reconcile was blocked, or "" if nothing shows it."""
    if not (probe := latest(entries, Probed)):
        return ""
    if probe.answered:
        return "The operator answered a change to the object, so its reconcile is not parked."
    if probe.longest is not None and probe.longest < _MOST_OF_THE_BOUND * bound:
        return "By the operator's own metrics, no reconcile is parked."
    return "The operator wrote to the resource after the fault." if probe.wrote else ""
