"""Asks the API server whether it can reach a webhook.

A ready pod does not show that. The CA bundle may not be injected yet, the Service may not route
yet, and the pod may start to listen only once it has a certificate. Nor does a dry run of the
operator's own kind, which reaches a validating webhook only if it is valid.

So midplan registers a copy of the webhook, which matches nothing but one dry run of its own. The
copy has the same address and CA bundle, and a path that no handler of the operator's serves. Any
HTTP reply, such as 404, shows that the whole way is open.
"""

import base64
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from midplan.base.errors import MidplanError
from midplan.base.pki import Authority
from midplan.cluster.waiting import poll
from midplan.kube import ApiError, Client, Json, Key
from midplan.kube.resources import CONFIG_MAPS
from midplan.kube.transport import Request
from midplan.testbed.external.webhooks import MUTATING, PROBE_PREFIX, Registration, Webhook

_PATH = "/midplan-probe"
_CALL_SECONDS = 3
_CONNECTIONS = 8
"""A Service sends each connection to one of its pods, and only some of those may be listening."""
_NO_REPLY = 'failed to call webhook: Post "', "could not get REST client"
"""The API server gives every failed call the same status. Only these words say that none came."""
_DROPPED = re.compile(r"EOF$|stream error|connection reset")


async def why_unreachable(kube: Client, webhooks: Sequence[Webhook], owner: Json) -> str | None:
    """Returns why the first webhook that does not answer fails, or None if they all answer.

    `owner` refers to a namespace of ours. The dry runs are made there, and it owns the copies.
    """
    servers = {repr(_probe_config(each)): each for each in reversed(webhooks)}
    for webhook in reversed(servers.values()):
        if cause := await _why_silent(kube, _probe_config(webhook), owner):
            return f"{webhook.name} does not answer the API server: {cause}"
    return None


async def why_unavailable(kube: Client, api_service: Registration) -> str | None:
    """Calls the API itself, because its Available condition lags behind a restart."""
    spec = api_service.raw["spec"]
    cause = await _failure(kube, Request("GET", f"/apis/{spec['group']}/{spec['version']}"))
    return cause and f"the APIService {api_service.name} does not answer the API server: {cause}"


def _probe_config(webhook: Webhook) -> Json:
    config = webhook.client_config
    if service := config.get("service"):
        return config | {"service": service | {"path": _PATH}}
    return config | {"url": urlsplit(config["url"])._replace(path=_PATH).geturl()}


async def _why_silent(kube: Client, config: Json, owner: Json) -> str | None:
    cause = await _probe(kube, config, owner)
    if not (cause and _DROPPED.search(cause)):
        return cause
    # Either a proxy with nothing behind it has hung up, or a handler that takes every path could
    # not read a ConfigMap. Only the second has a certificate, which an unrelated CA will refuse.
    unrelated = base64.b64encode(Authority.create("midplan-probe").certificate).decode()
    return await _probe(kube, config | {"caBundle": unrelated}, owner, "x509:") and cause


async def _probe(kube: Client, config: Json, owner: Json, expected: str = "") -> str | None:
    """Returns why a call got no reply, unless that has the `expected` words."""
    name, namespace = PROBE_PREFIX + secrets.token_hex(4), owner["name"]
    # The API server keeps a client for each name, so each copy makes a new connection.
    copies = [f"copy-{index}" for index in range(_CONNECTIONS)]
    hooks = [_hook(name, copy, config, [copy], namespace) for copy in copies]
    # The last hook always fails. So a dry run that succeeds was made before the copies took effect.
    nowhere = {"service": {"namespace": namespace, "name": "none"}}
    hooks.append(_hook(name, "last", nowhere, copies, namespace))
    metadata = {"name": name, "ownerReferences": [owner]}
    try:
        await _register(kube, {"metadata": metadata, "webhooks": hooks})
        for copy in copies:
            message = await _dry_run(kube, namespace, {name: copy})
            if name not in message:
                return message
            silent = f"{copy}.{name}" in message and any(words in message for words in _NO_REPLY)
            if silent and not (expected and expected in message):
                return message.rpartition('": ')[2]
        return None
    finally:
        with suppress(ApiError):  # It matches nothing else, and goes with its owner.
            await kube.delete(MUTATING, Key("", name))


async def _register(kube: Client, configuration: Json) -> None:
    try:
        await kube.create(MUTATING, configuration)
    except ApiError as error:
        raise MidplanError(
            "midplan tests the operator's webhooks through a MutatingWebhookConfiguration of its "
            f"own, and needs the right to create and delete one: {error}"
        ) from None


def _hook(label: str, name: str, config: Json, values: list[str], namespace: str) -> Json:
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": [CONFIG_MAPS.plural]}
    return {
        "name": f"{name}.{label}.midplan.dev",
        "clientConfig": config,
        "rules": [rule | {"operations": ["CREATE"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "objectSelector": {
            "matchExpressions": [{"key": label, "operator": "In", "values": values}]
        },
        "admissionReviewVersions": ["v1"],
        "failurePolicy": "Fail",
        "sideEffects": "None",
        "timeoutSeconds": _CALL_SECONDS,
    }


async def _dry_run(kube: Client, namespace: str, labels: Json) -> str:
    """Returns the message with which a ConfigMap that has these labels is refused."""
    body = {"metadata": {"name": "probe", "labels": labels}}
    request = Request("POST", CONFIG_MAPS.path(namespace), {"dryRun": "All"}, body)
    failure = "the API server did not call the webhook that midplan registered"
    return str(await poll(lambda: _failure(kube, request), failure))


async def _failure(kube: Client, request: Request) -> str | None:
    """Sends the request once. The client's own methods would retry the failures looked for here."""
    try:
        async with kube.transport.open(request, kube.timeout):
            return None
    except ApiError as error:
        return str(error)
