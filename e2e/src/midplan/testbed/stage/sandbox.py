"""An experiment's share of the stage."""

from midplan.kube import Json, Key, Pod, Selection
from midplan.kube.resources import PODS
from midplan.runtime import Informer
from midplan.testbed.stage import Stage, together
from midplan.testbed.stage.pods import read_log


class Sandbox:
    """A namespace, and a view of the pods that belong to the experiment."""

    def __init__(self, stage: Stage, namespace: str) -> None:
        self.stage, self.namespace = stage, namespace
        self.cluster, self.kube = stage.cluster, stage.cluster.kube
        self.here = Selection(namespace)
        self.pods = Informer(self.kube, PODS, self.decode_pod, self.here)

    def key(self, name: str) -> Key:
        return Key(self.namespace, name)

    def decode_pod(self, raw: Json) -> Pod:
        return Pod.model_validate(raw)

    def all_pods(self) -> list[Pod]:
        return self.pods.values()

    async def whole_pods(self) -> tuple[Json, ...]:
        """The same pods with every field, as the API server has them now."""
        found = await together(*(self.kube.find(PODS, pod.key) for pod in self.all_pods()))
        return tuple(filter(None, found))

    async def logs(self) -> dict[str, str]:
        """For people to read. It leaves out a log that is slow to come, so judge nothing by it."""
        pods, patience = self.all_pods(), 2 * self.stage.scale  # a pod's node may be lost
        logs = await together(*(read_log(self.cluster, pod, within=patience) for pod in pods))
        return {pod.key.name: log for pod, log in zip(pods, logs, strict=True) if log is not None}
