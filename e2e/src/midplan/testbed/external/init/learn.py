"""Starts the operator of a draft target file, and finds out what the rest of the file needs."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from midplan.base.errors import MidplanError
from midplan.chaos.faults import NO_FAULT
from midplan.cluster.discovery import cluster_scoped
from midplan.kube import ApiError, Json, Key, Pod, Resource, Selection
from midplan.kube.resources import CRDS, PODS
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.file.keys import Metrics
from midplan.testbed.external.init.calls import Onlooker
from midplan.testbed.external.init.draft import draft
from midplan.testbed.external.init.infer import Observation, replicas_of
from midplan.testbed.external.init.observe import Watcher
from midplan.testbed.external.leader import find_leader, leases_of
from midplan.testbed.external.operator import ExternalOperator
from midplan.testbed.external.sandbox import ExternalSandbox, open_sandbox
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage import Stage, WaitTimeout, together
from midplan.testbed.stage.pods import describe
from midplan.testbed.workload.objects import CRD
from midplan.testbed.workload.signs import parse_sign

_SERVICES = Resource("v1", "Service", "services")
# kopf retries a list that its Role forbids for 54 s, and only then makes its first watch.
_FIRST_WATCH, _OTHER_WATCHES = 90.0, 3.0


async def learn(
    stage: Stage, given: Json, wait: str, output: Path
) -> tuple[Json, TargetFile, Observation]:
    """Runs the resource once. It returns `given` with any `namespace` that the operator needs."""
    calls = Onlooker(stage.cluster.kube)
    if stage.proxy:
        stage.proxy.taps.append(calls)
    seen = await _run(stage, file := draft(given, wait, output), given, calls)
    if isinstance(seen, str):
        stage.say(f"The operator watches only the namespace {seen}, so the work goes there")
        given = given | {"namespace": seen}
        seen = await _run(stage, file := draft(given, wait, output), given, calls)
    assert isinstance(seen, Observation)
    return given, file, seen


async def _run(stage: Stage, file: TargetFile, given: Json, calls: Onlooker) -> Observation | str:
    """If the operator would not see the resource, it returns the namespace that it watches."""
    done = parse_sign(given["done"]) if "done" in given else None
    async with open_sandbox(stage, file, NO_FAULT) as sandbox:
        operator = ExternalOperator(sandbox, Timeline())
        await operator.start()
        resource = await operator.resource_of(file.workload.steps[0], file.resource)
        seen = Observation(sandbox.namespace, await _schema(sandbox, resource))
        seen.installed, now = operator.pods(), datetime.now(UTC)
        ages = (now - (pod.metadata.creation_timestamp or now) for pod in seen.installed)
        if file.starts_operator:
            seen.start_seconds = max((age.total_seconds() for age in ages), default=0)
        if seen.installed and not file.keys.namespace:
            homes = sorted({pod.key.namespace for pod in seen.installed})
            stage.say(f"It is installed in the namespace {', and in '.join(homes)}")
            if only := await _only_namespace(sandbox, resource, calls, homes[-1]):
                return only
        await Watcher(sandbox, resource, calls, seen).run(done)
        setup = [each for each in file.setup if each["kind"] not in (CRD, "Namespace")]
        seen.wide_setup = await cluster_scoped(sandbox.kube, setup, ())
        writers = [pod for pod in seen.installed if calls.writers[pod.uid]]
        busiest = sorted(writers, key=lambda pod: calls.writers[pod.uid])[-1:]
        seen.operator = replicas_of(busiest, seen.installed)
        held = await leases_of(sandbox.kube, seen.operator)
        durations = (lease["spec"].get("leaseDurationSeconds") or 0 for _, lease in held)
        seen.lease_seconds = max(durations, default=0)
        if leader := await find_leader(sandbox.kube, seen.operator):  # Never so on --context.
            seen.metrics = await _find_metrics(sandbox, leader)
        if not (seen.ended and (done or seen.done())):
            pods = [*(seen.operator or seen.installed), *(each.pod for each in seen.pods.values())]
            stage.say(f"The run did not end well.\n{await describe(stage.cluster, pods)}".strip())
            sandbox.finalizer_timeout = 1
        return seen


async def _only_namespace(
    sandbox: ExternalSandbox, resource: Resource, calls: Onlooker, home: str
) -> str:
    """The operator's watches show where it looks. If none is seen, its rights have to do."""

    def watched() -> set[str]:
        return {namespace for plural, namespace in calls.watches if plural == resource.plural}

    def sees_ours() -> bool:
        return bool(watched() & {"", sandbox.namespace})

    stage, installation = sandbox.stage, sandbox.installation
    if stage.proxy:
        with suppress(WaitTimeout):
            await stage.eventually("its first watch", watched, _FIRST_WATCH)
            await stage.eventually("a watch of our namespace", sees_ours, _OTHER_WATCHES)
    if watched():
        return "" if sees_ours() else min(watched())
    kinds = {each["kind"] for each in installation.objects} if installation else set()
    return "" if "ClusterRoleBinding" in kinds else home


async def _find_metrics(sandbox: ExternalSandbox, leader: Pod) -> Json | None:
    """Tries the ports that the pod declares, and those that its Services lead to."""
    kube, cluster, usual = sandbox.kube, sandbox.cluster, Metrics(port=1)
    containers = (await kube.get(PODS, leader.key))["spec"]["containers"]
    ports = {port["containerPort"] for each in containers for port in each.get("ports", ())}
    for service in (await kube.list(_SERVICES, Selection(leader.key.namespace))).items:
        selector = service["spec"].get("selector")
        if selector and selector.items() <= leader.metadata.labels.items():
            targets = (port.get("targetPort") for port in service["spec"].get("ports", ()))
            ports |= {port for port in targets if isinstance(port, int)}
    token = await sandbox.metrics_token(usual.path)

    async def served(port: int) -> Json | None:
        with suppress(MidplanError):
            if usual.errors in await cluster.fetch(leader, port, usual.path):
                return {"port": port}
        with suppress(MidplanError):
            if usual.errors in await cluster.fetch_with_token(leader, port, usual.path, token):
                return {"port": port, "scheme": "https"}
        return None

    return next(filter(None, await together(*map(served, sorted(ports)))), None)


async def _schema(sandbox: ExternalSandbox, resource: Resource) -> Json:
    """Returns the schema of the resource's kind, or {} if it has no CRD that may be read."""
    group, _, version = resource.api_version.rpartition("/")
    with suppress(ApiError):
        crd = await sandbox.kube.get(CRDS, Key("", f"{resource.plural}.{group}"))
        for each in crd["spec"]["versions"]:
            if each["name"] == version:
                return dict(each["schema"]["openAPIV3Schema"])
    return {}
