"""A sandbox with its own namespace, controller and witness, and methods to observe them."""

import asyncio
import base64
import gzip
import hashlib
import math
import operator
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from json import loads
from typing import Any, TypeVar

from midplan.base.durations import format_duration
from midplan.base.errors import MidplanError
from midplan.chaos.witness import Hold, Witness, archive, serve_witness
from midplan.controller import policies
from midplan.controller.manifests import HTTP_PORT, LABELS, NAME, Install, controller_objects
from midplan.controller.terraform.prerequisites.backend import KubernetesBackend, Lock, lock_in
from midplan.controller.terraform.prerequisites.sources import FLUX_SOURCES
from midplan.controller.terraform.resource.crd import crd
from midplan.controller.terraform.resource.status import RUNNER_LABEL, TERRAFORMS, Terraform
from midplan.kube import Json, Key, Object, Pod, Resource, Selection
from midplan.kube.resources import CONFIG_MAPS, DEPLOYMENTS, EVENTS, LEASES, SECRETS
from midplan.link import Policy
from midplan.runtime import Informer
from midplan.runtime.conditions import REQUESTED_AT
from midplan.testbed.known_bad.image import controller_image
from midplan.testbed.stage import Sandbox, Stage, WaitTimeout, watching
from midplan.testbed.stage.pods import is_running, parse_metrics
from midplan.testbed.trial.timers import Timers

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """How a sandbox's controller differs from the usual one."""

    policy: Policy = field(default_factory=lambda: policies.resolve("hardened"))
    timers: Timers = field(default_factory=Timers)
    variables: Mapping[str, str] = field(default_factory=dict)
    command: Sequence[str] = ()
    replicas: int = 1
    kubeconfig: str | None = None
    """The text of a kubeconfig that the controller is to use, such as a fault proxy's."""
    runner_lease: float = 15.0
    """How long a runner's Lease lasts, before MIDPLAN_TIME_SCALE."""


