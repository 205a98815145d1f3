"""What a deletion waits for before its destroy, and how the object finally goes."""

from dataclasses import dataclass

from midplan.kube import Client, Key, Object, Selection
from midplan.kube.resources import NAMESPACES

from .prerequisites.backend import KubernetesBackend
from .prerequisites.dependencies import require_no_dependants
from .prerequisites.owners import release, secret_key
from .resource.status import TERRAFORMS, Terraform
from .resource.transitions import Stalled, Waiting
from .resource.writer import StatusWriter


@dataclass(frozen=True)
class Deletion:
    kube: Client

    async def require_ready_to_destroy(self, writer: StatusWriter) -> None:
        tf = writer.tf
        if await is_terminating(self.kube, tf.metadata.namespace):
            state = writer.status.state
            message = (
                "The namespace is being deleted, and can start no runner. So the resources still "
                f"exist. Their state {state} stays for as long as this object does: save it, and "
                "destroy them from elsewhere."
            )
            raise Stalled("NamespaceTerminating", message)
        if tf.spec.plan_only:
            raise Stalled("PlanOnly", "To destroy its resources, set spec.planOnly to false.")
        if "foregroundDeletion" in tf.metadata.finalizers:
            message = "Waiting for the garbage collector, which would delete a new runner."
            raise Waiting("Finalizing", message, requeue_after=1)
        # The API server is asked because the objects of every shard count.
        listing = await self.kube.list(TERRAFORMS, Selection(tf.metadata.namespace))
        others = [Terraform.model_validate(raw) for raw in listing.items]
        require_no_dependants(tf, others)
        if heir := next((other for other in others if self._is_heir(other, tf)), None):
            message = (
                f"{heir.metadata.name} uses the same state, as it would after a rename. "
                "To destroy the resources all the same, delete that object first."
            )
            raise Waiting("StateShared", message)

    async def go_without_applying(self, writer: StatusWriter) -> None:
        """Whatever is in the state of an object that never applied is not its own to destroy."""
        backend = KubernetesBackend.of(self.kube, writer.tf)
        if backend and await backend.is_unused():
            await backend.delete()
            await self.finalize(writer, "It never applied, so it had nothing to destroy.")
            return
        writer.warn("DestroySkipped", "It never applied, so it goes without its destroy.")
        await self.finalize(writer)

    async def go_after_destroy(self, writer: StatusWriter, doubt: str) -> None:
        """`doubt` says why the state may have lacked resources, if it may."""
        tf, backend = writer.tf, KubernetesBackend.of(self.kube, writer.tf)
        if doubt:
            writer.warn("StateLost", f"Resources may be left. {doubt}")
            await self.finalize(writer, "Destroyed only what its state still held.")
        elif tf.spec.targets:  # The other resources are left, so their state has to stay.
            await self.finalize(writer, "Destroyed its targets.")
        else:
            if backend:
                await backend.delete()
            await self.finalize(writer, "Destroyed its resources.")

    async def finalize(
        self, writer: StatusWriter, outcome: str = "Left its resources and state alone."
    ) -> None:
        tf, backend = writer.tf, KubernetesBackend.of(self.kube, writer.tf)
        if writer.status.calls and (backend is None or await backend.lock()):
            # The call records are deleted with the object, and then no lock can be shown as ours.
            message = "A lost runner may have left the state locked: see tofu force-unlock."
            writer.warn("StateLocked", message)
        if key := secret_key(tf, writer.status.state):
            await release(self.kube, key, tf.metadata.name)
        writer.event("Finalized", outcome)
        await writer.set_finalizer(False)

    def _is_heir(self, other: Terraform, tf: Terraform) -> bool:
        backend = KubernetesBackend.of(self.kube, other)
        same_state = backend is not None and backend.secret == secret_key(tf, tf.status.state)
        return same_state and not (other.deleting or other.spec.only_plans)


async def is_terminating(kube: Client, namespace: str) -> bool:
    return Object.model_validate(await kube.get(NAMESPACES, Key("", namespace))).deleting
