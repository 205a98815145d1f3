"""What a run leaves for others to read: the outputs Secret and the readable plan.

Status keeps a keyed digest of each as it was written, so that a later edit is noticed.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from midplan.kube import ApiError, Client, Json, Object, Resource, Unavailable
from midplan.kube.resources import CONFIG_MAPS, SECRETS
from midplan.proto.v1.runner_pb2 import Output

from ..prerequisites.certificates import Certificates, secret_data
from ..resource.spec import Spec
from ..resource.status import TERRAFORMS, Terraform
from ..resource.transitions import Failed
from ..resource.writer import StatusWriter


def plan_name(tf: Terraform) -> str:
    return f"tfplan-{tf.spec.workspace}-{tf.metadata.name}"


def outputs_as_text(spec: Spec, outputs: Sequence[Output]) -> dict[str, str]:
    """Returns the outputs Secret's keys. A string is stored as it is, and other values as JSON.

    An output that is null has no key.
    """
    if spec.write_outputs_to_secret is None:
        return {}
    by_name, data = {output.name: output for output in outputs}, {}
    for entry in spec.write_outputs_to_secret.outputs or by_name:
        name, _, key = entry.partition(":")
        if (output := by_name.get(name)) is None:
            message = f"The module has no output {name}. It has: {', '.join(by_name) or 'none'}."
            raise Failed("OutputsWritingFailed", message)
        if output.too_large:
            message = (
                f"The output {name} has {output.size:,} bytes, and a Secret holds 1 MiB. "
                "List the other outputs in spec.writeOutputsToSecret.outputs."
            )
            raise Failed("OutputsWritingFailed", message)
        if (value := json.loads(output.json_value)) is not None:
            data[key or name] = value if isinstance(value, str) else output.json_value
    return data


@dataclass(frozen=True)
class Publisher:
    kube: Client
    certificates: Certificates

    async def write_outputs(
        self, writer: StatusWriter, outputs: Sequence[Output], *, destroyed: bool
    ) -> list[str]:
        """Returns the names of all the module's outputs, including those that are not stored."""
        tf, wanted = writer.tf, writer.tf.spec.write_outputs_to_secret
        names = sorted(output.name for output in outputs if output.json_value != "null")
        if wanted is None or tf.deleting or (destroyed and not names):
            if wanted and not tf.deleting:  # Whoever reads the outputs must wait for new ones.
                await self._delete(tf, SECRETS, wanted.name)
            writer.stage(outputs_digest=None)
            return []
        data = {key: text.encode() for key, text in outputs_as_text(tf.spec, outputs).items()}
        metadata = {"name": wanted.name, "labels": wanted.labels, "annotations": wanted.annotations}
        secret = await self._put(tf, SECRETS, metadata, secret_data(data), "OutputsWritingFailed")
        writer.stage(outputs_digest=await self._digest(tf, secret))
        return names

    async def write_plan(self, writer: StatusWriter, plan_id: str, readable: str) -> str:
        """Returns the ConfigMap's name."""
        tf, data = writer.tf, {"planID": plan_id, "tfplan": readable}
        stored = await self._put(
            tf, CONFIG_MAPS, {"name": plan_name(tf)}, data, "PlanWritingFailed"
        )
        writer.stage(plan_digest=await self._digest(tf, stored))
        return plan_name(tf)

    async def was_edited(self, writer: StatusWriter) -> bool:
        """Returns whether the outputs, or the plan that awaits approval, were edited or deleted."""
        tf, status = writer.tf, writer.status
        if status.plan.pending and status.plan_digest:
            plan = await self.kube.find(CONFIG_MAPS, tf.sibling(plan_name(tf)))
            return plan is None or await self._digest(tf, plan) != status.plan_digest
        outputs = tf.spec.write_outputs_to_secret
        converged = tf.ready or status.awaits_health_checks
        if outputs and converged and status.outputs_digest:
            secret = await self.kube.find(SECRETS, tf.sibling(outputs.name))
            return secret is None or await self._digest(tf, secret) != status.outputs_digest
        return False

    async def _digest(self, tf: Terraform, stored: Json) -> str:
        """Covers the data, and only those labels and annotations that the spec names."""
        outputs = tf.spec.write_outputs_to_secret if stored["kind"] == SECRETS.kind else None
        ours = [
            stored["metadata"].get(field, {}).get(name)
            for field in ("labels", "annotations")
            for name in sorted(getattr(outputs, field, ()))
        ]
        keys = await self.certificates.keys()
        return keys.digest(tf.uid, sorted(stored.get("data", {}).items()), ours)[:32]

    async def _delete(self, tf: Terraform, resource: Resource, name: str) -> None:
        if (old := await self.kube.find(resource, tf.sibling(name))) and _belongs_to(tf, old):
            await self.kube.delete(resource, tf.sibling(name), uid=old["metadata"]["uid"])

    async def _put(
        self, tf: Terraform, resource: Resource, metadata: Json, data: Json, reason: str
    ) -> Json:
        key = tf.sibling(metadata["name"])
        metadata |= {"namespace": key.namespace, "ownerReferences": [tf.as_owner(TERRAFORMS)]}
        what = f"{resource.kind} {key.name}"
        try:
            if (old := await self.kube.find(resource, key)) is None:
                return await self.kube.create(resource, {"metadata": metadata, "data": data})
            if not _belongs_to(tf, old):
                message = f"The {what} is not this object's. Delete it, or use another name."
                raise Failed(reason, message)
            for field in ("labels", "annotations"):  # Entries that others have added are kept.
                metadata[field] = old["metadata"].get(field, {}) | metadata.get(field, {})
            new = old | {"metadata": old["metadata"] | metadata, "data": data}
            return await self.kube.update(resource, new)
        except Unavailable:
            raise
        except ApiError as error:
            raise Failed(reason, f"Could not write the {what}: {error}") from None


def _belongs_to(tf: Terraform, raw: Json) -> bool:
    owner = Object.model_validate(raw).controller
    return owner is not None and (owner.kind, owner.name) == (TERRAFORMS.kind, tf.metadata.name)
