"""Models of the built-in kinds. Decoding drops every field that midplan does not read."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from midplan.kube.resources import Json, Key, Resource

OUT_OF_SERVICE = "node.kubernetes.io/out-of-service"


class Model(BaseModel):
    """A model is immutable. Its fields are snake_case in Python, and camelCase in JSON."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        frozen=True,
        defer_build=True,
        hide_input_in_errors=True,
    )

    def wire(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Owner(Model):
    kind: str
    name: str
    uid: str
    controller: bool = False


class Meta(Model):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    finalizers: tuple[str, ...] = ()
    owner_references: tuple[Owner, ...] = ()
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Object(Model):
    metadata: Meta

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def deleting(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.metadata.owner_references if owner.controller), None)

    def as_owner(self, resource: Resource) -> Json:
        """Returns an entry for another object's `ownerReferences`."""
        return {
            "apiVersion": resource.api_version,
            "kind": resource.kind,
            "name": self.metadata.name,
            "uid": self.uid,
            "controller": True,
        }


class StatusCondition(Model):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class StateDetail(Model):
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(Model):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(Model):
    name: str
    container_id: str = Field("", alias="containerID")
    restart_count: int = 0
    state: ContainerState = Field(default_factory=ContainerState)
    last_state: ContainerState | None = None


class PodStatus(Model):
    phase: Literal["Pending", "Running", "Succeeded", "Failed", "Unknown"] = "Pending"
    reason: str = ""
    message: str = ""
    pod_ip: str = Field("", alias="podIP")
    conditions: tuple[StatusCondition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Volume(Model):
    persistent_volume_claim: Json | None = None
    ephemeral: Json | None = None


class PodSpec(Model):
    node_name: str = ""
    termination_grace_period_seconds: int = 30
    volumes: tuple[Volume, ...] = ()


class Pod(Object):
    spec: PodSpec = Field(default_factory=PodSpec)
    status: PodStatus = Field(default_factory=PodStatus)

    def condition(self, kind: str) -> StatusCondition | None:
        return next((c for c in self.status.conditions if c.type == kind), None)

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)


class Taint(Model):
    key: str


class NodeSpec(Model):
    taints: tuple[Taint, ...] = ()


class NodeStatus(Model):
    conditions: tuple[StatusCondition, ...] = ()


class Node(Object):
    spec: NodeSpec = Field(default_factory=NodeSpec)
    status: NodeStatus = Field(default_factory=NodeStatus)

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)

    @property
    def out_of_service(self) -> bool:
        """Whether an administrator has tainted the Node to say that its machine is off."""
        return any(taint.key == OUT_OF_SERVICE for taint in self.spec.taints)


def timestamp(seconds: float, *, micro: bool = False) -> str:
    """Formats seconds since the epoch as the API's Time, or its MicroTime."""
    layout = "%Y-%m-%dT%H:%M:%S.%fZ" if micro else "%Y-%m-%dT%H:%M:%SZ"
    return datetime.fromtimestamp(seconds, UTC).strftime(layout)
