"""`--hold`: stops at the first new failure, and leaves everything in place for a person to see."""

import asyncio
import os
import shlex
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from rich.console import Console
from typer import echo

from midplan.testbed.history import History
from midplan.testbed.report import run_details
from midplan.testbed.stage import Stage
from midplan.testbed.trial.operator import Operator
from midplan.testbed.verdict.baseline import Baseline
from midplan.testbed.verdict.judge import judge
from midplan.testbed.verdict.outcome import Outcome

_LONGEST_HOLD = 4 * 3600.0


class Held(Exception):
    """A failure was held, and the person has finished looking. It ends the whole run."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Holder:
    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self.pause: Callable[[], None] = lambda: None
        """This takes the progress display off the terminal."""

    def on(self, stage: Stage) -> Stage:
        return replace(stage, hold=self._hold)

    async def _hold(
        self, history: History, unharmed: Sequence[History], operator: Operator
    ) -> None:
        (outcome,) = self._baseline.mark([judge(history, unharmed)])
        if not (outcome.failed and history.harmed) or outcome.known:
            return
        self.pause()
        Console().print(run_details(outcome), crop=False)
        echo(
            "\nHeld, after one trial. The operator and its objects are as the failure left them:\n"
        )
        echo("\n".join(f"  {line}" for line in await _commands(operator)))
        echo(
            "\nPress Enter to clean up. Ctrl-C and SIGTERM do that too, as does a wait of 4 hours."
        )
        await _until_told()
        raise Held(outcome)


async def _commands(operator: Operator) -> list[str]:
    sandbox, cluster = operator.sandbox, operator.sandbox.cluster

    async def kubectl(namespace: str, verb: str, *words: str) -> str:
        command = await cluster.kubectl_command(verb, f"--namespace={namespace}", *words)
        return shlex.join(str(word) for word in command if word != "--context=")

    lines = [f"export KUBECONFIG={shlex.quote(str(cluster.kubeconfig))}"]
    for resource, key in sandbox.created[:1]:
        group = resource.api_version.rpartition("/")[0]
        kind = f"{resource.plural}.{group}" if group else resource.plural
        lines.append(await kubectl(key.namespace, "get", f"{kind}/{key.name}", "--output=yaml"))
    lines.append(await kubectl(sandbox.workers_namespace, "get", "pods,events"))
    for pod in operator.pods():
        main = [f"--container={each.name}" for each in pod.status.container_statuses[:1]]
        lines.append(await kubectl(pod.key.namespace, "logs", pod.key.name, *main))
    return lines


async def _until_told() -> None:
    """The end of the input is not an answer, since a background job has no input."""
    loop, told = asyncio.get_running_loop(), asyncio.Event()

    def read() -> None:
        with suppress(OSError, RuntimeError):  # The input or the loop may be closed.
            if os.read(0, 1024):
                loop.call_soon_threadsafe(told.set)

    # A read cannot be cancelled, so this thread must not keep the program from exiting.
    threading.Thread(target=read, daemon=True).start()
    with suppress(TimeoutError):
        await asyncio.wait_for(told.wait(), _LONGEST_HOLD)
