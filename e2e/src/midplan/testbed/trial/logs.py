"""Reads the operator's log, as far as it is about one trial."""

from midplan.testbed.stage.pods import last_error, read_log, run_of, without_other_trials
from midplan.testbed.trial.operator import Operator


class Logs:
    def __init__(self, operator: Operator) -> None:
        self._operator, self._sandbox = operator, operator.sandbox
        self._before_fault: dict[str, int] = {}
        self.error = ""
        """The last error from the fault until `note_error`."""

    async def mark_fault(self) -> None:
        """An error that is in the log by now has nothing to do with the fault."""
        for pod in self._operator.pods():
            self._before_fault[run_of(pod)] = len(await read_log(self._sandbox.cluster, pod) or "")

    async def note_error(self) -> None:
        """Call it as the operator's time ends. Later errors may follow from midplan's probes."""
        for pod in self._operator.pods():
            log = await read_log(self._sandbox.cluster, pod) or ""
            since = log[self._before_fault.get(run_of(pod), 0) :]
            self.error = last_error(self._ours(since)) or self.error

    async def of_every_pod(self) -> dict[str, str]:
        return {name: self._ours(log) for name, log in (await self._sandbox.logs()).items()}

    def _ours(self, log: str) -> str:
        return without_other_trials(log, self._sandbox.namespace) if self._operator.shared else log
