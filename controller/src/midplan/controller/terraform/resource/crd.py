"""The CustomResourceDefinition, generated from the models."""

from midplan.kube import Json, Model

from .migration import OLD_FIELDS
from .spec import UNSUPPORTED, Spec
from .status import TERRAFORMS, Status

_ANYTHING: Json = {"x-kubernetes-preserve-unknown-fields": True}
_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = [
    {"name": "Ready", "type": "string", "jsonPath": f"{_READY}.status"},
    {"name": "Reason", "type": "string", "jsonPath": f"{_READY}.reason"},
    {"name": "Status", "type": "string", "jsonPath": f"{_READY}.message"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]
_EMPTY = {"boolean": "!{}", "array": "size({}) == 0"}
_NAME_RULE = {
    "rule": "size(self.metadata.name) <= 63",
    "message": "the name must fit in a label: use 63 characters or fewer",
}
_FORCE_RULE = {
    "rule": "!(has(self.force) && self.force && (has(self.planOnly) && self.planOnly"
    " || has(self.approvePlan) && self.approvePlan == 'disable'))",
    "message": "force contradicts planOnly and approvePlan: disable, so set only one of them",
}
_INPUTS_RULE = {
    "rule": "has(self.values) || !has(self.readInputsFromSecrets)"
    " || size(self.readInputsFromSecrets) == 0",
    "message": "readInputsFromSecrets feeds only values: set values, or use varsFrom",
}


def crd() -> Json:
    group, version = TERRAFORMS.api_version.split("/")
    status = _schema_of(Status) | {"default": {"observedGeneration": -1}}
    status["properties"] |= {name: {"type": "object"} | _ANYTHING for name in OLD_FIELDS}
    spec = _schema_of(Spec)
    spec["x-kubernetes-validations"] += [_FORCE_RULE, _INPUTS_RULE]
    schema = {
        "type": "object",
        "description": "A module that OpenTofu plans and applies in a runner pod.",
        "required": ["spec"],
        "properties": {"spec": spec, "status": status},
        "x-kubernetes-validations": [_NAME_RULE],
    }
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    served |= {"additionalPrinterColumns": _COLUMNS, "schema": {"openAPIV3Schema": schema}}
    names = {"kind": TERRAFORMS.kind, "plural": TERRAFORMS.plural, "shortNames": ["tf"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{TERRAFORMS.plural}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": [served]},
    }


def _schema_of(model: type[Model]) -> Json:
    root = model.model_json_schema()
    return _structural(root, root.pop("$defs", {}))


def _structural(node: Json, definitions: Json) -> Json:
    """Kubernetes takes no references and no unions, and drops what a schema does not name."""
    node = dict(node)
    if choices := node.pop("anyOf", None):
        (choice,) = (choice for choice in choices if choice.get("type") != "null")
        node = choice | node
    if reference := node.pop("$ref", None):
        node = definitions[reference.rpartition("/")[2]] | node
    title = node.pop("title", None)
    node.pop("default", None)  # The models apply defaults, so a stored spec stays as written.
    if "properties" in node:
        fields = node["properties"].items()
        node["properties"] = {name: _structural(field, definitions) for name, field in fields}
        _refuse_unsupported(node, title)
    elif node.get("additionalProperties") is True or "type" not in node:
        node.pop("additionalProperties", None)
        node |= _ANYTHING
    for inner in ("items", "additionalProperties"):
        if inner in node:
            node[inner] = _structural(node[inner], definitions)
    return node


def _refuse_unsupported(node: Json, title: str | None) -> None:
    """A value that asks for nothing, such as `breakTheGlass: false`, is let through."""
    fields = next((f for model, f in UNSUPPORTED.items() if model.__name__ == title), {})
    for name, kind in fields.items():
        field: Json = {"type": kind, "description": "Not supported."}
        if kind == "array":
            field["items"] = {"type": "object"} | _ANYTHING
        node["properties"][name] = field | (_ANYTHING if kind == "object" else {})
        check = f"!has(self.{name}) || " + _EMPTY.get(kind, "false").format(f"self.{name}")
        message = f"{name} is a tofu-controller field that midplan does not support: remove it"
        node.setdefault("x-kubernetes-validations", []).append({"rule": check, "message": message})
