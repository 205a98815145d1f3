"""The controller: for each Task it starts a worker pod, calls it, and records the result."""

import asyncio
import os

from midplan.kube import Json, Key, Object, Pod, Resource, Selection, connect
from midplan.kube.resources import PODS
from midplan.link import Endpoint, WorkerLost, dial, pod_gone
from midplan.runtime import Manager, RetryError, run
from policy import POLICY
from worker_pb2 import WorkRequest
from worker_pb2_grpc import WorkerStub

TASKS = Resource("minimal.midplan.dev/v1", "Task", "tasks")


def worker_pod(task: Object) -> Json:
    container = {
        "name": "worker",
        "image": "midplan-minimal:dev",
        "args": ["worker.py"],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
    }
    return {
        "metadata": {
            # Each attempt gets a fresh name, because a dead pod can hold its name for a long time.
            "generateName": "worker-",
            "namespace": task.metadata.namespace,
            "labels": {"app": "worker", "task": task.uid},
            "ownerReferences": [task.as_owner(TASKS)],
        },
        "spec": {
            "containers": [container],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 5,
        },
    }


async def main() -> None:
    namespace = os.environ["POD_NAMESPACE"]
    async with connect() as kube:
        manager = Manager(kube, "minimal", http=(os.environ["POD_IP"], 8080))
        tasks = manager.informer(TASKS, Object.model_validate, Selection(namespace))
        pods = manager.informer(PODS, Pod.model_validate, Selection(namespace, "app=worker"))

        async def reconcile(key: Key) -> None:
            # The cache may not show our last write yet, so the Task is read from the API server.
            raw = await kube.find(TASKS, key)
            if raw is None or "result" in raw.get("status", {}):
                return
            task, request = Object.model_validate(raw), WorkRequest(seconds=raw["spec"]["seconds"])

            try:
                # Start a pod, and wait for its address.
                created = Key.of(await kube.create(PODS, worker_pod(task)))
                async with asyncio.timeout(60):
                    pod = await pods.until(created, lambda pod: pod and pod.status.pod_ip)
                assert pod is not None

                # Wait until the worker serves, and then make the call.
                gone = pod_gone(pods, pod)
                async with dial(Endpoint.insecure(pod.status.pod_ip, 50051), POLICY) as link:
                    await link.ready(timeout=60, gone=gone)
                    reply = await link.stub(WorkerStub, gone=gone).Work(request)
            except TimeoutError:
                raise RetryError("the worker pod got no address within a minute") from None
            except WorkerLost as lost:
                # However the worker died, its call ends here. RetryError requeues the Task.
                raise RetryError(str(lost)) from lost
            finally:
                # Deleting by label also removes a pod that a crashed controller left behind.
                await kube.delete_collection(PODS, Selection(namespace, f"task={task.uid}"))

            await kube.patch(TASKS, key, {"status": {"result": reply.result}}, "status")

        manager.controller("minimal", reconcile, workers=4).watch(tasks)
        await manager.run()


if __name__ == "__main__":
    run(main)
