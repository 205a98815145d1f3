"""Pure functions that decide what to do about a pod, from the pod, its node and the time."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from midplan.kube import Node, Pod

STUCK_REASONS = frozenset(
    {
        "CrashLoopBackOff",
        "CreateContainerConfigError",
        "CreateContainerError",
        "ErrImageNeverPull",
        "ErrImagePull",
        "ImagePullBackOff",
        "InvalidImageName",
        "RunContainerError",
    }
)
OWNER_KINDS = frozenset({"DaemonSet", "Job", "ReplicaSet", "StatefulSet", "Terraform"})
STALE_PHASES = frozenset({"Failed", "Unknown"})

STALE = "StaleControllerPodOnReadyNode"
VAULT_INIT_STUCK = "VaultInitStuck"
MOUNTS_CLAIM = "MountsClaim"


class Action(StrEnum):
    DELETE = "delete"
    FORCE_DELETE = "force-delete"
    RECYCLE = "recycle"
    REFUSE_FORCE_DELETE = "refuse-force-delete"


@dataclass(frozen=True)
class Diagnosis:
    reason: str
    message: str
    since: float
    """The start of the grace period, in seconds since the epoch."""


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str
    """The reason comes from a small fixed set, so that it can be a metric's label."""
    message: str


@dataclass(frozen=True)
class Wait:
    """The decision will change after this many seconds, and no event will announce it."""

    seconds: float


def decide(
    pod: Pod,
    node: Node | None,
    now: float,
    grace: float,
    stuck_reasons: frozenset[str] = STUCK_REASONS,
) -> Decision | Wait | None:
    """Returns None if there is nothing to do until the pod or its node changes."""
    # A pod's status can be trusted only while its kubelet is reporting, so the node must be
    # available.
    if not (_replaceable(pod) and available(node)):
        return None
    if pod.status.phase in STALE_PHASES:
        since = pod.metadata.deletion_timestamp or pod.metadata.creation_timestamp
        left = _grace_left(_seconds(since), now, grace)
        return Wait(left) if left else _remove_stale(pod)
    if pod.deleting:
        return None
    if found := diagnose(pod, now, grace, stuck_reasons):
        return Decision(Action.RECYCLE, found.reason, f"{found.reason}: {found.message}")
    waits = [_grace_left(early.since, now, grace) for early in _symptoms(pod, stuck_reasons)]
    return Wait(min(waits)) if waits else None


def diagnose(
    pod: Pod, now: float, grace: float, stuck_reasons: frozenset[str] = STUCK_REASONS
) -> Diagnosis | None:
    """Returns why the pod's containers are not running, once the grace period is over."""
    symptoms = _symptoms(pod, stuck_reasons)
    return next((found for found in symptoms if not _grace_left(found.since, now, grace)), None)


def suspect(pod: Pod, stuck_reasons: frozenset[str] = STUCK_REASONS) -> bool:
    """Returns False if `decide` would return None at any time and on any node.

    The check is cheap enough to filter every pod event.
    """
    unhealthy = pod.status.phase in STALE_PHASES or any(_symptoms(pod, stuck_reasons))
    return unhealthy and _replaceable(pod)


def available(node: Node | None) -> bool:
    """Returns whether the node's kubelet can be trusted.

    A cordoned node counts as available: it takes no new pods, but its kubelet still reports on the
    ones that it has.
    """
    return node is not None and node.ready and not (node.deleting or node.out_of_service)


def mounts_claim(pod: Pod) -> bool:
    """A generic ephemeral volume counts too, because Kubernetes makes a claim for it."""
    return any(
        volume.persistent_volume_claim is not None or volume.ephemeral is not None
        for volume in pod.spec.volumes
    )


def _replaceable(pod: Pod) -> bool:
    owner = pod.controller
    return bool(pod.spec.node_name) and owner is not None and owner.kind in OWNER_KINDS


def _remove_stale(pod: Pod) -> Decision:
    stale = f"{STALE}:{pod.spec.node_name}:{pod.status.phase}"
    if not pod.deleting:
        return Decision(Action.DELETE, STALE, stale)
    overdue = f"{stale}: still terminating after the grace period"
    if mounts_claim(pod):
        risk = "It mounts a claim, so a replacement could become a second writer"
        advice = "Force-delete it yourself once you know that it has stopped"
        return Decision(Action.REFUSE_FORCE_DELETE, MOUNTS_CLAIM, f"{overdue}. {risk}. {advice}")
    if finalizers := ", ".join(pod.metadata.finalizers):
        overdue += f". It will stay until its finalizers are removed: {finalizers}"
    return Decision(Action.FORCE_DELETE, STALE, overdue)


def _symptoms(pod: Pod, stuck_reasons: frozenset[str]) -> Iterator[Diagnosis]:
    # Init containers come first, because while one fails the other containers can only wait.
    for kind, containers in (
        ("init container", pod.status.init_container_statuses),
        ("container", pod.status.container_statuses),
    ):
        for container in containers:
            if (waiting := container.state.waiting) and waiting.reason in stuck_reasons:
                message = f"{kind} {container.name} is waiting: {waiting.message or waiting.reason}"
                # The API does not say when a container began to wait.
                yield Diagnosis(waiting.reason, message, _seconds(pod.metadata.creation_timestamp))
    if found := _vault_init(pod):
        yield found


def _vault_init(pod: Pod) -> Diagnosis | None:
    """Detects a Vault agent that cannot log in.

    It keeps retrying, so its container shows as running and never as waiting.
    """
    injected = pod.metadata.annotations.get("vault.hashicorp.com/agent-inject") == "true"
    if not injected or pod.status.phase != "Pending":
        return None
    for container in pod.status.init_container_statuses:
        if container.name == "vault-agent-init" and (running := container.state.running):
            since = _seconds(running.started_at or pod.metadata.creation_timestamp)
            message = "init container vault-agent-init has not finished. See its log"
            return Diagnosis(VAULT_INIT_STUCK, message, since)
    return None


def _grace_left(since: float, now: float, grace: float) -> float:
    # With no grace there is nothing to wait for, even if the API server's clock is ahead of ours.
    return max(since + grace - now, 0.0) if grace else 0.0


def _seconds(moment: datetime | None) -> float:
    return moment.timestamp() if moment else 0.0
