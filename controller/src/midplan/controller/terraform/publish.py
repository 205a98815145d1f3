"""What a run leaves for people to read: the outputs Secret and the readable plan."""

import base64
import json
from collections.abc import Sequence

from midplan.controller.terraform.api import TERRAFORMS, Terraform
from midplan.controller.terraform.setbacks import Failed
from midplan.kube import ApiError, Client, Json, Key, Object, Resource, Unavailable
from midplan.kube.resources import CONFIG_MAPS, SECRETS
from midplan.proto.v1.runner_pb2 import Output


async def write_outputs(kube: Client, tf: Terraform, outputs: Sequence[Output]) -> list[str]:
    """Strings are stored as they are, and other values as JSON. Returns the outputs' names."""
    wanted = tf.spec.write_outputs_to_secret
    if wanted is None or tf.deleting or tf.spec.destroy:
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
    await _put(kube, tf, SECRETS, metadata, data, "OutputsWritingFailed")
    return sorted(values)


async def write_plan(kube: Client, tf: Terraform, plan_id: str, readable: str) -> str:
    """Returns the ConfigMap's name."""
    name = f"tfplan-{tf.spec.workspace}-{tf.metadata.name}"
    data = {"planID": plan_id, "tfplan": readable}
    await _put(kube, tf, CONFIG_MAPS, {"name": name}, data, "PlanWritingFailed")
    return name


async def _put(
    kube: Client, tf: Terraform, resource: Resource, metadata: Json, data: Json, reason: str
) -> None:
    key = Key(tf.metadata.namespace, metadata["name"])
    owned = {"namespace": key.namespace, "ownerReferences": [tf.as_owner(TERRAFORMS)]}
    body: Json = {"metadata": metadata | owned, "data": data}
    what = f"{resource.kind} {key.name}"
    try:
        if (old := await kube.find(resource, key)) is None:
            await kube.create(resource, body)
            return
        owner = Object.model_validate(old).controller
        if not owner or (owner.kind, owner.name) != (TERRAFORMS.kind, tf.metadata.name):
            raise Failed(
                reason, f"The {what} is not this object's. Delete it, or use another name."
            )
        for field in ("labels", "annotations"):  # others' entries stay
            body["metadata"][field] = old["metadata"].get(field, {}) | metadata.get(field, {})
        await kube.update(resource, old | body | {"metadata": old["metadata"] | body["metadata"]})
    except Unavailable:
        raise
    except ApiError as error:
        raise Failed(reason, f"Could not write the {what}: {error}") from None
