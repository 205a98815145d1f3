"""The janitor deletes pods that stay Failed or Unknown after their node is Ready again.

It also deletes pods that cannot start, so that their owner replaces them.
"""

from collections.abc import Callable
from typing import Any

from midplan.controller.janitor.reconciler import Janitor, JanitorOptions
from midplan.kube import Node, Pod
from midplan.runtime import Informer, Manager

__all__ = ["JanitorOptions", "add_janitor"]


def add_janitor(
    manager: Manager,
    pods: Informer[Pod],
    nodes: Informer[Node],
    options: JanitorOptions,
    protected: Callable[[Pod], bool] = lambda pod: False,
    **controller_options: Any,
) -> None:
    """Adds the janitor to the manager.

    It may delete any pod in `pods`, except while `protected` returns True for that pod.
    """
    janitor = Janitor(manager, pods, nodes, options, protected)
    controller = manager.controller("janitor", janitor.reconcile, **controller_options)
    controller.watch(pods, janitor.pod_changed)
    controller.watch(nodes, janitor.node_changed)
