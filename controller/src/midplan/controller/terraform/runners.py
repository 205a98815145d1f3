"""Runner pods: starting one, dialling it, and deleting those that are no longer wanted."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from midplan.base.durations import format_duration
from midplan.controller.janitor.rules import STUCK_REASONS, diagnose
from midplan.controller.terraform.api import CallRecord, Status, Terraform
from midplan.controller.terraform.fencing import runner_state, termination
from midplan.controller.terraform.ledger import Ledger
from midplan.controller.terraform.pod import PORT, RunnerOptions, runner_pod, server_name
from midplan.controller.terraform.runner import Runner, why_going
from midplan.controller.terraform.setbacks import Failed, Stalled
from midplan.controller.terraform.trust import Keys, Trust, encoded
from midplan.kube import ApiError, Client, Conflict, Json, Key, Pod, Unavailable
from midplan.kube.resources import PODS, SECRETS
from midplan.link import Endpoint, WorkerLost, dial
from midplan.runtime import Change, Informer, doing

TEMPLATE_DIGEST = "midplan.dev/template"
MAX_KEPT_AGE = 30 * 86400
_KILLED = (0, 137, 143)  # it was told to stop, and did not fail by itself


class Runners:
    def __init__(
        self, kube: Client, pods: Informer[Pod], trust: Trust, options: RunnerOptions
    ) -> None:
        self.options = options
        self.in_use: set[Key] = set()
        self.connected: set[Runner] = set()
        self._kube = kube
        self._pods = pods
        self._trust = trust
        self._by_owner: dict[str, set[Key]] = defaultdict(set)
        pods.on_change(self._index)

    @asynccontextmanager
    async def start(self, ledger: Ledger, kept: str | None) -> AsyncIterator[Runner]:
        """A healthy runner: the one kept from the last run if it is fit, or else a new one."""
        tf, keys = ledger.tf, await self._trust.keys()
        manifest = runner_pod(tf, secrets.token_hex(4), self.options)
        digest = keys.digest(runner_pod(tf, "", self.options))[:16]
        manifest["metadata"]["annotations"][TEMPLATE_DIGEST] = digest
        pod = self._pods.get(tf.sibling(kept)) if kept else None
        if pod and not _reusable(pod, digest):
            await self.delete(pod.key, pod.uid)
            pod = None
        key = pod.key if pod else Key.of(manifest)
        # A kept runner is already listening, or it is dead.
        patience = self.options.policy.connect_timeout if pod else self.options.start_timeout
        self.in_use.add(key)
        try:
            if pod is None:
                await self._create(manifest, keys)
                pod = await self._until_running(key, ledger)
            async with self.connect(pod, patience) as runner:
                yield runner
        except WorkerLost as lost:
            if lost.call == "Health":
                _blame_crash(self._pods.get(key))
            raise
        finally:
            self.in_use.discard(key)

    @asynccontextmanager
    async def connect(self, pod: Pod, patience: float) -> AsyncIterator[Runner]:
        """The dial: by pod IP, under the Policy, trusting only this pod's certificate."""
        keys = await self._trust.keys()
        own, ca = keys.controller, keys.authority.certificate
        endpoint = Endpoint(pod.status.pod_ip, PORT, server_name(pod), ca, own.certificate, own.key)
        async with dial(endpoint, self.options.policy) as link:
            runner = Runner(pod, link, self._pods)
            await runner.ready(patience)
            self.connected.add(runner)
            try:
                yield runner
            finally:
                self.connected.remove(runner)

    async def find(self, tf: Terraform, record: CallRecord) -> Pod | None:
        raw = await self._kube.find(PODS, tf.sibling(record.pod))
        return Pod.model_validate(raw) if raw and raw["metadata"]["uid"] == record.pod_uid else None

    async def sweep(self, tf: Terraform, status: Status) -> None:
        """Deletes each pod of `tf` that the stored `status` gives no reason to keep."""
        wanted = {status.kept_runner, status.open_apply and status.open_apply.pod}
        for pod in filter(None, map(self._pods.get, list(self._by_owner.get(tf.uid, ())))):
            if pod.metadata.name not in wanted and not pod.deleting:
                await self.delete(pod.key, pod.uid)

    async def delete(self, key: Key, uid: str) -> None:
        """Gracefully, so that tofu can save its state and unlock."""
        with suppress(Conflict):
            await self._kube.delete(PODS, key, uid=uid)

    async def _create(self, manifest: Json, keys: Keys) -> None:
        try:
            pod = Pod.model_validate(await self._kube.create(PODS, manifest))
            leaf = keys.authority.issue("runner", server=True, hosts=[server_name(pod)])
            ca = keys.authority.certificate
            # Made second and owned by the pod, so that no crash of ours can leave it behind.
            metadata = pod.key._asdict() | {"ownerReferences": [pod.as_owner(PODS)]}
            data = encoded(ca_crt=ca, tls_crt=leaf.certificate, tls_key=leaf.key)
            await self._kube.create(SECRETS, {"metadata": metadata, "data": data})
        except Unavailable:
            raise
        except ApiError as error:
            setback = Stalled if error.status in (400, 422) else Failed
            raise setback("RunnerNotStarted", f"The runner pod was refused: {error}") from None

    async def _until_running(self, key: Key, ledger: Ledger) -> Pod:
        def news(pod: Pod | None) -> object:
            return why_going(pod) or (pod and (_running(pod) or _obstacle(pod) != obstacle))

        obstacle = ""
        try:
            async with asyncio.timeout(self.options.start_timeout):
                await self._pods.until(key, bool)
                while True:
                    with doing("waiting for the pod"):
                        pod = await self._pods.until(key, news)
                    if pod is None or why_going(pod):
                        raise WorkerLost("Health", "POD_WATCH", why_going(pod))
                    if _running(pod):
                        return pod
                    obstacle = _obstacle(pod)
                    if obstacle.partition(":")[0] in STUCK_REASONS:
                        raise _not_started(obstacle)
                    if obstacle:  # an autoscaler may yet find it a node, so say why and wait on
                        await ledger.write(
                            ledger.next.progressing(f"Waiting for the runner: {obstacle}")
                        )
        except TimeoutError:
            waited = format_duration(self.options.start_timeout)
            raise _not_started(f"{obstacle or 'it is still pending'} (waited {waited})") from None

    def _index(self, change: Change[Pod]) -> None:
        if change.old and (owner := change.old.controller):
            self._by_owner[owner.uid].discard(change.key)
            if not self._by_owner[owner.uid]:
                del self._by_owner[owner.uid]
        if change.new and (owner := change.new.controller):
            self._by_owner[owner.uid].add(change.key)


