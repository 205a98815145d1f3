"""The keys of a target file. The descriptions become the JSON Schema that editors show."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from midplan.base.documents import FileModel, Seconds
from midplan.base.errors import UsageError, choose
from midplan.kube import Json
from midplan.testbed.external.file.signs import (
    BusyOrText,
    OneOf,
    PodsOrLabels,
    SignKeys,
    SignOrText,
    Text,
    sign_keys,
    written_as,
)

ALLOWANCES = {
    "skipped-work": "that killed work is done again",
    "leftover-pods": "worker pods that are left behind",
    "gave-up": "that work which is reported as failed is tried again",
}
"""Maps each word of `allow` to what is then not checked."""


def _words(value: object) -> object:
    if not isinstance(value, list) or not value or not value[0]:
        raise ValueError("must be a list of words, such as [python, main.py]. No shell reads it")
    return value


def _allowance(word: str) -> str:
    try:
        return choose("allowance", word, ALLOWANCES)
    except UsageError as error:
        raise ValueError(str(error)) from None


def _listed(one: object) -> object:
    return [one] if isinstance(one, str | dict) else one


Command = Annotated[list[str], written_as(list[str | float], _words)]
Paths = Annotated[list[Text], written_as(list[str] | str, _listed)]
Sources = Annotated[list[Any], written_as(list[str | Json] | str | Json, _listed)]
"""Each item is either the name of a file, or the value that such a file would hold."""
Allowances = Annotated[
    list[Annotated[str, AfterValidator(_allowance)]], written_as(list[str] | str, _listed)
]
Port = Annotated[int, Field(ge=1, le=65535)]


class Metrics(FileModel):
    port: Port
    scheme: Literal["http", "https"] = Field("http", description="With https, a token is sent.")
    path: Text = "/metrics"
    controller: Text | None = Field(None, description="Unset: the one named after the kind.")
    errors: Text = "controller_runtime_reconcile_errors_total"


class ImageKeys(FileModel):
    build: Text | None = Field(None, description="A folder to build. Unset: Docker has the image.")
    dockerfile: Text | None = None
    target: Text | None = Field(None, description="A stage of the Dockerfile.")
    command: Command | None = Field(None, description="Its entry point on the local cluster.")

    @model_validator(mode="after")
    def _builds(self) -> Self:
        if (self.dockerfile or self.target) and not self.build:
            raise ValueError("dockerfile and target go with build. Add it, such as build: .")
        return self


def _image(value: object) -> object:
    if value is None or isinstance(value, dict):
        return value or {}
    return {"command": _words(value)}


def _image_names(value: object) -> object:
    return dict.fromkeys(map(str, value)) if isinstance(value, list) else value


ImageOrCommand = Annotated[ImageKeys, written_as(ImageKeys | Command | None, _image)]
Images = Annotated[
    dict[str, ImageOrCommand], written_as(dict[str, ImageOrCommand] | list[str], _image_names)
]


class InstallStep(OneOf):
    one_of = ("manifests", "kustomize", "helm")
    goes_with: ClassVar = dict.fromkeys(("release", "version", "values"), ("helm",))
    manifests: Text | None = Field(None, description="A file, a folder or a URL.")
    kustomize: Text | None = Field(None, description="A folder or a URL.")
    helm: Text | None = Field(None, description="A chart: a path, REPO/NAME or an oci:// URL.")
    namespace: Text = Field("default", description="For objects that name none.")
    release: Text | None = None
    version: Text | None = Field(None, description="The chart's.")
    values: Sources = Field(default_factory=list, description="Helm values, or files of them.")


def _manifests(value: object) -> object:
    return {"manifests": value} if isinstance(value, str) else value


StepOrFile = Annotated[InstallStep, written_as(InstallStep | str, _manifests)]
Install = Annotated[list[StepOrFile], written_as(list[StepOrFile] | StepOrFile, _listed)]


class Trigger(OneOf):
    one_of = ("patch", "create")
    after: SignOrText = Field(description="The operator is at rest, and its worker is idle.")
    patch: Json | None = Field(None, description="A merge patch of the resource.")
    create: Any = Field(None, description="A new object, or a file that holds it.")
    done: SignOrText | None = Field(None, description="Unset: the file's own `done`.")


class Check(SignKeys):
    """A sign, or a command."""

    one_of = (*SignKeys.one_of, "command")
    command: Command | None = Field(None, description="It gets KUBECONFIG and NAMESPACE.")


def _check(value: object) -> object:
    try:
        return {"command": value} if isinstance(value, list) else sign_keys(value)
    except ValueError as error:
        raise ValueError(f"{error}. Or give a command, as a list of words") from None


SignOrCommand = Annotated[Check, written_as(Check | str | Command, _check)]


class StepKeys(OneOf):
    one_of = ("create", "patch", "delete")
    goes_with: ClassVar = {"object": ("patch",)}
    name: Text | None = Field(None, description="It names the step's points, as in before-NAME.")
    create: Any = Field(None, description="A new object, or a file that holds it.")
    patch: Json | None = Field(None, description="A merge patch of the resource, or of `object`.")
    object: Text | None = Field(None, description="What to patch, as KIND/NAME.")
    delete: Text | None = Field(None, description="What to delete, as KIND/NAME.")
    done: SignOrText | None = Field(None, description="Unset, for a deletion: the object is gone.")
    failed: SignOrText | None = Field(None, description="Unset: the file's own `failed`.")
    check: SignOrCommand | None = Field(None, description="It must pass after the step.")


class Hang(OneOf):
    one_of = ("patch", "exec")
    patch: Json | None = Field(None, description="A merge patch of the resource.")
    exec: Command | None = Field(None, description="A command to run in the worker's container.")


class Keys(FileModel, title="midplan target file"):
    version: Literal[1, 2]
    prepare: Command | None = Field(None, description="Runs once on this machine, first of all.")
    images: Images = Field(default_factory=dict, description="Images to build or load.")
    install: Install = Field(default_factory=list, description="Installs the operator, once.")
    command: Command | None = Field(None, description="Starts the operator on the local cluster.")
    manifests: Paths = Field(default_factory=list, description="Applied for each experiment.")
    operator: PodsOrLabels | None = Field(None, description="Which pod is the operator.")
    namespace: Text | None = Field(None, description="The only one that the operator watches.")
    setup: Sources = Field(default_factory=list, description="Objects to create first.")
    resource: Any = Field(None, description="The object to create, or a file that holds it.")
    steps: list[StepKeys] = Field(default_factory=list, description="What to do next, in order.")
    workers: PodsOrLabels | None = Field(None, description="The pods that do the work.")
    busy: BusyOrText | None = Field(None, description="A worker is at work.")
    done: SignOrText | None = Field(None, description="The resource's first work is finished.")
    check: SignOrCommand | None = Field(None, description="It must pass before the deletion.")
    failed: SignOrText | None = Field(None, description="The operator has given up.")
    trigger: Trigger | None = Field(None, description="Makes the operator call an idle worker.")
    hang: Hang | None = Field(None, description="Makes the work never end.")
    nudge: Json | None = Field(None, description="A merge patch that the operator answers.")
    sibling: bool = Field(True, description="Whether a copy of the resource may be created.")
    metrics: Metrics | None = Field(None, description="The operator's Prometheus endpoint.")
    pprof: Port | None = Field(None, description="The port of the operator's /debug/pprof.")
    bound: Seconds = Field(30.0, description="How long the operator may take to react.")
    wait: Seconds = Field(120.0, description="The limit on starting, getting busy and finishing.")
    concurrent: bool = Field(False, description="Whether experiments may overlap.")
    allow: Allowances = Field(default_factory=list, description=f"Of: {', '.join(ALLOWANCES)}.")
    mask: Paths = Field(default_factory=list, description="Not compared: KIND[/NAME] [FIELD].")


def json_schema() -> Json:
    schema = Keys.model_json_schema()
    # The model holds these as seconds, but a file writes them with a unit.
    for duration in ("bound", "wait"):
        described = schema["properties"][duration]
        described |= {"type": "string", "default": f"{described['default']:g}s"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
