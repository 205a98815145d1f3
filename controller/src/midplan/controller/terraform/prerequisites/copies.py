"""Copies of what was last applied, which an object keeps if it destroys on deletion.

The destroy needs no approval, so it must run nothing that has been edited since. And
`kubectl delete -f` deletes the originals together with the object.

A copy has no owner reference, or a deletion in the foreground would take it before the destroy.
leftovers.py deletes it once it is no longer needed.
"""

import base64
import hashlib
import json

from midplan.kube import ApiError, Client, Json, Key, Resource, Selection, Unavailable
from midplan.kube.resources import SECRETS

from ..resource.spec import Spec
from ..resource.status import OWNER_LABEL, Terraform
from ..resource.writer import StatusWriter
from .certificates import secret_data

COPY_LABEL = "midplan.dev/inputs-of"
Contents = dict[Resource, dict[str, Json]]
"""The `data` and `binaryData` of ConfigMaps and Secrets, by name."""

_SPEC = ""
"""The spec's copy has the one name that no reference can have."""
_APPLIED_FIELDS = {
    *("source_ref", "path", "targets", "upgrade_on_init", "cli_config_secret_ref"),
    *("workspace", "backend_config", "backend_configs_from"),
    *("vars", "vars_from", "values", "read_inputs_from_secrets", "tf_vars_files", "file_mappings"),
    *("service_account_name", "runner_pod_template"),
}
"""These say what runs, and where. The others, such as timeouts, can be edited during a deletion."""


def copy_key(tf: Terraform, name: str) -> Key:
    digest = hashlib.sha256(f"{tf.uid} {name}".encode()).hexdigest()
    return tf.sibling(f"{tf.metadata.name}-input-{digest[:10]}")


async def as_last_applied(kube: Client, tf: Terraform) -> Terraform:
    """Returns the object with the spec that was last applied, if there is a copy of that."""
    if (raw := await kube.find(SECRETS, copy_key(tf, _SPEC))) is None:
        return tf
    rest = tf.spec.model_dump(mode="json", by_alias=True, exclude=_APPLIED_FIELDS)
    spec = Spec.model_validate(rest | json.loads(base64.b64decode(raw["data"]["spec"])))
    return tf.model_copy(update={"spec": spec})


async def save_copies(kube: Client, writer: StatusWriter, used: Contents) -> None:
    tf = writer.tf
    if tf.deleting or not tf.spec.destroy_resources_on_deletion:
        return
    spec = tf.spec.model_dump_json(by_alias=True, include=_APPLIED_FIELDS).encode()
    used = used | {SECRETS: used[SECRETS] | {_SPEC: {"data": secret_data({"spec": spec})}}}
    try:
        for resource, wanted in used.items():
            await _save(kube, tf, resource, wanted)
    except Unavailable:
        raise
    except ApiError as error:  # A quota, for one, is no reason to hold up an Apply.
        message = f"Delete this object before its inputs, which could not be copied: {error}"
        writer.warn("InputsNotCopied", message)


async def _save(kube: Client, tf: Terraform, resource: Resource, wanted: dict[str, Json]) -> None:
    labels = {COPY_LABEL: tf.uid, OWNER_LABEL: tf.metadata.name}
    listing = await kube.list(resource, Selection(tf.metadata.namespace, f"{COPY_LABEL}={tf.uid}"))
    copies = {Key.of(raw): raw for raw in listing.items}
    for name, contents in wanted.items():
        key = copy_key(tf, name)
        body = {"metadata": key._asdict() | {"labels": labels}} | contents
        if (old := copies.pop(key, None)) is None:
            await kube.create(resource, body)
        elif _contents(old) != contents or OWNER_LABEL not in old["metadata"]["labels"]:
            body["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"]
            await kube.update(resource, body)
    for key in copies:
        await kube.delete(resource, key)


def _contents(raw: Json) -> Json:
    return {field: raw[field] for field in ("data", "binaryData") if raw.get(field)}