class ReferenceSandbox(Sandbox):
    """`open_reference` creates this sandbox.

    Its methods take the names of objects in its namespace.
    """

    def __init__(self, stage: Stage, namespace: str, witness: Witness, setup: Setup) -> None:
        super().__init__(stage, namespace)
        self.witness = witness
        self.timers = setup.timers.scaled(stage.scale)
        self.policy = self.timers.shorten(setup.policy)
        self.runner_lease = max(setup.runner_lease * stage.scale, 5.0)
        self.terraforms = Informer(self.kube, TERRAFORMS, Terraform.model_validate, self.here)
        self.leases = Informer(self.kube, LEASES, dict, self.here)
        self.states = Informer(self.kube, SECRETS, _resource_ids, Selection(namespace, "tfstate"))
        self.events = Informer(self.kube, EVENTS, dict, self.here)

    async def put(self, resource: Resource, name: str, **body: Any) -> Json:
        return await self.kube.apply(resource, {"metadata": self.key(name)._asdict(), **body})

    async def create(self, name: str, files: Mapping[str, str] | None = None, **spec: Any) -> None:
        """Creates a Terraform object.

        Unless `spec` names a source, the source is a ConfigMap of `files`, or by default of the
        witness's module.
        """
        if "sourceRef" not in spec:
            await self.put(CONFIG_MAPS, name, data=files or self.witness.module(name))
        await self.kube.create(TERRAFORMS, self.manifest(name, **spec))

    def manifest(self, name: str, **spec: Any) -> Json:
        defaults = {
            "sourceRef": {"kind": "ConfigMap", "name": name},
            "interval": "1h",
            "retryInterval": format_duration(self.timers.retry_interval),
            "approvePlan": "auto",
            "runnerTerminationGracePeriodSeconds": math.ceil(self.timers.grace_period),
        }
        names = {"apiVersion": TERRAFORMS.api_version, "kind": TERRAFORMS.kind}
        return names | {"metadata": self.key(name)._asdict(), "spec": defaults | spec}

    async def publish(
        self, name: str, files: Mapping[str, str | bytes], kind: str = "GitRepository"
    ) -> Json:
        """Publishes an artifact as Flux's source-controller would, and returns its sourceRef.

        The witness serves the artifact.
        """
        resource = FLUX_SOURCES[kind]
        await self.stage.install_stub_crd(resource)
        body = self.witness.artifacts[name] = archive(files)
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        url, revision = f"{self.witness.url}/{name}/upload", f"main@{digest[:19]}"
        artifact = {"url": url, "revision": revision, "digest": digest, "size": len(body)}
        await self.put(resource, name)
        await self.kube.patch(
            resource, self.key(name), {"status": {"artifact": artifact}}, "status"
        )
        return {"kind": kind, "name": name}

    async def edit(self, name: str, **spec: Any) -> None:
        await self.kube.patch(TERRAFORMS, self.key(name), {"spec": spec})

    async def keep_approving(self, name: str) -> None:
        """Plays the person who approves each plan that waits, for as long as it is left to run."""
        while True:
            tf = await self.terraforms.until(self.key(name), asks_for_approval)
            assert tf
            await self.edit(name, approvePlan=tf.status.plan.pending)
            await self.terraforms.until(self.key(name), partial(operator.is_not, tf))

    async def nudge(self, name: str) -> str:
        token = secrets.token_hex(4)
        patch = {"metadata": {"annotations": {REQUESTED_AT: token}}}
        await self.kube.patch(TERRAFORMS, self.key(name), patch)
        return token

    async def handled(self, name: str) -> Terraform:
        """Nudges the object, and waits until a reconcile that saw the nudge has concluded."""
        token = await self.nudge(name)
        return await self.until(name, lambda tf: tf.status.last_handled_reconcile_at == token)

    async def until(
        self, name: str, holds: Callable[[Terraform], object], within: float = 90.0
    ) -> Terraform:
        with suppress(TimeoutError):
            async with asyncio.timeout(within * self.stage.scale):
                if found := await self.terraforms.until(self.key(name), lambda t: t and holds(t)):
                    return found
        last = self.terraforms.get(self.key(name))
        raise WaitTimeout(
            f"gave up on {self.key(name)}, whose status is {last and last.status.wire()}"
        )

    async def reached(self, hold: Hold) -> None:
        await self._wait("tofu to reach the witness", hold.reached.wait)

    async def reason(self, name: str, reason: str, within: float = 90.0) -> str:
        """Waits for Ready to give this reason, and returns its message."""
        tf = await self.until(
            name, lambda t: (c := t.status.condition("Ready")) and c.reason == reason, within
        )
        return next(c.message for c in tf.status.conditions if c.type == "Ready")

    async def ready(self, name: str, within: float = 90.0) -> Terraform:
        return await self.until(name, lambda tf: tf.ready, within)

    def is_worker(self, pod: Pod) -> bool:
        return RUNNER_LABEL in pod.metadata.labels

    def runners(self, name: str) -> list[Pod]:
        return [pod for pod in self.pods.values() if pod.metadata.labels.get(RUNNER_LABEL) == name]

    async def runner(self, name: str) -> Pod:
        """Waits until the object has exactly one runner pod that is running and not terminating."""

        def find() -> Pod | None:
            live = [p for p in self.runners(name) if is_running(p) and not p.deleting]
            return live[0] if len(live) == 1 else None

        return await self.stage.eventually(f"a runner for {name}", find)

    async def controllers(self, count: int = 1) -> list[Pod]:
        async def find() -> list[Pod] | None:
            ready = self._ready_controllers()
            return ready if len(ready) >= count else None

        return await self._wait(f"the controller in {self.namespace}", find)

    async def leader(self) -> Pod:
        async def find() -> Pod | None:
            for pod in self._ready_controllers():
                with suppress(MidplanError):  # The pod may have just died.
                    if (await self.metrics(pod)).get("leader_election_master_status"):
                        return pod
            return None

        return await self._wait("a leader", find)

    async def metrics(self, pod: Pod) -> dict[str, float]:
        return parse_metrics(await self.cluster.fetch(pod, HTTP_PORT, "/metrics"), "terraform")

    async def reconciles(self, pod: Pod) -> list[Json]:
        """Returns what each busy worker of the controller's queue is doing."""
        return list(loads(await self.cluster.fetch(pod, HTTP_PORT, "/debug/workers"))["workers"])

    async def lock(self, name: str) -> Lock | None:
        return lock_in(await self.kube.find(LEASES, self.lease(name)))

    def lease(self, name: str) -> Key:
        """Returns the key of the Lease that locks the object's state."""
        if tf := self.terraforms.get(self.key(name)):
            return KubernetesBackend(self.kube, tf).lease
        return self.key(f"lock-tfstate-default-{name}")

    async def leaks(self, *names: str) -> list[str]:
        """Returns what these objects have left behind, once they have had time to clean up."""
        # This loop does not use `poll`, whose timeout could cut a check short and make it look
        # clean. Each API call within a check has its own deadline.
        deadline = time.monotonic() + self.timers.cleanup
        while True:
            final_check = time.monotonic() >= deadline
            found = await self.leaks_now(*names)
            if final_check or not found:
                return found
            await asyncio.sleep(0.1 * self.stage.scale)

    async def leaks_now(self, *names: str) -> list[str]:
        found = [leak for name in names for leak in await self._leaks(name)]
        in_progress = (await self.metrics(await self.leader()))["midplan_runs_in_progress"]
        return [*found, "a slot"] if in_progress else found

    async def _wait(self, what: str, probe: Callable[[], Awaitable[T | None]]) -> T:
        """If time runs out, the error also describes the objects and the pods."""
        try:
            return await self.stage.eventually(what, probe, 90)
        except WaitTimeout as error:
            states = {tf.key.name: tf.status.condition("Ready") for tf in self.terraforms.values()}
            raise WaitTimeout(f"{error}. Objects: {states}\n{await self.describe()}") from None

    def _ready_controllers(self) -> list[Pod]:
        ours = (pod for pod in self.pods.values() if LABELS.items() <= pod.metadata.labels.items())
        return [pod for pod in ours if pod.ready and not pod.deleting]

    async def _leaks(self, name: str) -> list[str]:
        # A terminating pod is not the controller's leak, since a lost node may never confirm its
        # end.
        pods = self.runners(name)
        leaks = [f"the pod {pod.metadata.name}" for pod in pods if not pod.deleting]
        for resource in SECRETS, LEASES:
            listing = await self.kube.list(resource, Selection(self.namespace, metadata_only=True))
            for item in map(Object.model_validate, listing.items):
                owned = item.controller and item.controller.uid in {pod.uid for pod in pods}
                if item.metadata.name.startswith(f"{name}-runner-") and not owned:
                    leaks.append(f"the {resource.kind} {item.metadata.name}")
        if lock := await self.lock(name):
            leaks.append(f"the lock {lock}")
        return leaks


