"""What the testbed does to the workload's objects: the steps, the probes and the user's check."""

import secrets
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from midplan.base.errors import MidplanError
from midplan.cluster.tools import ToolFailed
from midplan.cluster.waiting import poll
from midplan.kube import ApiError, Json, Key, NotFound
from midplan.runtime.conditions import REQUESTED_AT
from midplan.testbed.history.entries import Sibling, StepBegan
from midplan.testbed.stage import WaitTimeout
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.signs import Signs
from midplan.testbed.workload import Step
from midplan.testbed.workload.objects import NAMESPACE, filled_in, patched, reverse_patch
from midplan.testbed.workload.signs import Objects, Sign


class Actions:
    def __init__(self, trial: Trial, operator: Operator, signs: Signs) -> None:
        self._trial, self._operator, self.signs = trial, operator, signs
        self._sandbox, self._kube = operator.sandbox, operator.sandbox.kube
        self._undo_hang: Json | None = None

    def begin(self, step: Step) -> None:
        self.signs.disarm()
        self.signs.step, text = step, f"the step {step.name}"
        began = StepBegan(text=text, name=step.name, action=step.action, sign=step.sign)
        self._trial.timeline.add(began)

    async def take(self, step: Step, *, hanging: bool = False) -> None:
        """Takes the step's action. With `hanging`, its object gets the workload's hang patch."""
        self.signs.arm()
        hang = self._operator.workload.hang if hanging else None
        if hang:
            self._trial.timeline.note("fault", "edited", "the object gets the patch for a hang")
        try:
            if self._trial.timeline.last("injected"):
                # The fault may have taken down a webhook, and a user would then try again.
                await poll(
                    lambda: self._act(step, hang),
                    f"the cluster did not take the step {step.name}",
                    within=self._trial.timers.recovery,
                    every=1,
                )
            else:
                await self._act(step, hang)
        except ApiError as error:
            if not error.status:
                raise
            raise self._operator.mistake(step.key, f"the cluster refused it: {error}") from None
        self.signs.look()

    async def delete_everything(self) -> None:
        """Takes the last step early. What the other steps have made goes with the resource."""
        for place in reversed(self._sandbox.created[1:]):
            await self._kube.delete(*place)
        await self.take(self.signs.step)

    async def end_hang(self) -> None:
        """Undoes the hang patch, so that a retry can finish."""
        if undo := self._undo_hang:
            self._undo_hang = None
            with suppress(ApiError):  # The field may be immutable.
                await self._patch(self.signs.step, undo)

    async def nudge(self) -> None:
        """Changes the object, which an operator that is not wedged would act on."""
        usual = {"metadata": {"annotations": {REQUESTED_AT: secrets.token_hex(4)}}}
        step, workload = self.signs.step, self._operator.workload
        self._trial.timeline.note("fault", "nudged", "changed the object")
        # The file's nudge is written for its own objects.
        patch = workload.nudge if isinstance(step.subject, dict) else None
        if patch:
            self._trial.timeline.note("fault", "edited", "the object gets the file's own nudge")
        try:
            with suppress(NotFound):
                await self._patch(step, patch or usual)
        except ApiError as error:
            raise WaitTimeout(f"the cluster refused the nudge: {error}") from None

    async def try_sibling(self) -> Sibling:
        """Creates a copy of the resource.

        The operator has answered if it writes to the copy, or starts a worker.
        """
        sandbox, signs, first = self._sandbox, self.signs, self._operator.workload.steps[0]
        name = f"{self._key(first).name[:40]}-sibling"
        workers = {pod.uid for pod in sandbox.workers()}
        created = await self._create(first, patched(first.subject, {"metadata": {"name": name}}))

        async def answered() -> bool:
            now = await self._kube.find(signs.subject(first).resource, sandbox.key(name))
            started = any(pod.uid not in workers for pod in sandbox.workers())
            return started or signs.written_by_operator(now) != signs.written_by_operator(created)

        with suppress(WaitTimeout):
            within = self._trial.timers.nudge / sandbox.stage.scale
            await sandbox.stage.eventually("an answer", answered, within, every=0.3)
            return Sibling(text="a sibling object was taken up", answered=True)
        return Sibling(text="a sibling object was ignored", answered=False)

    async def check(self, check: Sign | tuple[str, ...]) -> str:
        """Returns how the user's check failed, or "" if it passed."""
        if isinstance(check, Sign):
            return "" if self.signs.holds(check) else f"this does not hold: {check.text}"
        cluster, namespace = self._sandbox.cluster, self._sandbox.namespace
        # The command sees the trial's context alone, whichever is current in the user's file.
        view = await cluster.kubectl_command("config", "view", "--minify", "--flatten")
        with tempfile.TemporaryDirectory(prefix="midplan-check-") as folder:
            (kubeconfig := Path(folder, "kubeconfig")).write_text(await cluster.tools().run(*view))
            tools = replace(cluster.tools(), kubeconfig=kubeconfig)
            words = [word.replace(NAMESPACE, namespace) for word in check]
            try:
                limit = self._trial.timers.recovery
                await tools.run("env", f"NAMESPACE={namespace}", *words, timeout=limit)
            except ToolFailed as error:
                return f"its command {error.ending}"
            except MidplanError:
                return f"its command did not end in {limit:g}s"
        return ""

    async def _act(self, step: Step, hang: Json | None) -> bool:
        if step.action == "create":
            self._undo_hang = hang and reverse_patch(step.subject, hang)
            await self._create(step, patched(step.subject, hang or {}))
            return True
        watch, patch = self.signs.subject(step), step.patch or {}
        if hang:
            self._undo_hang = reverse_patch(patched(watch.get(self._key(step)), patch), hang)
        if hang or step.action == "patch":
            await self._patch(step, _both(patch, hang or {}))
        if step.action == "delete" and not await self._kube.delete(watch.resource, self._key(step)):
            # An operator may delete its own resource once that has finished.
            self.signs.accept_what_holds()
        return True

    async def _create(self, step: Step, manifest: Json) -> Json:
        return await self._sandbox.create_work(self.signs.subject(step).resource, manifest)

    async def _patch(self, step: Step, patch: Json) -> None:
        self.signs.our_annotations |= set((patch.get("metadata") or {}).get("annotations") or ())
        patch = filled_in(patch, self._sandbox.namespace)
        await self._kube.patch(self.signs.subject(step).resource, self._key(step), patch)

    def _key(self, step: Step) -> Key:
        subject = step.subject
        name = subject.name if isinstance(subject, Objects) else Key.of(subject).name
        return self._sandbox.key(name.replace(NAMESPACE, self._sandbox.namespace))


def _both(first: Json, second: Json) -> Json:
    """Returns one merge patch that does what the two do in turn. A null in either is kept."""
    shared = (
        key for key in second if isinstance(first.get(key), dict) and isinstance(second[key], dict)
    )
    return first | second | {key: _both(first[key], second[key]) for key in shared}
