"""What a user asks for. Names follow tofu-controller's, and the CRD is generated from these."""

from typing import Annotated, Any, Literal

from pydantic import Field

from midplan.base.durations import PATTERN, parse_duration
from midplan.kube import Json, Model


def rule(cel: str, message: str) -> Any:
    """A check that the API server makes, so that a bad object is refused as it is applied."""
    checks: Json = {"x-kubernetes-validations": [{"rule": cel, "message": message}]}
    return Field(json_schema_extra=checks)


Duration = Annotated[
    str,
    Field(pattern=PATTERN, max_length=32),
    rule("duration(self) >= duration('1ms')", "must be longer than zero"),
]
DurationOrZero = Annotated[
    str,
    Field(pattern=PATTERN, max_length=32),
    rule("duration(self) <= duration('24h')", "must be 24h at most"),
]
Name = Annotated[str, Field(min_length=1, max_length=253)]
Labels = dict[str, str]


class Reference(Model):
    name: Name
    namespace: str | None = Field(None, description="If given, it must be this object's own.")


class SourceRef(Reference):
    kind: Literal["ConfigMap", "GitRepository", "OCIRepository", "Bucket"]
    api_version: str | None = None


class KeyRef(Model):
    name: Name
    key: Name
    optional: bool = False


class ValueFrom(Model):
    secret_key_ref: KeyRef | None = None
    config_map_key_ref: KeyRef | None = None


class Variable(Model):
    name: Name
    value: Any = Field(None, description="Any JSON value. It keeps its type.")
    value_from: Annotated[
        ValueFrom | None,
        rule(
            "has(self.secretKeyRef) != has(self.configMapKeyRef)",
            "give one of secretKeyRef and configMapKeyRef",
        ),
    ] = None


class VarsFrom(Model):
    kind: Literal["ConfigMap", "Secret"]
    name: Name
    vars_keys: tuple[str, ...] = Field((), description="KEY or KEY:VARIABLE. Empty means all.")
    optional: bool = False


class InputsSecret(Model):
    name: Name
    as_: Name = Field(alias="as", description="What references in spec.values call it.")


class SecretKey(Model):
    name: Name
    key: Name


class FileMapping(Model):
    secret_ref: SecretKey
    location: Literal["home", "workspace"]
    path: str = Field(min_length=1, max_length=1024)


class BackendConfigsFrom(Model):
    kind: Literal["ConfigMap", "Secret"]
    name: Name
    keys: tuple[str, ...] = Field((), description="Empty means all.")
    optional: bool = False


class HealthCheck(Model):
    name: Name
    type: Literal["tcp", "http"]
    address: str | None = Field(None, description="HOST:PORT, for tcp.")
    url: str | None = Field(None, description="For http.")
    timeout: Annotated[
        str,
        Field(pattern=PATTERN, max_length=32),
        rule(
            "duration(self) > duration('0s') && duration(self) <= duration('5m')", "use 1ms to 5m"
        ),
    ] = "20s"


CompleteHealthCheck = Annotated[
    HealthCheck,
    rule(
        "has(self.address) == (self.type == 'tcp') && has(self.url) == (self.type == 'http')",
        "give an address for the type tcp, or a url for the type http",
    ),
]


class PlanOptions(Model):
    lock: bool = Field(True, description="If false, a Plan takes no lock. An Apply always does.")


class BackendConfig(Model):
    disable: bool = Field(False, description="Use the module's own back end.")
    custom_configuration: str = Field("", description="The body of a terraform {} block.")
    secret_suffix: str = Field("", max_length=63, pattern=r"^([a-z0-9][-a-z0-9.]*)?$")
    in_cluster_config: bool = Field(True, description="Accepted. The runner's own account is used.")
    labels: Labels = Field(default_factory=dict)


class PodMetadata(Model):
    labels: Labels = Field(default_factory=dict)
    annotations: Labels = Field(default_factory=dict)


class RunnerPodSpec(Model):
    image: str | None = None
    image_pull_policy: str | None = None
    security_context: Json | None = Field(None, description="Laid over the container's own.")
    env: tuple[Json, ...] = ()
    env_from: tuple[Json, ...] | None = None
    resources: Json | None = None
    volume_mounts: tuple[Json, ...] = ()
    volumes: tuple[Json, ...] = ()
    init_containers: tuple[Json, ...] = ()
    node_selector: Labels | None = None
    affinity: Json | None = None
    tolerations: tuple[Json, ...] | None = None
    priority_class_name: str | None = None
    host_aliases: tuple[Json, ...] | None = None
    image_pull_secrets: tuple[Json, ...] | None = None


