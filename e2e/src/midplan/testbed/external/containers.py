"""Tells a pod's own container from its sidecars."""

import re

from midplan.base.errors import suggest
from midplan.kube import Pod

DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_SIDECAR = re.compile(r"proxy|sidecar|envoy|exporter|metrics|fluent|log|reload|agent")


def with_main_first(pod: Pod, named: str | None) -> Pod:
    """Returns a copy that lists the main container first, which is the one that faults hit.

    The kubelet lists them by name.
    """
    main = named or pod.metadata.annotations.get(DEFAULT_CONTAINER)
    statuses = sorted(pod.status.container_statuses, key=lambda each: each.name != main)
    status = pod.status.model_copy(update={"container_statuses": tuple(statuses)})
    return pod.model_copy(update={"status": status})


def doubt_about_main(pod: Pod, named: str | None) -> str:
    """Returns why the main container cannot be told, or "" if it can."""
    names = [each.name for each in pod.status.container_statuses]
    if named and names and named not in names:
        return f"the pod {pod.key.name} has no container {named}. {suggest(named, names)}"
    if named or len(names) < 2 or pod.metadata.annotations.get(DEFAULT_CONTAINER) in names:
        return ""
    return (
        f"the pod {pod.key.name} has the containers {', '.join(sorted(names))}. Say which is not "
        f"a sidecar, as in {{selector: LABELS, container: NAME}}, or annotate the pod with "
        f"{DEFAULT_CONTAINER}"
    )


def likely_main(pod: Pod) -> str:
    """Guesses, for `midplan init` to write down. Most sidecars are proxies or ship logs."""
    names = [each.name for each in pod.status.container_statuses]
    if (default := pod.metadata.annotations.get(DEFAULT_CONTAINER)) in names:
        return str(default)
    return min(names, key=lambda name: (bool(_SIDECAR.search(name)), name), default="")
