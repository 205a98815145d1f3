"""Records the operator's calls to the API server, and sets the trap for one of its writes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from midplan.chaos.api_proxy import Call
from midplan.chaos.api_proxy.calls import Reply
from midplan.chaos.api_proxy.server import Send
from midplan.chaos.api_proxy.trap import Trap
from midplan.chaos.api_proxy.writes import preview
from midplan.chaos.points import Write
from midplan.testbed.history.entries import Aimed, ApiCalled
from midplan.testbed.trial.operator import Operator, Trial

_IN_FULL = 50
"""Once a call has had the same answer this often, it is recorded only once a second."""


class Calls:
    """This is the proxy's Tap for one trial."""

    def __init__(self, trial: Trial, operator: Operator) -> None:
        self.trap: Trap | None = None
        self._proxy, self._timeline, self._operator = trial.stage.proxy, trial.timeline, operator
        self._counts: Counter[str] = Counter()
        self._recorded_at: dict[str, float] = {}
        self._quiet: set[str] = set()
        """The calls that changed nothing, since the last one that did."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        taps = self._proxy.taps if self._proxy else []
        taps.append(self)
        try:
            yield
        finally:
            taps.remove(self)

    def sees(self, call: Call) -> bool:
        """Of an operator that trials share, only the calls that name our namespace are ours."""
        namespace = self._operator.sandbox.namespace
        names_ours = namespace in call.target or namespace.encode() in call.content
        if self._operator.shared and not names_ours:
            return False
        return any(pod.uid == call.pod_uid for pod in self._operator.pods())

    async def intercept(self, call: Call, send: Send) -> Reply | None:
        if not (write := await preview(call, send, self._operator.sandbox.kube)):
            return None
        write, trap, reply, injected = self._in_any_trial(write), self.trap, None, True
        try:
            reply = await trap.intercept(call, write, send, self._caught) if trap else None
            injected = bool(trap and reply and reply is not trap.applied)
            reply = reply or await send(call)
        finally:  # The operator may be killed, or hang up, before it has its answer.
            applied = bool(injected and trap and trap.applied and trap.call is call)
            self._record(write, reply.status if reply else 0, injected=injected, applied=applied)
        return reply

    def passed(self, call: Call, status: int) -> None:
        if call.place.resource and not call.watch:
            self._record(self._in_any_trial(Write(call.verb, *call.place[1:])), status)

    def _in_any_trial(self, call: Write) -> Write:
        """Takes the trial's namespace out of an object's name."""
        return replace(call, name=call.name.replace(self._operator.sandbox.namespace, "*"))

    def _caught(self) -> None:
        assert self.trap
        self._timeline.add(Aimed(text=f"it is about to {self.trap.write}"))

    def _record(self, call: Write, status: int, **how: bool) -> None:
        """Nothing of a body is kept, and a poll is kept only as far as it tells something."""
        entry = ApiCalled.of(call, status, **how)
        text, now = entry.text, self._timeline.now()
        if not (entry.failed or entry.changed):
            if text in self._quiet:
                return
            self._quiet.add(text)
        elif entry.changed:
            self._quiet.clear()
        self._counts[text] += 1
        if self._counts[text] <= _IN_FULL or now >= self._recorded_at[text] + 1:
            self._recorded_at[text] = now
            self._timeline.add(entry)
