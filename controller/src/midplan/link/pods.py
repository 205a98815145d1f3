"""Turns a pod informer into the `gone` that a call takes."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from .calls import Gone
from .durations import format_duration

Pod = Any
"""A pod with the API's fields in snake_case, such as `midplan.kube.Pod` or `V1Pod`."""


class PodInformer(Protocol):
    """A cache of pods by (namespace, name). It gives None for a pod that it does not hold."""

    def get(self, key: Any, /) -> Pod: ...
    async def until(self, key: Any, holds: Callable[[Pod], object], /) -> Pod: ...


def pod_gone(
    pods: PodInformer, pod: Pod, *, container: str | None = None, cache_lag: float = 60.0
) -> Gone:
    """Fires once `pod` is deleted or replaced, or a container of it exits or restarts.

    Name the worker's `container` if the pod has sidecars. A pod that was only just created is not
    in the cache yet, so its absence counts only after it has been seen, or after `cache_lag`.
    """
    key = (pod.metadata.namespace, pod.metadata.name)
    restarts = {status.name: status.restart_count for status in _statuses(pod)}
    if container and restarts and container not in restarts:
        raise ValueError(f"the pod has no container {container}. It has: {', '.join(restarts)}")

    def is_ours(cached: Pod) -> bool:
        return cached is not None and cached.metadata.uid == pod.metadata.uid

    def why_gone(cached: Pod) -> str:
        if not is_ours(cached):
            return "its pod was deleted"
        for status in _statuses(cached):
            watched = container in (None, status.name)
            if watched and (reason := _why_stopped(status, restarts.get(status.name, 0))):
                return f"its container {status.name} {reason}"
        if cached.status.phase in ("Failed", "Succeeded"):
            return f"its pod ended: {cached.status.reason or cached.status.phase}"
        # A pod on a lost node is never deleted in full, so the request to delete it has to count.
        return "its pod is being deleted" if cached.metadata.deletion_timestamp else ""

    seen = is_ours(pods.get(key))

    async def gone() -> str:
        nonlocal seen
        if not seen:
            try:
                async with asyncio.timeout(cache_lag):
                    await pods.until(key, is_ours)
            except TimeoutError:
                return f"the informer has not seen its pod in {format_duration(cache_lag)}"
            seen = True
        return why_gone(await pods.until(key, why_gone))

    return gone


def _why_stopped(status: Any, restarts_before: int) -> str:
    if status.restart_count < restarts_before:  # The cache still shows an earlier container.
        return ""
    if status.restart_count > restarts_before:
        return "was restarted"
    if status.state.terminated:
        return f"exited with code {status.state.terminated.exit_code}"
    if status.state.waiting and status.state.waiting.reason == "CrashLoopBackOff":
        return "crashed"
    return ""


def _statuses(pod: Pod) -> Any:
    return pod.status.container_statuses or ()
