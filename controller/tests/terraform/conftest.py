import asyncio
import copy
import itertools
import json
import re
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from midplan.controller import policies
from midplan.controller.terraform.deletion import Deletion
from midplan.controller.terraform.leftovers import Leftovers, Listed
from midplan.controller.terraform.prerequisites.certificates import Certificates
from midplan.controller.terraform.prerequisites.owners import Owners
from midplan.controller.terraform.prerequisites.slots import Slots
from midplan.controller.terraform.reconciler import Reconciler
from midplan.controller.terraform.recovery.fencing import Fencing
from midplan.controller.terraform.recovery.open_calls import Recovery
from midplan.controller.terraform.resource.status import TERRAFORMS, CallRecord, Terraform
from midplan.controller.terraform.run.connection import RunnerError
from midplan.controller.terraform.run.pod_template import RunnerOptions
from midplan.controller.terraform.run.pods import RunnerPods
from midplan.controller.terraform.run.publish import Publisher
from midplan.kube import Conflict, Key, Pod
from midplan.kube.models import timestamp
from midplan.kube.resources import CONFIG_MAPS, LEASES, NAMESPACES, NODES, PODS, SECRETS
from midplan.link import WorkerLost
from midplan.proto.v1 import runner_pb2 as pb
from midplan.runtime import Informer


@pytest.fixture
def terraform():
    def make(name="app", metadata=None, status=None, **spec):
        spec = {"interval": "100s", "sourceRef": {"kind": "ConfigMap", "name": "src"}} | spec
        metadata = {"name": name, "namespace": "ns", "uid": "u", "generation": 2} | (metadata or {})
        return Terraform.model_validate(
            {"metadata": metadata, "spec": spec, "status": status or {}}
        )

    return make


@pytest.fixture
def record():
    """A call that began at 1000 on the runner's clock, which is 900 s ahead of the controller's."""

    def make(call="Plan", **changes):
        where = {"pod": "p", "pod_uid": "pod-uid", "node": "n", "grace_seconds": 30}
        when = {"recorded_at": 100.0, "since": 1000.0}
        return CallRecord(call=call, run_id="r", lock_owner="tf@p", **where | when | changes)

    return make


# What follows runs the real reconciler on virtual time, with fakes for the API server and runners.


