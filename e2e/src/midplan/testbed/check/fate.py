"""Did the victim finish its piece of work, or did the fault cut that short?

A worker that has answered and still runs looks just like one that is at work. The best evidence is
its own word, then its exit code, and last how the times compare with those of unharmed runs.
"""

from dataclasses import dataclass

from midplan.chaos.faults import Harm
from midplan.testbed.history import StepSeen
from midplan.testbed.history.entries import Busy, PodChanged, Unread, Worked, select

_MARGIN = 1.0
"""Times that differ by less than this many seconds are never evidence."""


@dataclass(frozen=True)
class Fate:
    finished: bool | None
    """None if the facts fit both."""
    text: str = ""
    timed: bool = False


class Piece:
    """One piece of work, in a step that was done."""

    def __init__(self, step: StepSeen, busy: Busy) -> None:
        assert step.done
        self.step, self.busy = step, busy
        later = step.after(busy)
        self.said_finished = next((w for w in select(later, Worked) if w.uid == busy.uid), None)

        # These are the worker's states from when it ended, or was told to.
        pods = (pod for pod in select(step.entries, PodChanged) if pod.uid == busy.uid)
        ends = [pod for pod in pods if pod.state not in ("pending", "running")]
        self.exit = next((pod.state for pod in ends if pod.state.startswith("exited")), "")
        self.exited_by_itself = bool(ends) and ends[0].state == "exited 0"

        self.sequel = [each.t - busy.t for each in [*select(later, Busy), step.done]]
        """The times until each later piece of work, and until the step was done."""
        again = (each for each in step.busy if each.uid == busy.uid)
        times = (each.t - busy.t for each in [*ends, *again] if each.t > busy.t)
        self.length = min([*times, self.sequel[-1]])
        """The time until the worker ended, was told to or was busy again, or the step was done."""


def fate_of(task: Busy, step: StepSeen, usual: list[StepSeen], harm: Harm) -> Fate:
    piece, index = Piece(step, task), next(i for i, busy in enumerate(step.busy) if busy is task)
    peers = [Piece(each, each.busy[index]) for each in usual if len(each.busy) > index]
    if not peers:
        return Fate(None, "No unharmed run has that piece of work.")
    came_back = step.healed and step.follows(step.done, "ended")
    gave_in = _gave_in(piece, peers) if harm.silent and not came_back else None
    lost_log = harm is Harm.SHUTDOWN and task.uid in {e.uid for e in select(step.entries, Unread)}
    if all(peer.said_finished for peer in peers) and not lost_log:
        if not piece.said_finished:
            return Fate(False, "the worker never logged that it had finished")
        if not step.follows(piece.said_finished, "injected"):
            return Fate(None, "The worker had finished before the fault. Give it more to do.")
        return gave_in if gave_in and not piece.exited_by_itself else Fate(True)
    if piece.exited_by_itself:
        return Fate(True)
    may_have_drained = harm is Harm.SHUTDOWN and piece.exit in ("", "exited 0")
    if all(map(_exit_is_the_answer, peers)) and not may_have_drained:
        return Fate(False, "the worker never exited 0, as it does when it has finished")
    if cut_short := _went_on_early(piece, peers) or gave_in:
        return cut_short
    if came_back or (harm is Harm.SHUTDOWN and _had_time(piece, peers)):
        return Fate(True)
    return Fate(
        None,
        "The worker may have finished before the fault took effect. "
        "Give busy an `until`: the text that the worker logs when it has finished.",
    )


def _exit_is_the_answer(peer: Piece) -> bool:
    """If the operator spends most of its time after the exit, it may have been answered before."""
    afterwards = peer.sequel[-1] - peer.length if len(peer.step.busy) == 1 else 0
    return peer.exited_by_itself and afterwards < max(peer.length, 2 * _MARGIN)


def _went_on_early(piece: Piece, peers: list[Piece]) -> Fate | None:
    for took, *usual in zip(piece.sequel, *(peer.sequel for peer in peers), strict=False):
        if min(usual) >= max(2 * took, took + _MARGIN):
            text = f"the operator went on after {took:.1f}s, and unharmed after {min(usual):.1f}s"
            return Fate(False, text, timed=True)
    return None


def _gave_in(piece: Piece, peers: list[Piece]) -> Fate | None:
    usual = max(peer.length for peer in peers)
    if piece.length <= usual + max(3 * _MARGIN, usual / 2):
        return None
    text = f"the operator waited {piece.length:.1f}s in vain for work that takes {usual:.1f}s"
    return Fate(False, text, timed=True)


def _had_time(piece: Piece, peers: list[Piece]) -> bool:
    """Returns whether a worker that was asked to end lived for as long as its work takes.

    One that then exited 0 is given some slack, since the usual time has the operator's part in it.
    """
    usual, gone = min(peer.length for peer in peers), piece.step.first("landed")
    needed = 0.75 * usual if piece.exit == "exited 0" else usual + _MARGIN
    return bool(gone and usual >= _MARGIN and gone.t - piece.busy.t >= needed)
