"""Runs a kubeconfig's exec plugin as client-go does.

The official client hides the plugin's standard error, where a login prompt appears. It also tells
the plugin nothing of the cluster, and does not say when the answer expires.
"""

import asyncio
import base64
import json
import math
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, Field, ValidationError

from midplan.base.errors import UsageError
from midplan.kube.kubeconfig import Context
from midplan.kube.models import Model
from midplan.kube.resources import Json

_EXTENSION = "client.authentication.k8s.io/exec"
_CLUSTER_KEYS = (
    *("server", "tls-server-name", "insecure-skip-tls-verify", "certificate-authority-data"),
    *("proxy-url", "disable-compression"),
)


class _Variable(Model):
    name: str
    value: str = Field(repr=False)


class _Plugin(Model):
    api_version: str
    command: str
    args: tuple[str, ...] | None = Field(None, repr=False)
    env: tuple[_Variable, ...] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = "IfAvailable"

    def error(self, problem: str, fix: str = "Does kubectl work with this context?") -> UsageError:
        return UsageError(f"the kubeconfig's exec plugin {self.command} {problem}. {fix}")


class Login(Model):
    """The `status` of a plugin's answer."""

    token: str | None = Field(None, repr=False)
    client_certificate_data: str | None = None
    client_key_data: str | None = Field(None, repr=False)
    expiration_timestamp: AwareDatetime | None = None

    @property
    def expires_at(self) -> float:
        return self.expiration_timestamp.timestamp() if self.expiration_timestamp else math.inf

    def as_user(self) -> Json:
        """Returns the same credentials as the keys of a kubeconfig's user."""
        user = {"token": self.token} if self.token else {}
        if self.client_certificate_data and self.client_key_data:
            user["client-certificate-data"] = _base64(self.client_certificate_data.encode())
            user["client-key-data"] = _base64(self.client_key_data.encode())
        return user


class _Answer(Model):
    api_version: str
    status: Login


def needs_plugin(user: Json) -> bool:
    """Credentials that the kubeconfig holds itself come before its plugin."""
    has_certificate = "client-certificate" in user or "client-certificate-data" in user
    has_key = "client-key" in user or "client-key-data" in user
    has_secret = any(key in user for key in ("token", "tokenFile", "username"))
    return "exec" in user and not has_secret and not (has_certificate and has_key)


async def log_in(context: Context) -> Login:
    plugin = _Plugin.model_validate(context.user["exec"])
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise plugin.error("has interactiveMode: Always", "Run midplan in a terminal")
    spec: Json = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(context.cluster)
    question = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    output = await _run(plugin, question, interactive)
    try:
        answer = _Answer.model_validate_json(output)
    except ValidationError:  # The error is left out, because it may quote a token.
        raise plugin.error("did not print an ExecCredential") from None
    if answer.api_version != plugin.api_version:
        raise plugin.error(
            f"answered in {answer.api_version}", "Set that as its apiVersion in the kubeconfig"
        )
    if not answer.status.as_user():
        raise plugin.error("gave neither a token nor a client certificate with its key")
    return answer.status


async def _run(plugin: _Plugin, question: Json, interactive: bool) -> bytes:
    """The plugin shares our standard error, and our standard input if it is interactive."""
    variables = {each.name: each.value for each in plugin.env or ()}
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args or (),
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": json.dumps(question)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        fix = plugin.install_hint or "Install it, or correct its command in the kubeconfig"
        raise plugin.error(f"cannot be run: {error.strerror}", fix.strip()) from None
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):
                process.kill()
                await asyncio.wait_for(process.wait(), 5)  # Its children may hold the pipe open.
    if process.returncode:
        raise plugin.error(f"exited with {process.returncode}")
    return output


def _cluster_info(cluster: Json) -> Json:
    info = {key: cluster[key] for key in _CLUSTER_KEYS if key in cluster}
    if "certificate-authority" in cluster and "certificate-authority-data" not in cluster:
        authority = Path(cluster["certificate-authority"]).read_bytes()
        info["certificate-authority-data"] = _base64(authority)
    extensions = {each["name"]: each["extension"] for each in cluster.get("extensions", ())}
    return info | {"config": extensions.get(_EXTENSION)}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