def asks_for_approval(tf: Terraform | None) -> bool:
    return tf is not None and tf.status.plan.pending not in (None, tf.spec.approve_plan)


def _resource_ids(secret: Json) -> list[str]:
    """Keeps only the IDs in a state, since the rest of it may be secret."""
    with suppress(KeyError, OSError, TypeError, ValueError):
        state = loads(gzip.decompress(base64.b64decode(secret["data"]["tfstate"])))
        effects = (each for each in state["resources"] if each["type"] == "terraform_data")
        return [one["attributes"]["id"] for each in effects for one in each["instances"]]
    return []


@asynccontextmanager
async def open_reference(
    stage: Stage, prefix: str, setup: Setup | None = None
) -> AsyncIterator[ReferenceSandbox]:
    setup = setup or Setup()
    image = await controller_image(stage.cluster, setup.command)
    await stage.cluster.apply([crd()])
    async with AsyncExitStack() as stack:
        namespace = await stack.enter_async_context(stage.namespace(prefix))
        addresses = stage.cluster.host_address, stage.cluster.advertised_address
        witness = await stack.enter_async_context(serve_witness(*addresses))
        sandbox = ReferenceSandbox(stage, namespace, witness, setup)
        stack.push_async_callback(_tear_down, sandbox)
        informers = sandbox.terraforms, sandbox.pods, sandbox.leases, sandbox.states, sandbox.events
        await stack.enter_async_context(watching(stage, informers))
        objects = [
            each if "namespace" in each["metadata"] else await stage.owned_by(namespace, each)
            for each in _objects(sandbox, setup, image)
        ]
        await stage.cluster.apply(objects)
        await sandbox.controllers(setup.replicas)
        yield sandbox


def _objects(sandbox: ReferenceSandbox, setup: Setup, image: str) -> list[Json]:
    scale = sandbox.stage.scale
    variables = {
        "MIDPLAN_ALLOW_CHAOS": "true",
        "MIDPLAN_FENCING_DELAY": format_duration(sandbox.timers.fencing_delay),
        "MIDPLAN_LEASE_DURATION": format_duration(sandbox.timers.lease_duration),
        "MIDPLAN_RUNNER_LEASE_DURATION": format_duration(sandbox.runner_lease),
        "MIDPLAN_RUNNER_START_TIMEOUT": format_duration(60 * scale),
        "MIDPLAN_API_TIMEOUT": format_duration(30 * scale),
        **setup.variables,
    }
    if setup.kubeconfig:
        variables["KUBECONFIG"] = "/midplan/policy/kubeconfig"
    variables["MIDPLAN_NAMESPACE"] = sandbox.namespace
    install = Install(
        sandbox.policy,
        namespace=sandbox.namespace,
        runner_namespaces=[sandbox.namespace],
        variables=variables,
        image=image,
        command=setup.command,
        replicas=setup.replicas,
    )
    objects = controller_objects(install)
    if setup.kubeconfig:
        ours, theirs = (
            f"//{sandbox.cluster.host_address}:",
            f"//{sandbox.cluster.advertised_address}:",
        )
        files = next(o for o in objects if o["kind"] == "ConfigMap")["data"]
        files["kubeconfig"] = setup.kubeconfig.replace(ours, theirs)
    return objects


async def _tear_down(sandbox: ReferenceSandbox) -> None:
    """Deletes the controller and its objects, and removes their finalizers.

    The controller is deleted with the namespace, so nothing else would remove them.
    """
    kube, states = sandbox.kube, Selection(sandbox.namespace, "tfstate")
    with suppress(MidplanError):  # An error here must not hide the one that ended the block.
        await kube.delete(DEPLOYMENTS, sandbox.key(NAME))
        # The objects are deleted first, because a finalizer cannot be added back during a deletion.
        await kube.delete_collection(TERRAFORMS, sandbox.here)
        await kube.delete_collection(SECRETS, states)
        for resource, selection in (TERRAFORMS, sandbox.here), (SECRETS, states):
            for raw in (await kube.list(resource, selection)).items:
                with suppress(MidplanError):
                    await kube.patch(resource, Key.of(raw), {"metadata": {"finalizers": None}})