def _running(pod: Pod) -> bool:
    return bool(pod.status.pod_ip and runner_state(pod).running)


def _obstacle(pod: Pod) -> str:
    if stuck := diagnose(pod, time.time(), grace=0):
        return f"{stuck.reason}: {stuck.message}"
    scheduled = pod.condition("PodScheduled")
    if scheduled and scheduled.status == "False":
        return f"{scheduled.reason}: {scheduled.message}"
    return ""


def _reusable(pod: Pod, digest: str) -> bool:
    born = pod.metadata.creation_timestamp
    young = born is not None and time.time() - born.timestamp() < MAX_KEPT_AGE
    same = pod.metadata.annotations.get(TEMPLATE_DIGEST) == digest
    return young and same and _running(pod) and not why_going(pod)


def _blame_crash(pod: Pod | None) -> None:
    """A runner that fails by itself before it serves will do so again: that is not a loss."""
    if pod is None or pod.deleting:
        return
    inits = ((c.name, c.state.terminated) for c in pod.status.init_container_statuses)
    for name, ended in [*inits, ("runner", termination(pod))]:
        if ended and ended.exit_code not in _KILLED:
            raise _not_started(
                f"container {name} exited with code {ended.exit_code}. {ended.message}"
            )


def _not_started(why: str) -> Failed:
    return Failed("RunnerNotStarted", f"The runner did not start: {why}".strip())
