"""A state has one owner. Only the owner applies to it, destroys it or deletes it.

The owner is the object that first applied to the state, or first found it to match its module. It
notes the state in its status. If the state is in a Secret, it also labels that with its name, which
every shard can see and only one object can do.
"""

from collections.abc import Iterator

from midplan.kube import Client, Json, Key, Object
from midplan.kube.resources import SECRETS
from midplan.runtime import Informer
from midplan.runtime.index import Index

from ..resource.status import OWNER_LABEL, TERRAFORMS, StateMark, Terraform
from ..resource.transitions import Stalled

NOT_OWNED = "StateNotOwned"
STATE_FINALIZER = "midplan.dev/state"
"""Keeps the state's Secret for as long as its owner lasts, even while their namespace goes."""


class Owners:
    def __init__(self, kube: Client, terraforms: Informer[Terraform]) -> None:
        self._kube = kube
        self._by_state = Index(terraforms, lambda tf: _names_of(tf.status.state))

    async def require(self, tf: Terraform, state: StateMark, *, claim: bool) -> None:
        """Raises Stalled if another object owns the state. `claim` makes a free one this one's."""
        key = secret_key(tf, state)
        secret = await self._kube.find(SECRETS, key) if key else None
        named = secret and owner_of(secret)
        if named and named != tf.metadata.name:
            if await self._kube.find(TERRAFORMS, tf.sibling(named)):
                raise _not_owned(tf, tf.sibling(named), state)
        elif not named and (owner := self._earlier_owner(tf, state)):
            raise _not_owned(tf, owner.key, state)
        if claim and secret and (claimed := _owned_by(secret, tf.metadata.name)) != secret:
            await self._kube.update(SECRETS, claimed)

    def _earlier_owner(self, tf: Terraform, state: StateMark) -> Terraform | None:
        """If two objects have both noted the state, the older one owns it."""
        rivals = [
            other
            for name in _names_of(state)
            for other in self._by_state.get(name)
            if other.uid != tf.uid and state.is_in_same_place(other.status.state)
        ]
        if state.is_in_same_place(tf.status.state):
            rivals = [other for other in rivals if _age(other) < _age(tf)]
        return min(rivals, key=_age, default=None)


async def release(kube: Client, key: Key, owner: str) -> None:
    """Takes the label and the finalizer off a state's Secret, unless it has a new owner."""
    secret = await kube.find(SECRETS, key)
    if secret and owner_of(secret) == owner:
        await kube.update(SECRETS, _owned_by(secret, None))


def owner_of(secret: Json) -> str | None:
    """Returns the name of the object that a state's Secret is labelled with."""
    return Object.model_validate(secret).metadata.labels.get(OWNER_LABEL)


def secret_key(tf: Terraform, state: StateMark | None) -> Key | None:
    """Returns the key of the state's Secret, if it is in one in the object's own namespace."""
    namespace, _, name = (state.secret if state else "").partition("/")
    return tf.sibling(name) if namespace == tf.metadata.namespace else None


def _owned_by(secret: Json, owner: str | None) -> Json:
    metadata = Object.model_validate(secret).metadata
    labels = {name: text for name, text in metadata.labels.items() if name != OWNER_LABEL}
    finalizers = [name for name in metadata.finalizers if name != STATE_FINALIZER]
    if owner:
        labels[OWNER_LABEL] = owner
        # The API server refuses a new finalizer on an object that is being deleted.
        if not metadata.deletion_timestamp or STATE_FINALIZER in metadata.finalizers:
            finalizers.append(STATE_FINALIZER)
    return secret | {"metadata": secret["metadata"] | {"labels": labels, "finalizers": finalizers}}


def _names_of(state: StateMark | None) -> Iterator[str]:
    return filter(None, (state.secret, state.lineage) if state else ())


def _age(tf: Terraform) -> tuple[str, Key]:
    return str(tf.metadata.creation_timestamp), tf.key


def _not_owned(tf: Terraform, owner: Key, state: StateMark) -> Stalled:
    message = (
        f"The state {state} belongs to the Terraform object {owner}, so this one writes nothing. "
        "Give this one a state of its own, with backendConfig. Or, to take the state over, turn "
        f"destroyResourcesOnDeletion off on {owner.name} and delete that."
    )
    return Stalled(NOT_OWNED, message, tf.spec.interval_seconds)
