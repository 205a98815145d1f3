"""`dependsOn`: an object waits for its dependencies, and is destroyed before them."""

from collections.abc import Callable

from midplan.kube import Client, Key
from midplan.runtime import Informer

from ..resource.status import TERRAFORMS, Terraform
from ..resource.transitions import Stalled, Waiting


async def require_dependencies(kube: Client, cache: Informer[Terraform], tf: Terraform) -> None:
    if cycle := find_cycle(tf, cache.get):
        message = f"dependsOn forms a cycle: {' -> '.join(cycle)}. Remove one of its links."
        raise Stalled("DependencyCycle", message)
    for ref in tf.spec.depends_on:
        raw = await kube.find(TERRAFORMS, tf.sibling(ref.name))  # It may be in another shard.
        dependency = Terraform.model_validate(raw) if raw else None
        if dependency is None:
            state = "does not exist"
        elif not dependency.ready:
            state = "is suspended" if dependency.spec.suspend else "is not ready"
        elif dependency.spec.destroy and not tf.spec.destroy:
            state = "has been destroyed by its spec.destroy"
        else:
            continue
        raise Waiting("DependencyNotReady", f"Waiting for the dependency {ref.name}: it {state}.")


def require_no_dependants(tf: Terraform, in_namespace: list[Terraform]) -> None:
    others = {other.key: other for other in in_namespace}
    dependants = [
        other.metadata.name
        for other in others.values()
        if other.key != tf.key and tf.key.name in (ref.name for ref in other.spec.depends_on)
    ]
    if not dependants:
        return
    if len(cycle := find_cycle(tf, others.get)) > 2:
        message = (
            f"dependsOn forms a cycle, so none of these can go first: {' -> '.join(cycle)}."
            f" To destroy {cycle[0]} first, remove it from the dependsOn of {cycle[-2]}."
        )
        raise Waiting("DependencyCycle", message)
    message = f"Waiting for what depends on this to go: delete {', '.join(dependants[:10])}."
    raise Waiting("DeletionBlockedByDependants", message)


def find_cycle(tf: Terraform, lookup: Callable[[Key], Terraform | None]) -> list[str]:
    """Returns the shortest chain of names from `tf` back to itself, or an empty list."""
    start = tf.metadata.name
    reached_from: dict[str, str] = {}
    frontier = [tf]
    for current in frontier:
        for ref in current.spec.depends_on:
            if ref.name not in reached_from:
                reached_from[ref.name] = current.metadata.name
                frontier += filter(None, [lookup(tf.sibling(ref.name))])
    if start not in reached_from:
        return []
    chain = [start, reached_from[start]]
    while chain[-1] != start:
        chain.append(reached_from[chain[-1]])
    return chain[::-1]
