"""Reads a runner pod's status. Each `why_` function returns a reason, or "" if there is none."""

from midplan.controller.janitor.rules import diagnose
from midplan.kube import Pod
from midplan.kube.models import ContainerState, StateDetail

from .pod_template import CONTAINER

STATUS_UNKNOWN = "ContainerStatusUnknown"
"""The kubelet reports a container as terminated for this reason when it cannot find it."""
_KILLED = (0, 137, 143)  # These exit codes mean that it was stopped, and did not crash.


def is_running(pod: Pod) -> bool:
    return bool(pod.status.pod_ip and _runner_state(pod).running)


def why_pending(pod: Pod, now: float) -> str:
    if stuck := diagnose(pod, now, grace=0):
        return f"{stuck.reason}: {stuck.message}"
    scheduled = pod.condition("PodScheduled")
    if scheduled and scheduled.status == "False":
        return f"{scheduled.reason}: {scheduled.message}"
    return ""


def why_crashed(pod: Pod | None) -> str:
    if pod is None or pod.deleting:
        return ""
    inits = ((c.name, c.state.terminated) for c in pod.status.init_container_statuses)
    for name, ended in [*inits, (CONTAINER, termination(pod))]:
        if ended and ended.exit_code not in _KILLED:
            return f"container {name} exited with code {ended.exit_code}. {ended.message}"
    return ""


def why_gone(pod: Pod | None) -> str:
    if pod is None:
        return "its pod was deleted"
    if ended := termination(pod):
        return f"its container exited with code {ended.exit_code} ({ended.reason})"
    if pod.status.phase in ("Failed", "Succeeded"):
        return f"its pod ended: {pod.status.message or pod.status.reason or pod.status.phase}"
    return ""


def why_exited(pod: Pod | None) -> str:
    """Unlike `why_gone`, this ignores a status that is a guess, as the runner may yet answer."""
    ended = pod and termination(pod)
    return why_gone(pod) if pod is None or (ended and ended.reason != STATUS_UNKNOWN) else ""


def why_gone_or_deleting(pod: Pod | None) -> str:
    return why_gone(pod) or ("its pod is being deleted" if pod and pod.deleting else "")


def termination(pod: Pod) -> StateDetail | None:
    """Only a kubelet sets this. The control plane also sets the phase Failed, on a lost node."""
    return _runner_state(pod).terminated


def _runner_state(pod: Pod) -> ContainerState:
    """The container is found by name, because a sidecar may have been injected."""
    states = (c.state for c in pod.status.container_statuses if c.name == CONTAINER)
    return next(states, ContainerState())
