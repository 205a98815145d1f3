"""Records each run of a worker, and each time that one is busy."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from midplan.base.errors import MidplanError
from midplan.kube import Pod
from midplan.runtime import Change
from midplan.testbed import workload
from midplan.testbed.history.entries import Busy, PodChanged, Unread, Worked
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage import Sandbox
from midplan.testbed.stage.pods import follow_log, read_log, run_of, short_state
from midplan.testbed.trial.signs import Signs

_PAUSE = 0.2


class Workers:
    def __init__(
        self, sandbox: Sandbox, timeline: Timeline, signs: Signs, busy: workload.Busy | None
    ) -> None:
        self._sandbox, self._timeline, self._signs = sandbox, timeline, signs
        self._busy = busy or workload.Busy()
        self._states: dict[str, str] = {}
        self._shown_busy: set[str] = set()
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._recording = False

    @asynccontextmanager
    async def recording(self) -> AsyncIterator[None]:
        """What a long-lived worker has logged so far is about earlier work, and is skipped."""
        skipped = {
            run_of(pod): len((await read_log(self._sandbox.cluster, pod) or "").encode())
            for pod in self._sandbox.workers()
        }
        self._recording = True
        self._sandbox.on_pod_change(self._changed)
        try:
            for pod in self._sandbox.workers():
                self._note(pod, short_state(pod), skipped.get(run_of(pod), 0))
            yield
        finally:
            self._recording = False
            for task in self._followers.values():
                task.cancel()
            await asyncio.gather(*self._followers.values(), return_exceptions=True)

    def live(self) -> list[Pod]:
        found = (pod for pod in self._sandbox.workers() if short_state(pod) == "running")
        return sorted(found, key=lambda pod: pod.key)

    def look(self) -> None:
        """Records each running worker for which the sign of busy has begun to hold."""
        if not (self._recording and self._busy.sign):
            return
        before, self._shown_busy = self._shown_busy, set()
        for pod in self.live():
            holds, own = self._signs.shows_busy(self._busy.sign, pod)
            if holds:
                self._shown_busy.add(run_of(pod))
            if holds and run_of(pod) not in before:
                self._timeline.add(Busy(text=f"{pod.key.name} is busy", uid=run_of(pod), own=own))

    def _changed(self, change: Change[Pod]) -> None:
        pod = change.new or change.old
        if self._recording and pod and self._sandbox.is_worker(pod):
            if change.new is None and short_state(pod).startswith("exited"):
                self._note(pod, short_state(pod))
            self._note(pod, short_state(change.new))
            self.look()

    def _note(self, pod: Pod, state: str, skip: int = 0) -> None:
        run, name = run_of(pod), pod.key.name
        if self._states.get(run) != state:
            self._states[run] = state
            owner = pod.controller.kind if pod.controller else ""
            text = f"{name} {state}"
            self._timeline.add(PodChanged(text=text, uid=run, name=name, state=state, owner=owner))
        has_log = state == "running" or state.startswith("exited")
        if self._busy.log and has_log and run not in self._followers:
            self._followers[run] = asyncio.create_task(self._follow(pod, skip))

    async def _follow(self, pod: Pod, position: int) -> None:
        """Reads one run's log to its end. After a broken connection it goes on where it was."""
        run, name = run_of(pod), pod.key.name
        begins, ends = self._busy.log.encode(), self._busy.until.encode()
        texts = sorted(filter(None, (begins, ends)), key=len, reverse=True)
        pattern, tail = re.compile(b"|".join(map(re.escape, texts))), b""
        while True:
            try:
                async with aclosing(follow_log(self._sandbox.kube, pod, skip=position)) as chunks:
                    async for chunk in chunks:
                        position += len(chunk)
                        for found in pattern.findall(tail + chunk):
                            if found == begins:
                                self._timeline.add(Busy(text=f"{name} is busy", uid=run))
                            else:
                                self._timeline.add(Worked(text=f"{name} has finished", uid=run))
                        # A text may be split between two chunks.
                        tail = pattern.split(tail + chunk)[-1][-len(texts[0]) :]
                return
            except MidplanError:
                if not any(run_of(each) == run for each in self._sandbox.workers()):
                    self._timeline.add(Unread(text=f"the log of {name} was not read", uid=run))
                    return
            await asyncio.sleep(_PAUSE)
