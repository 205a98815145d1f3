"""Models of the Pod fields that the agent honours.

Fields that are not named here are kept as pydantic extras, which is how `unhonoured` knows to
report them.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel


class SpecModel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="allow", frozen=True)


class Reference(SpecModel):
    name: str
    key: str = ""
    optional: bool = False


class FieldRef(SpecModel):
    field_path: str


class EnvSource(SpecModel):
    field_ref: FieldRef | None = None
    secret_key_ref: Reference | None = None
    config_map_key_ref: Reference | None = None


class EnvVar(SpecModel):
    name: str
    value: str = ""
    value_from: EnvSource | None = None


class EnvFrom(SpecModel):
    prefix: str = ""
    secret_ref: Reference | None = None
    config_map_ref: Reference | None = None


class Header(SpecModel):
    name: str
    value: str


class Endpoint(SpecModel):
    port: int | str
    host: str = ""
    path: str = "/"
    scheme: str = "HTTP"
    http_headers: tuple[Header, ...] = ()


class Exec(SpecModel):
    command: tuple[str, ...]


class Probe(SpecModel):
    http_get: Endpoint | None = None
    tcp_socket: Endpoint | None = None
    grpc: Endpoint | None = None
    exec: Exec | None = None
    initial_delay_seconds: int = 0
    period_seconds: int = 10
    timeout_seconds: int = 1
    success_threshold: int = 1
    failure_threshold: int = 3
    termination_grace_period_seconds: int | None = None


class Port(SpecModel):
    container_port: int
    name: str = ""


class Mount(SpecModel):
    name: str
    mount_path: str
    sub_path: str = ""


class ContainerSpec(SpecModel):
    name: str
    image: str
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    working_dir: str = ""
    env: tuple[EnvVar, ...] = ()
    env_from: tuple[EnvFrom, ...] = ()
    ports: tuple[Port, ...] = ()
    volume_mounts: tuple[Mount, ...] = ()
    startup_probe: Probe | None = None
    readiness_probe: Probe | None = None
    liveness_probe: Probe | None = None
    restart_policy: str = ""


class Item(SpecModel):
    path: str
    key: str = ""
    field_ref: FieldRef | None = None
    mode: int | None = None


class Files(SpecModel):
    """A Secret, a ConfigMap or the downward API, as a volume or as one source of a projection."""

    name: str = ""
    secret_name: str = ""
    items: tuple[Item, ...] = ()
    optional: bool = False
    default_mode: int = 0o644


class Token(SpecModel):
    path: str
    audience: str = ""
    expiration_seconds: int = 3600


class Source(SpecModel):
    secret: Files | None = None
    config_map: Files | None = None
    downward_api: Files | None = Field(None, alias="downwardAPI")
    service_account_token: Token | None = None


class Projection(SpecModel):
    sources: tuple[Source, ...] = ()
    default_mode: int = 0o644


class Claim(SpecModel):
    claim_name: str


class HostPath(SpecModel):
    path: str


class Volume(Source):
    name: str
    empty_dir: SpecModel | None = None
    projected: Projection | None = None
    persistent_volume_claim: Claim | None = None
    ephemeral: SpecModel | None = None
    host_path: HostPath | None = None


class PodSpec(SpecModel):
    containers: tuple[ContainerSpec, ...]
    init_containers: tuple[ContainerSpec, ...] = ()
    volumes: tuple[Volume, ...] = ()
    node_name: str = ""
    restart_policy: str = "Always"
    service_account_name: str = "default"
    termination_grace_period_seconds: int = 30


class Metadata(SpecModel):
    name: str
    namespace: str
    uid: str
    resource_version: str = "0"
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None


class BoundPod(SpecModel):
    metadata: Metadata
    spec: PodSpec
    status: dict[str, Any] = {}


# The API server or the scheduler acts on these fields, or they get a default on every pod.
_HANDLED_ELSEWHERE = frozenset(
    """affinity automountServiceAccountToken dnsPolicy enableServiceLinks hostIPC hostPID
    imagePullPolicy nodeSelector preemptionPolicy priority priorityClassName schedulerName
    serviceAccount terminationMessagePath terminationMessagePolicy tolerations
    topologySpreadConstraints""".split()  # noqa: SIM905
)


def unhonoured(spec: PodSpec) -> list[str]:
    """Lists the fields that are set and have no effect here, by their names in the API."""

    def extras(part: SpecModel) -> Iterator[str]:
        return (name for name, value in (part.model_extra or {}).items() if value)

    found = set(extras(spec))
    for container in (*spec.init_containers, *spec.containers):
        found.update(extras(container))
        found.update(f"ports.{name}" for port in container.ports for name in extras(port))
        for mount in container.volume_mounts:
            if not mount.name.startswith("kube-api-access-"):
                found.update(f"volumeMounts.{name}" for name in extras(mount))
        probes = container.startup_probe, container.readiness_probe, container.liveness_probe
        if any(probe and probe.grpc for probe in probes):
            found.add("grpc probe (only its port is checked)")
    for volume in spec.volumes:
        found.update(f"emptyDir.{name}" for name in extras(volume.empty_dir or SpecModel()))
    return sorted(found - _HANDLED_ELSEWHERE - {"ports.protocol"})