class FakeKube:
    """Keeps objects in memory, and shows each change to an informer at once."""

    def __init__(self):
        self.objects = {}
        self.informers = {}
        self.refuse = lambda verb, resource, body: None
        self._versions = itertools.count(1)

    def informer(self, resource, decode):
        return self.informers.setdefault(resource.plural, Informer(self, resource, decode))

    def all(self, resource):
        return [raw for (plural, _), raw in self.objects.items() if plural == resource.plural]

    def put(self, resource, raw):
        version = str(next(self._versions))
        metadata = {"namespace": "ns", "uid": f"uid-{version}"} | raw["metadata"]
        raw = raw | {"kind": resource.kind, "metadata": metadata | {"resourceVersion": version}}
        self.objects[resource.plural, Key.of(raw)] = raw
        if informer := self.informers.get(resource.plural):
            informer._store(raw)
        if metadata.get("deletionTimestamp") and not metadata.get("finalizers"):
            self.remove(resource, Key.of(raw))
        return copy.deepcopy(raw)

    def remove(self, resource, key):
        found = self.objects.pop((resource.plural, key), None)
        if found and (informer := self.informers.get(resource.plural)):
            informer._remove(key, informer.get(key))
        return bool(found)

    async def find(self, resource, key):
        return copy.deepcopy(self.objects.get((resource.plural, key)))

    get = find

    async def list(self, resource, selection):
        label, _, value = selection.labels.partition("=")
        items = self.all(resource)
        chosen = [
            i for i in items if not label or i["metadata"].get("labels", {}).get(label) == value
        ]
        return SimpleNamespace(items=copy.deepcopy(chosen))

    async def read_text(self, path, **query):
        return ""

    async def create(self, resource, body):
        if resource == PODS:
            running = {"name": "runner", "state": {"running": {}}}
            status = {"phase": "Running", "podIP": "127.0.0.1", "containerStatuses": [running]}
            body = body | {"spec": body["spec"] | {"nodeName": "node"}, "status": status}
        return self.put(resource, body)

    async def update(self, resource, body):
        return self.put(resource, body)

    async def patch(self, resource, key, patch, subresource=""):
        self.refuse("patch", resource, patch)
        raw, (version, change) = await self.find(resource, key), patch
        if version["value"] != raw["metadata"]["resourceVersion"]:
            raise Conflict(409, "conflict")
        if subresource:
            raw["status"] = change["value"]
        else:
            raw["metadata"]["finalizers"] = change["value"]
        return self.put(resource, raw)

    async def delete(self, resource, key, **preconditions):
        if (raw := await self.find(resource, key)) and raw["metadata"].get("finalizers"):
            raw["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
            return bool(self.put(resource, raw))
        return self.remove(resource, key)


class FakeRunner:
    """Stands for every runner's stub. A function in `script[method]` handles one call of it."""

    def __init__(self, clock, kube):
        self.calls = []
        self.script = defaultdict(list)
        self.has_changes = True
        self.creates = True
        self.states = {}
        """Each state by its Secret's name. Init makes one, and an Apply fills it."""
        self.outputs = []
        self.lease_seconds = 300
        self.protocol = pb.PROTOCOL_CURRENT
        self._kube = kube
        self._clock = clock

    def methods(self):
        return [method for method, _ in self.calls]

    def request(self, method):
        return [request for name, request in self.calls if name == method][-1]

    def state(self):
        """The state that the last Init chose."""
        init = self.request("Init")
        suffix = re.search(r'secret_suffix = "(.*)"', init.backend_hcl)
        name = f"tfstate-{init.workspace}-{suffix[1]}" if suffix else init.backend_hcl
        if name not in self.states:
            self.states[name] = pb.State(lineage=f"lineage-{len(self.calls)}", serial=1)
            if suffix:
                self.states[name].secret = f"ns/{name}"
                if (SECRETS.plural, Key("ns", name)) not in self._kube.objects:
                    self._kube.put(SECRETS, {"metadata": {"name": name}})
        return self.states[name]

    def __getattr__(self, method):
        async def call(request, timeout=None):
            if method == "Upload":
                request = [part async for part in request]
            self.calls.append((method, request))
            if self.script[method]:
                await self.script[method].pop(0)()
            if method == "Apply":
                self.has_changes = False
                self.state().serial += 1
                self.state().has_resources = not self.request("Plan").destroy
                return pb.ApplyReply(summary="1 added", outputs=self.outputs, state=self.state())
            identity = pb.Identity(
                lock_owner="tf@pod",
                clock=self._clock(),
                lease_seconds=self.lease_seconds,
                protocol=self.protocol,
            )
            if method == "Init":
                self.state()
                files = b"".join(part.chunk for part in self.request("Upload"))
                return pb.InitReply(identity=identity, module_digest=files.hex())
            if method == "Plan":
                return pb.PlanReply(
                    identity=identity,
                    outputs=self.outputs,
                    has_changes=self.has_changes,
                    creates=self.has_changes and self.creates and not request.destroy,
                    summary="1 to add",
                    readable="+ a",
                    state=self.state(),
                )
            return getattr(pb, f"{method}Reply")(identity=identity)

        return call


class Harness:
    def __init__(self):
        loop, start = asyncio.get_running_loop(), time.time()
        self.clock = lambda: start + loop.time()
        self.kube = FakeKube()
        self.runner = FakeRunner(self.clock, self.kube)
        self.kube.put(NAMESPACES, {"metadata": {"namespace": "", "name": "ns"}})
        self.events, self.woken = [], []
        self.kube.put(CONFIG_MAPS, {"metadata": {"name": "src"}, "data": {"main.tf": "# one"}})
        self.kube.put(NODES, {"metadata": {"namespace": "", "name": "node"}})
        self.start_controller()

    def start_controller(self, slots=8, max_runs=0):
        """Makes a controller that remembers nothing, as after a restart."""
        kube, self.kube.informers = self.kube, {}
        terraforms = kube.informer(TERRAFORMS, Terraform.model_validate)
        pod_cache = kube.informer(PODS, Pod.model_validate)
        certificates = Certificates(kube, "system", self.clock)
        options = RunnerOptions("image", policies.resolve("hardened"), 60)
        pods = RunnerPods(kube, pod_cache, certificates, options)
        publisher = Publisher(kube, certificates)
        recovery = Recovery(kube, pods, Fencing(kube, pod_cache, 30, self.clock), publisher)
        self.slots = Slots(slots, max_runs, terraforms, self.woken.append)
        parts = certificates, self.slots, pods, publisher, recovery, Owners(kube, terraforms)
        self._reconciler = Reconciler(kube, terraforms, self, *parts, Deletion(kube), self.clock)
        references = [kube.informer(each, Listed.decode) for each in (CONFIG_MAPS, SECRETS)]
        self._leftovers = Leftovers(kube, terraforms, references)
        for resource in TERRAFORMS, PODS, CONFIG_MAPS, SECRETS:
            for raw in kube.all(resource):
                kube.informers[resource.plural]._store(raw)

    def emit(self, resource, about, reason, message, warning=False):
        self.events.append(reason)

    @asynccontextmanager
    async def dial(self, endpoint, policy):
        yield SimpleNamespace(
            policy=policy,
            state=lambda: "READY",
            ready=lambda timeout, gone: asyncio.sleep(0),
            stub=lambda stub_class, gone: self.runner,
        )

    def create(self, name="app", **spec):
        source = {"kind": "ConfigMap", "name": "src"}
        spec = {"interval": "10m", "approvePlan": "auto", "sourceRef": source} | spec
        self.kube.put(TERRAFORMS, {"metadata": {"name": name, "generation": 1}, "spec": spec})

    def edit(self, name="app", metadata=None, **spec):
        raw = self.kube.objects[TERRAFORMS.plural, Key("ns", name)]
        metadata = (
            raw["metadata"] | {"generation": raw["metadata"]["generation"] + 1} | (metadata or {})
        )
        self.kube.put(TERRAFORMS, raw | {"metadata": metadata, "spec": raw["spec"] | spec})

    def delete(self, name="app"):
        self.edit(name, {"deletionTimestamp": "2026-01-01T00:00:00Z"})

    def tf(self, name="app"):
        return self.kube.informers[TERRAFORMS.plural].get(Key("ns", name))

    def ready(self, name="app"):
        return self.tf(name).status.condition("Ready")

    def pods(self):
        return [raw["metadata"]["name"] for raw in self.kube.all(PODS)]

    async def reconcile(self, name="app"):
        """Returns the seconds until the key runs again, if it does."""
        result = await self._reconciler.reconcile(Key("ns", name))
        await self._leftovers.reconcile(Key("ns", name))
        return result and result.requeue_after

    def lock(self, operation, owner="tf@pod"):
        info = {
            "Who": owner,
            "Operation": operation,
            "Created": timestamp(self.clock(), micro=True),
        }
        annotations = {"app.terraform.io/lock-info": json.dumps(info)}
        metadata = {"name": "lock-tfstate-default-app", "annotations": annotations}
        self.kube.put(LEASES, {"metadata": metadata, "spec": {"holderIdentity": "lock-1"}})

    def locked(self):
        return any(lease["spec"].get("holderIdentity") for lease in self.kube.all(LEASES))

    def end_pod(self, exit_code):
        (pod,) = self.kube.all(PODS)
        ended = {"name": "runner", "state": {"terminated": {"exitCode": exit_code}}}
        self.kube.put(PODS, pod | {"status": pod["status"] | {"containerStatuses": [ended]}})

    def loses(self, method, *, exit_code=None):
        """Loses the runner in its next such call, with the lock held. It exits if given a code."""

        async def handler():
            await asyncio.sleep(1)
            self.lock(f"OperationType{method}")
            if exit_code is not None:
                self.end_pod(exit_code)
            raise WorkerLost(method, "UNAVAILABLE", "the worker closed the connection")

        self.runner.script[method].append(handler)

    def fails(self, method, kind, message="it broke", **fields):
        async def handler():
            raise RunnerError(pb.Failure(kind=kind, message=message, **fields))

        self.runner.script[method].append(handler)

    def takes(self, method, seconds):
        self.runner.script[method].append(lambda: asyncio.sleep(seconds))


@pytest.fixture
async def controller(monkeypatch):
    harness = Harness()
    monkeypatch.setattr("midplan.controller.terraform.run.pods.dial", harness.dial)
    return harness
