"""The controller's settings. Each is a MIDPLAN_* variable, and a flag of the same name."""

from typing import Annotated

from pydantic import AfterValidator, Field

from midplan.base.documents import Seconds
from midplan.base.errors import choose
from midplan.base.settings import Settings
from midplan.base.variables import PREFIX
from midplan.controller import policies
from midplan.link import Policy

RUNNER_IMAGE = "midplan-runner:dev"
_POLICY_FIELDS = {"policy", "service_config", "wait_for_ready"}
QueueName = Annotated[str, AfterValidator(lambda v: choose("queue", v, ["priority", "classic"]))]


def _renewable(seconds: float) -> float:
    if not 5 <= seconds <= 24 * 3600:
        raise ValueError("a runner's Lease must last from 5s to 24h")
    return seconds


class ControllerSettings(Settings):
    policy: str = Field("hardened", description="A preset's name, or the path of a policy file.")
    service_config: str | None = Field(
        None, description="A gRPC service config, as JSON or a path. It replaces the policy's."
    )
    wait_for_ready: bool | None = Field(None, description="Sets waitForReady for every method.")
    queue: QueueName = Field("priority", description="The work queue: priority or classic.")
    queue_trace: bool = Field(False, description="Log every queue operation with its reason.")
    workers: int = Field(24, ge=1, le=1000, description="Workers that runs may occupy.")
    max_parallel_runs: int = Field(0, ge=0, description="Runs in progress at once. 0: no limit.")
    reconcile_timeout: Seconds | None = Field(None, description="Cancel any longer reconcile.")
    namespace: str = Field("", description="Reconcile only the objects in this namespace.")
    watch_label_selector: str = Field("", description="Reconcile only the objects that match.")
    runner_image: str = Field(RUNNER_IMAGE, description="The runner's default image.")
    runner_start_timeout: Seconds = Field(120.0, description="How long a runner may take to start.")
    runner_lease_duration: Annotated[Seconds, AfterValidator(_renewable)] = Field(
        300.0, description="How long a runner's Lease lasts. One that cannot renew it stops tofu."
    )
    fencing_delay: Seconds = Field(
        30.0, description="What a healthy node is given, beyond the grace period, to kill a pod."
    )
    allow_chaos: bool = Field(False, description="Let runners honour MIDPLAN_CHAOS.")
    api_timeout: Seconds = Field(30.0, description="Each API call's deadline, retries included.")
    lease_duration: Seconds = Field(15.0, description="How long a silent leader keeps its Lease.")
    shutdown_grace: Seconds = Field(30.0, description="How long a shutdown may take.")
    janitor_grace: Seconds = Field(300.0, description="How long the janitor leaves a pod alone.")
    janitor_namespace: str = Field("", description="Let the janitor see all pods of a namespace.")
    janitor_selector: str = Field("", description="Let the janitor see the pods that match.")
    janitor_stuck_reasons: str = Field(
        "", description="Waiting reasons that count as stuck, with commas, in place of the usual."
    )
    janitor_dry_run: bool = Field(False, description="The janitor reports, and deletes nothing.")

    def variables(self) -> dict[str, str]:
        """What was set, beyond the policy, in the form that a Deployment passes on."""
        given = self.model_dump(mode="json", exclude_unset=True, exclude=_POLICY_FIELDS)
        return {PREFIX + name.upper(): str(value) for name, value in given.items()}

    def resolved_policy(self) -> Policy:
        return policies.resolve(self.policy, self.service_config, self.wait_for_ready)
