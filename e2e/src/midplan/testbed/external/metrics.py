"""Reads another operator's Prometheus metrics, as controller-runtime names and protects them."""

from prometheus_client.samples import Sample

from midplan.base.errors import MidplanError, suggest
from midplan.kube import Client, Json
from midplan.kube.resources import SERVICE_ACCOUNTS
from midplan.kube.transport import Request
from midplan.testbed.external.commands import binding, named_object
from midplan.testbed.external.file.keys import Metrics
from midplan.testbed.history.entries import MetricsSampled
from midplan.testbed.stage.pods import parse_samples
from midplan.testbed.workload.objects import NAMESPACE

READER = "midplan-metrics"
_LONGEST = "workqueue_longest_running_processor_seconds"
_TOKEN_SECONDS = 6 * 3600


def reader_objects(path: str) -> list[Json]:
    """Returns a ServiceAccount that may get that path, and may do nothing else."""
    role, rule = f"{READER}-{NAMESPACE}", {"nonResourceURLs": [path], "verbs": ["get"]}
    return [
        named_object("v1", "ServiceAccount", READER),
        named_object("rbac.authorization.k8s.io/v1", "ClusterRole", role, rules=[rule]),
        binding("ClusterRoleBinding", role, role, READER),
    ]


async def reader_token(kube: Client, namespace: str) -> str:
    """The token is good only while the trial's ServiceAccount exists."""
    body = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest"}
    request = Request(
        "POST",
        SERVICE_ACCOUNTS.path(namespace, READER, "token"),
        body=body | {"spec": {"expirationSeconds": _TOKEN_SECONDS}},
    )
    return str((await kube.request(request))["status"]["token"])


def sample_of(text: str, metrics: Metrics | None, kind: str) -> MetricsSampled | None:
    """Reads the error counter and the age of the oldest reconcile, if either is served.

    One process may run many controllers. The one that counts is the file's, or else the one that is
    named after the resource's `kind`, as kubebuilder names it. Failing that, they all count.
    """
    # With no `metrics` key, the text may be from ports that serve something else.
    lines = (line for line in text.splitlines() if metrics or _LONGEST in line)
    samples = parse_samples("\n".join(lines))
    controllers = sorted({_controller_of(each) for each in samples} - {""})
    if (chosen := metrics and metrics.controller) and chosen not in controllers:
        raise MidplanError(f"there is no controller {chosen}. {suggest(chosen, controllers)}")
    if chosen := chosen or next((name for name in controllers if _is_named_after(name, kind)), ""):
        samples = [each for each in samples if _controller_of(each) in ("", chosen)]
    ages = [each.value for each in samples if each.name.endswith(_LONGEST)]
    if not (metrics or ages):
        return None
    # A labelled counter is absent until it is first used.
    errors = sum(each.value for each in samples if metrics and each.name == metrics.errors)
    longest = round(max(ages)) if ages else None
    said = f"{errors:g} errors counted" if metrics else f"longest running {longest}s"
    return MetricsSampled(text=said, longest=longest, errors=float(errors))


def _is_named_after(controller: str, kind: str) -> bool:
    letters = "".join(filter(str.isalnum, controller.lower()))
    return letters.removesuffix("controller") == kind.lower()


def _controller_of(sample: Sample) -> str:
    """Older versions label a work queue with `name` alone."""
    queue = sample.labels.get("name", "") if sample.name.endswith(_LONGEST) else ""
    return sample.labels.get("controller", queue)