class RunnerPodTemplate(Model):
    metadata: PodMetadata = Field(default_factory=PodMetadata)
    spec: RunnerPodSpec = Field(default_factory=RunnerPodSpec)


class OutputsSecret(PodMetadata):
    name: Name
    outputs: tuple[str, ...] = Field((), description="OUTPUT or OUTPUT:KEY. Empty means all.")


class TfState(Model):
    force_unlock: Annotated[
        Literal["yes", "no", "auto"],
        rule(
            "self != 'auto'", "auto is not supported: set yes, and name the lock in lockIdentifier"
        ),
    ] = "no"
    lock_identifier: str = ""
    lock_timeout: DurationOrZero = Field("0s", description="How long a Plan waits for the lock.")


class Spec(Model):
    source_ref: SourceRef
    interval: Duration = Field(description="How often to look for drift.")
    retry_interval: Duration = Field("15s", description="How long to wait after a failure.")
    retry_strategy: Literal["StaticInterval", "ExponentialBackoff"] = "StaticInterval"
    max_retry_interval: Duration = Field("24h", description="The limit of ExponentialBackoff.")
    timeout: Duration | None = Field(None, description="A run's deadline, queueing included.")
    approve_plan: str = Field("", description="auto, disable, or the ID of the plan to apply.")
    force: bool = Field(False, description="Plan at every interval, and apply without approval.")
    safe_to_repeat: bool = Field(
        False, description="Making its resources twice does no harm, so lost state stops nothing."
    )
    plan_only: bool = Field(False, description="Never apply.")
    plan: PlanOptions = Field(default_factory=PlanOptions)
    targets: tuple[str, ...] = Field((), description="Plan only these resources and modules.")
    parallelism: int = Field(0, ge=0, le=2**31 - 1, description="For Apply. 0 is tofu's default.")
    upgrade_on_init: bool | None = Field(None, description="By default, only if tofu requires it.")
    refresh_before_apply: bool = Field(True, description="A Plan always refreshes before an Apply.")
    destroy: bool = Field(False, description="Plan to destroy everything.")
    path: str = Field("", description="The root module's folder in the source.")
    workspace: str = Field("default", max_length=63, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    suspend: bool = False
    service_account_name: Name = "tf-runner"
    vars: tuple[Variable, ...] = ()
    vars_from: tuple[VarsFrom, ...] = Field((), description="Later ones win, and beat vars.")
    values: Json | None = Field(None, description="The variable that is named values.")
    read_inputs_from_secrets: tuple[InputsSecret, ...] = ()
    tf_vars_files: tuple[str, ...] = Field((), description="Paths from the top of the source.")
    file_mappings: tuple[FileMapping, ...] = ()
    backend_config: BackendConfig = Field(default_factory=BackendConfig)
    backend_configs_from: tuple[BackendConfigsFrom, ...] = ()
    cli_config_secret_ref: Reference | None = None
    runner_pod_template: RunnerPodTemplate = Field(default_factory=RunnerPodTemplate)
    always_cleanup_runner_pod: bool = True
    runner_termination_grace_period_seconds: int = Field(30, ge=0, le=86400)
    write_outputs_to_secret: OutputsSecret | None = None
    store_readable_plan: Literal["none", "human", "json"] | None = Field(
        None, description="By default a plan is stored unless approvePlan is auto."
    )
    health_checks: tuple[CompleteHealthCheck, ...] = Field((), max_length=64)
    depends_on: tuple[Reference, ...] = ()
    destroy_resources_on_deletion: bool = False
    disable_drift_detection: bool = False
    tfstate: TfState = Field(default_factory=TfState)

    @property
    def applies_unasked(self) -> bool:
        return self.approve_plan == "auto" or self.force

    @property
    def only_plans(self) -> bool:
        return self.plan_only or self.approve_plan == "disable"

    @property
    def interval_seconds(self) -> float:
        return parse_duration(self.interval)

    @property
    def retry_seconds(self) -> float:
        return parse_duration(self.retry_interval)

    def retry_seconds_after(self, failures: int) -> float:
        if self.retry_strategy == "StaticInterval":
            return self.retry_seconds
        doubled = self.retry_seconds * 2.0 ** min(failures, 64)
        return min(doubled, parse_duration(self.max_retry_interval))


UNSUPPORTED: dict[type[Model], dict[str, str]] = {
    Spec: {
        "cloud": "object",
        "enterprise": "object",
        "branchPlanner": "object",
        "remediation": "object",
        "breakTheGlass": "boolean",
        "enableInventory": "boolean",
        "webhooks": "array",
    },
    BackendConfig: {"configPath": "string"},
}
"""These are tofu-controller's fields that midplan lacks, with their JSON types. If the schema left
them out, any client that is less strict than kubectl would drop them in silence."""
