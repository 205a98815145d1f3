"""Runner pods: starting one, and deleting those that are no longer wanted."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from midplan.base.durations import format_duration
from midplan.controller.janitor.rules import STUCK_REASONS
from midplan.controller.terraform.api import CallRecord, Status, Terraform
from midplan.controller.terraform.ledger import Ledger
from midplan.controller.terraform.pod import RunnerOptions, runner_pod, server_name
from midplan.controller.terraform.pod_state import (
    is_running,
    why_crashed,
    why_gone_or_deleting,
    why_pending,
)
from midplan.controller.terraform.setbacks import Failed, Stalled
from midplan.controller.terraform.trust import Keys, Trust, encoded
from midplan.kube import ApiError, Client, Conflict, Json, Key, Pod, Unavailable
from midplan.kube.resources import PODS, SECRETS
from midplan.link import WorkerLost
from midplan.runtime import Change, Informer, doing

TEMPLATE_DIGEST = "midplan.dev/template"
MAX_KEPT_AGE = 30 * 86400


class Runners:
    def __init__(
        self, kube: Client, pods: Informer[Pod], trust: Trust, options: RunnerOptions
    ) -> None:
        self.options = options
        self.in_use: dict[Key, asyncio.Event] = {}
        """Each is set once the watch has shown the pod, which may have gone again since."""
        self._kube = kube
        self._pods = pods
        self._trust = trust
        self._by_owner: dict[str, set[Key]] = defaultdict(set)
        pods.on_change(self._index)

    @asynccontextmanager
    async def start(
        self, ledger: Ledger, kept: str | None, secrets_in_environment: Sequence[str]
    ) -> AsyncIterator[Pod]:
        """A running pod: the one kept from the last run if it is fit, or else a new one."""
        tf, keys = ledger.tf, await self._trust.keys()
        manifest = runner_pod(tf, secrets.token_hex(4), self.options)
        # A pod never sees a Secret change, and would stop striking the old value from its logs.
        digest = keys.digest(runner_pod(tf, "", self.options), *secrets_in_environment)[:16]
        manifest["metadata"]["annotations"][TEMPLATE_DIGEST] = digest
        pod = self._pods.get(tf.sibling(kept)) if kept else None
        if pod and not _reusable(pod, digest):
            await self.delete(pod.key, pod.uid)
            pod = None
        key = pod.key if pod else Key.of(manifest)
        self.in_use[key] = asyncio.Event()
        try:
            if pod is None:
                await self._create(manifest, keys)
                pod = await self._until_running(key, ledger)
            yield pod
        except WorkerLost as lost:
            # A runner that fails by itself before it serves will do so again: that is not a loss.
            if lost.call == "Health" and (crash := why_crashed(self._pods.get(key))):
                raise _not_started(crash) from None
            raise
        finally:
            del self.in_use[key]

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
            return why_gone_or_deleting(pod) or (
                pod and (is_running(pod) or why_pending(pod) != obstacle)
            )

        obstacle = ""
        try:
            async with asyncio.timeout(self.options.start_timeout) as timer:
                await self.in_use[key].wait()
                while True:
                    with doing("waiting for the pod"):
                        pod = await self._pods.until(key, news)
                    if pod is None or why_gone_or_deleting(pod):
                        raise WorkerLost("Health", "POD_WATCH", why_gone_or_deleting(pod))
                    if is_running(pod):
                        return pod
                    obstacle = why_pending(pod)
                    if obstacle.partition(":")[0] in STUCK_REASONS:
                        raise _not_started(obstacle)
                    if obstacle:  # an autoscaler may yet find it a node, so say why and wait on
                        await ledger.write(
                            ledger.next.progressing(f"Waiting for the runner: {obstacle}")
                        )
        except TimeoutError:
            if not timer.expired():
                raise
            waited = format_duration(self.options.start_timeout)
            raise _not_started(f"{obstacle or 'it is still pending'} (waited {waited})") from None

    def _index(self, change: Change[Pod]) -> None:
        if seen := self.in_use.get(change.key):
            seen.set()
        if change.old and (owner := change.old.controller):
            self._by_owner[owner.uid].discard(change.key)
            if not self._by_owner[owner.uid]:
                del self._by_owner[owner.uid]
        if change.new and (owner := change.new.controller):
            self._by_owner[owner.uid].add(change.key)


def _reusable(pod: Pod, digest: str) -> bool:
    born = pod.metadata.creation_timestamp
    young = born is not None and time.time() - born.timestamp() < MAX_KEPT_AGE
    same = pod.metadata.annotations.get(TEMPLATE_DIGEST) == digest
    return young and same and is_running(pod) and not why_gone_or_deleting(pod)


def _not_started(why: str) -> Failed:
    return Failed("RunnerNotStarted", f"The runner did not start: {why}".strip())
