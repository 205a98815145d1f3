"""A pod's sandbox holds its address and folders, and answers the downward API."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path

from midplan.cluster.agent.node import Node
from midplan.cluster.agent.spec import BoundPod, ContainerSpec
from midplan.cluster.kubeconfig import render_kubeconfig
from midplan.kube import ApiError, Key
from midplan.kube.resources import CONFIG_MAPS, SECRETS

_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class SetupError(Exception):
    """A Secret, volume or other thing that the pod needs is missing. The agent will try again."""


def retry_delays() -> Iterator[float]:
    """The delays start short, since a Secret that a pod owns is created just after the pod."""
    delay = 0.02
    while True:
        yield delay
        delay = min(delay * 1.5, 2.0)


class Sandbox:
    def __init__(self, pod: BoundPod, node: Node) -> None:
        self.pod, self.node = pod, node
        self.ip: str = pod.status.get("podIP", "")
        # The name is short, because pods make Unix sockets here, whose paths are at most 107 bytes.
        short = pod.metadata.uid.replace("-", "")[:12]
        self.root = node.settings.state / "pods" / short
        self.home = self.root / "home"
        self.logs = (
            node.settings.logs / f"{pod.metadata.namespace}_{pod.metadata.name[:150]}_{short}"
        )

    def folder(self, volume_name: str) -> Path:
        volume = next(volume for volume in self.pod.spec.volumes if volume.name == volume_name)
        claims = self.node.settings.state / "claims" / self.pod.metadata.namespace
        if volume.persistent_volume_claim:
            return claims / volume.persistent_volume_claim.claim_name
        return Path(volume.host_path.path) if volume.host_path else self.root / "v" / volume_name

    def mounts(self, container: ContainerSpec) -> dict[str, Path]:
        return {
            path: self.folder(mount.name) / mount.sub_path
            for mount in container.volume_mounts
            # /tmp stays the machine's, because users' variables name files that are there.
            if (path := mount.mount_path.rstrip("/")) not in ("", "/tmp")
        }

    def rewrite(self, container: ContainerSpec, text: str) -> str:
        return rewrite_paths(text, self.mounts(container))

    def kubeconfig(self, container: ContainerSpec) -> Path | None:
        """Writes a kubeconfig and returns its path, if the container mounts its service account."""
        if (account := self.mounts(container).get(_SERVICE_ACCOUNT)) is None:
            return None
        settings, path = self.node.settings, self.root / f"{container.name}.kubeconfig"
        cluster = {
            "server": settings.api_server.read_text(),
            "certificate-authority": str(settings.ca),
        }
        user = {"tokenFile": str(account / "token")}
        path.write_text(render_kubeconfig(cluster, user, self.pod.metadata.namespace))
        return path

    def field(self, path: str) -> str:
        """Returns the value of a field of the downward API, such as `status.podIP`."""
        metadata, settings = self.pod.metadata, self.node.settings
        fields = {
            "metadata.name": metadata.name,
            "metadata.namespace": metadata.namespace,
            "metadata.uid": metadata.uid,
            "spec.nodeName": settings.name,
            "spec.serviceAccountName": self.pod.spec.service_account_name,
            "status.podIP": self.ip,
            "status.podIPs": self.ip,
            "status.hostIP": settings.address,
            "status.hostIPs": settings.address,
        }
        for name, values in (("labels", metadata.labels), ("annotations", metadata.annotations)):
            fields[f"metadata.{name}"] = "\n".join(
                f"{key}={json.dumps(value)}" for key, value in sorted(values.items())
            )
            fields |= {f"metadata.{name}['{key}']": value for key, value in values.items()}
        return fields.get(path, "")

    async def read(self, name: str, *, secret: bool, optional: bool) -> dict[str, bytes]:
        resource = SECRETS if secret else CONFIG_MAPS
        try:
            found = await self.node.kube.find(resource, Key(self.pod.metadata.namespace, name))
        except ApiError as error:
            raise SetupError(f"cannot read {resource.kind} {name}: {error}") from error
        if found is None:
            if optional:
                return {}
            raise SetupError(f'{resource.kind.lower()} "{name}" not found')
        encoded = found.get("data" if secret else "binaryData") or {}
        plain = {} if secret else found.get("data") or {}
        return {key: base64.b64decode(value) for key, value in encoded.items()} | {
            key: value.encode() for key, value in plain.items()
        }


def rewrite_paths(text: str, mounts: dict[str, Path]) -> str:
    """Stands in for a mount namespace: `/data` and `--in=/data/x` change, `/database` does not."""
    if not mounts:
        return text
    longest_first = "|".join(map(re.escape, sorted(mounts, key=len, reverse=True)))
    whole_prefix = rf"(?<![\w./~)}}-])({longest_first})(?![\w.-])"
    return re.sub(whole_prefix, lambda found: str(mounts[found[1]]), text)
