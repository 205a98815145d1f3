"""What a runner's pod gives tofu. The same plan can do something else in another environment."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field

from midplan.kube import Client, Json, Resource
from midplan.kube.resources import CONFIG_MAPS, SECRETS

from ..resource.status import Terraform
from .certificates import Keys

_PLACEMENT = {
    *("resources", "node_selector", "affinity", "tolerations", "priority_class_name"),
    *("image_pull_policy", "image_pull_secrets"),
}
"""These fields of the pod's template change nothing that tofu does."""
_REFERENCES = {
    **dict.fromkeys(("secretKeyRef", "secretRef", "secret"), SECRETS),
    **dict.fromkeys(("configMapKeyRef", "configMapRef", "configMap"), CONFIG_MAPS),
}


@dataclass(frozen=True)
class Environment:
    digest: str
    """Covers the account, the pod's template, and the data that the template refers to."""
    secrets: list[str] = field(repr=False)
    """The runner must redact these values, but cannot tell which came from Secrets."""


async def read_environment(kube: Client, tf: Terraform, keys: Keys) -> Environment:
    template = tf.spec.runner_pod_template
    pod = template.spec.model_dump(mode="json", exclude=_PLACEMENT, exclude_defaults=True)
    contents, secrets = [], []
    for resource, ref in _references_in(pod):
        name = str(ref.get("secretName", ref.get("name")))
        raw = await kube.find(resource, tf.sibling(name)) or {}
        data = raw.get("data", {}) | raw.get("binaryData", {})
        values = {key: text for key, text in sorted(data.items()) if ref.get("key", key) == key}
        contents.append(values)
        if resource == SECRETS:
            secrets += [base64.b64decode(text).decode(errors="replace") for text in values.values()]
    facts = tf.spec.service_account_name, template.metadata.wire(), pod, contents
    return Environment(keys.digest(*facts)[:32], secrets)


def _references_in(value: object) -> Iterator[tuple[Resource, Json]]:
    """A malformed part is ignored here, because the API server names it when it refuses the pod."""
    if isinstance(value, list):
        for item in value:
            yield from _references_in(item)
    elif isinstance(value, dict):
        for name, part in value.items():
            if name in _REFERENCES and isinstance(part, dict):
                yield _REFERENCES[name], part
            else:
                yield from _references_in(part)
