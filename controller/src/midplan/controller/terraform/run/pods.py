"""Starting runner pods, dialling them, and deleting those that are no longer needed."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from midplan.base.durations import format_duration
from midplan.controller.janitor.rules import STUCK_REASONS
from midplan.kube import ApiError, Client, Conflict, Json, Key, Pod, Unavailable
from midplan.kube.resources import PODS, SECRETS
from midplan.link import Endpoint, WorkerLost, dial
from midplan.proto.v1.runner_pb2 import PROTOCOL_CURRENT
from midplan.runtime import Change, Informer, doing
from midplan.runtime.index import Index

from ..prerequisites.certificates import Certificates, Keys, secret_data
from ..prerequisites.environment import Environment
from ..resource.status import CallRecord, Status, Terraform
from ..resource.transitions import Failed, Stalled
from ..resource.writer import StatusWriter
from .connection import Connection
from .pod_status import is_running, why_crashed, why_gone_or_deleting, why_pending
from .pod_template import PORT, RunnerOptions, runner_pod, server_name

TEMPLATE_DIGEST = "midplan.dev/template"
MAX_KEPT_AGE = 30 * 86400


class RunnerPods:
    def __init__(
        self, kube: Client, cache: Informer[Pod], certificates: Certificates, options: RunnerOptions
    ) -> None:
        self.options = options
        self.connections: set[Connection] = set()
        self.in_use: dict[Key, asyncio.Event] = {}
        """The pods that runs are using. Each event is set once the watch has shown its pod."""
        self._kube = kube
        self._cache = cache
        self._certificates = certificates
        self._by_owner = Index(cache, lambda pod: [pod.controller.uid] if pod.controller else [])
        cache.on_change(self._mark_seen)

    @asynccontextmanager
    async def start(
        self, writer: StatusWriter, kept: str | None, environment: Environment
    ) -> AsyncIterator[Connection]:
        """Connects to the pod that the last run kept, if it can be reused, or else to a new one."""
        tf, keys = writer.tf, await self._certificates.keys()
        manifest = runner_pod(tf, secrets.token_hex(4), self.options)
        # A running pod keeps a Secret's old value, and would stop redacting it once it changed.
        facts = environment.digest, self.options.proxy_variables, PROTOCOL_CURRENT
        digest = keys.digest(runner_pod(tf, "", self.options), facts)[:16]
        manifest["metadata"]["annotations"][TEMPLATE_DIGEST] = digest
        pod = self._cache.get(tf.sibling(kept)) if kept else None
        if pod and not _reusable(pod, digest, writer.clock()):
            await self.delete(pod)
            pod = None
        key = pod.key if pod else Key.of(manifest)
        self.in_use[key] = asyncio.Event()
        try:
            if pod is None:
                await self._create(manifest, keys)
                pod = await self._until_running(key, writer)
            async with self.connect(pod, new=key.name != kept) as connection:
                yield connection
        except WorkerLost as lost:
            # A runner that crashes before it serves will crash again, so it is not retried at once.
            if lost.call == "Health" and (crash := why_crashed(self._cache.get(key))):
                raise _not_started(crash) from None
            raise
        finally:
            del self.in_use[key]

    @asynccontextmanager
    async def connect(self, pod: Pod, *, new: bool) -> AsyncIterator[Connection]:
        """Dials the pod's IP under the Policy, and trusts only this pod's certificate."""
        keys, policy = await self._certificates.keys(), self.options.policy
        own, ca = keys.controller, keys.authority.certificate
        endpoint = Endpoint(pod.status.pod_ip, PORT, server_name(pod), ca, own.certificate, own.key)
        async with dial(endpoint, policy) as link:
            connection = Connection(pod, link, self._cache)
            # A pod that is being deleted fails its health check, but can still answer an Apply.
            if not why_gone_or_deleting(pod):
                timeout = self.options.start_timeout if new else policy.connect_timeout
                await connection.wait_until_healthy(timeout)
            self.connections.add(connection)
            try:
                yield connection
            finally:
                self.connections.remove(connection)

    async def find(self, tf: Terraform, record: CallRecord) -> Pod | None:
        raw = await self._kube.find(PODS, tf.sibling(record.pod))
        return Pod.model_validate(raw) if raw and raw["metadata"]["uid"] == record.pod_uid else None

    async def delete_unused(self, tf: Terraform, stored: Status) -> None:
        needed = {stored.kept_runner, stored.open_apply and stored.open_apply.pod}
        for pod in self._by_owner.get(tf.uid):
            if pod.metadata.name not in needed and not pod.deleting:
                await self.delete(pod)

    async def delete(self, pod: Pod) -> None:
        """Deletes the pod gracefully, so that tofu can save its state and unlock."""
        with suppress(Conflict):
            await self._kube.delete(PODS, pod.key, uid=pod.uid)

    async def _create(self, manifest: Json, keys: Keys) -> None:
        try:
            pod = Pod.model_validate(await self._kube.create(PODS, manifest))
            pair = keys.authority.issue("runner", server=True, hosts=[server_name(pod)])
            ca = keys.authority.certificate
            files = {"ca.crt": ca, "tls.crt": pair.certificate, "tls.key": pair.key}
            proxies = {name: url.encode() for name, url in self.options.proxy_variables.items()}
            data = secret_data(files | proxies)
            # The Secret is made second and owned by the pod, so a crash cannot leave it behind.
            metadata = pod.key._asdict() | {"ownerReferences": [pod.as_owner(PODS)]}
            await self._kube.create(SECRETS, {"metadata": metadata, "data": data})
        except Unavailable:
            raise
        except ApiError as error:
            problem = Stalled if error.status in (400, 422) else Failed
            raise problem("RunnerNotStarted", f"The runner pod was refused: {error}") from None

    async def _until_running(self, key: Key, writer: StatusWriter) -> Pod:
        def changed(pod: Pod | None) -> object:
            if pod is None or why_gone_or_deleting(pod):
                return True
            return is_running(pod) or why_pending(pod, writer.clock()) != obstacle

        obstacle = ""
        try:
            async with asyncio.timeout(self.options.start_timeout) as timeout:
                await self.in_use[key].wait()
                while True:
                    with doing("waiting for the pod"):
                        pod = await self._cache.until(key, changed)
                    if pod is None or why_gone_or_deleting(pod):
                        raise WorkerLost("Health", "POD_WATCH", why_gone_or_deleting(pod))
                    if is_running(pod):
                        return pod
                    obstacle = why_pending(pod, writer.clock())
                    if obstacle.partition(":")[0] in STUCK_REASONS:
                        raise _not_started(obstacle)
                    if obstacle:  # An autoscaler may yet add a node, so the wait goes on.
                        message = f"Waiting for the runner: {obstacle}"
                        await writer.write(writer.next.progressing(message))
        except TimeoutError:
            if not timeout.expired():
                raise
            waited = format_duration(self.options.start_timeout)
            raise _not_started(f"{obstacle or 'it is still pending'} (waited {waited})") from None

    def _mark_seen(self, change: Change[Pod]) -> None:
        if seen := self.in_use.get(change.key):
            seen.set()


def _reusable(pod: Pod, digest: str, now: float) -> bool:
    created = pod.metadata.creation_timestamp
    young = created is not None and now - created.timestamp() < MAX_KEPT_AGE
    same = pod.metadata.annotations.get(TEMPLATE_DIGEST) == digest
    return young and same and is_running(pod) and not why_gone_or_deleting(pod)


def _not_started(why: str) -> Failed:
    return Failed("RunnerNotStarted", f"The runner did not start: {why}".strip())
