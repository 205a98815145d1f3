"""What a run leaves for people to read: the outputs Secret and the readable plan.

Status keeps a keyed digest of each as it was written, by which a later edit is noticed.
"""

import base64
import json
from collections.abc import Sequence

from midplan.controller.terraform.api import TERRAFORMS, Terraform
from midplan.controller.terraform.ledger import Ledger
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.setbacks import Failed
from midplan.kube import ApiError, Client, Json, Key, Object, Resource, Unavailable
from midplan.kube.resources import CONFIG_MAPS, SECRETS
from midplan.proto.v1.runner_pb2 import Output


async def write_outputs(parts: Parts, ledger: Ledger, outputs: Sequence[Output]) -> list[str]:
    """Strings are stored as they are, and other values as JSON. Returns the outputs' names."""
    tf = ledger.tf
    wanted = tf.spec.write_outputs_to_secret
    if wanted is None or tf.deleting or tf.spec.destroy:
        ledger.status = ledger.status.replace(outputs_digest=None)
        return []
    values = {output.name: output.json_value for output in outputs}
    data = {}
    for entry in wanted.outputs or values:
        name, _, key = entry.partition(":")
        if name not in values:
            message = f"The module has no output {name}. It has: {', '.join(values) or 'none'}."
            raise Failed("OutputsWritingFailed", message)
        value = json.loads(values[name])
        text = value if isinstance(value, str) else values[name]
        data[key or name] = base64.b64encode(text.encode()).decode()
    metadata = {"name": wanted.name, "labels": wanted.labels, "annotations": wanted.annotations}
    secret = await _put(parts.kube, tf, SECRETS, metadata, data, "OutputsWritingFailed")
    ledger.status = ledger.status.replace(outputs_digest=await _digest(parts, tf, secret))
    return sorted(values)


async def write_plan(parts: Parts, ledger: Ledger, plan_id: str, readable: str) -> str:
    """Returns the ConfigMap's name."""
    tf, name = ledger.tf, plan_name(ledger.tf)
    data = {"planID": plan_id, "tfplan": readable}
    stored = await _put(parts.kube, tf, CONFIG_MAPS, {"name": name}, data, "PlanWritingFailed")
    ledger.status = ledger.status.replace(plan_digest=await _digest(parts, tf, stored))
    return name


def plan_name(tf: Terraform) -> str:
    return f"tfplan-{tf.spec.workspace}-{tf.metadata.name}"


async def needs_rewriting(parts: Parts, ledger: Ledger) -> bool:
    """Whether the outputs, or the plan that awaits approval, have been edited or deleted."""
    tf, status = ledger.tf, ledger.status
    if status.plan.pending and status.plan_digest:
        plan = await parts.kube.find(CONFIG_MAPS, tf.sibling(plan_name(tf)))
        return plan is None or await _digest(parts, tf, plan) != status.plan_digest
    outputs = tf.spec.write_outputs_to_secret
    if outputs and tf.ready and (status.outputs_digest or status.available_outputs):
        secret = await parts.kube.find(SECRETS, tf.sibling(outputs.name))
        # The first release kept no digest. There is one after the next run.
        return secret is None or status.outputs_digest not in (
            None,
            await _digest(parts, tf, secret),
        )
    return False


async def _digest(parts: Parts, tf: Terraform, stored: Json) -> str:
    """Of the data, and of the labels and annotations that the spec names. Others may add theirs."""
    outputs = tf.spec.write_outputs_to_secret if stored["kind"] == SECRETS.kind else None
    ours = [
        stored["metadata"].get(field, {}).get(name)
        for field in ("labels", "annotations")
        for name in sorted(getattr(outputs, field, ()))
    ]
    keys = await parts.trust.keys()
    return keys.digest(tf.uid, sorted(stored.get("data", {}).items()), ours)[:32]


async def _put(
    kube: Client, tf: Terraform, resource: Resource, metadata: Json, data: Json, reason: str
) -> Json:
    key = Key(tf.metadata.namespace, metadata["name"])
    owned = {"namespace": key.namespace, "ownerReferences": [tf.as_owner(TERRAFORMS)]}
    body: Json = {"metadata": metadata | owned, "data": data}
    what = f"{resource.kind} {key.name}"
    try:
        if (old := await kube.find(resource, key)) is None:
            return await kube.create(resource, body)
        owner = Object.model_validate(old).controller
        if not owner or (owner.kind, owner.name) != (TERRAFORMS.kind, tf.metadata.name):
            raise Failed(
                reason, f"The {what} is not this object's. Delete it, or use another name."
            )
        for field in ("labels", "annotations"):  # others' entries stay
            body["metadata"][field] = old["metadata"].get(field, {}) | metadata.get(field, {})
        return await kube.update(
            resource, old | body | {"metadata": old["metadata"] | body["metadata"]}
        )
    except Unavailable:
        raise
    except ApiError as error:
        raise Failed(reason, f"Could not write the {what}: {error}") from None
