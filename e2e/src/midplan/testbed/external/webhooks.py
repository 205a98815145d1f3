"""Finds the servers of an install that the API server calls: webhooks and aggregated APIs."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from midplan.kube import ApiError, Client, Json, Key, NotFound, Resource
from midplan.kube.resources import CRDS

_ADMISSION = "admissionregistration.k8s.io/v1"
MUTATING = Resource(_ADMISSION, "MutatingWebhookConfiguration", "mutatingwebhookconfigurations")
VALIDATING = Resource(
    _ADMISSION, "ValidatingWebhookConfiguration", "validatingwebhookconfigurations"
)
API_SERVICES = Resource("apiregistration.k8s.io/v1", "APIService", "apiservices")
PROBE_PREFIX = "0-midplan-probe-"
"""Configurations are called in the order of their names, so midplan's own comes first."""


@dataclass(frozen=True)
class Webhook:
    name: str
    client_config: Json
    optional: bool = False
    """The API server goes on without it if it does not answer."""


@dataclass(frozen=True)
class Registration:
    """An object that makes the API server call other servers."""

    resource: Resource
    raw: Json

    @property
    def name(self) -> str:
        return Key.of(self.raw).name

    @property
    def webhooks(self) -> list[Webhook]:
        conversion = self.raw.get("spec", {}).get("conversion", {})
        if conversion.get("strategy") == "Webhook":
            name = f"the conversion webhook of {self.name}"
            return [Webhook(name, conversion["webhook"]["clientConfig"])]
        return [
            Webhook(
                f"the webhook {each['name']}",
                each["clientConfig"],
                optional=each["failurePolicy"] == "Ignore",
            )
            for each in self.raw.get("webhooks") or ()
        ]

    @property
    def services(self) -> set[Key]:
        callers = [self.raw.get("spec", {}), *(each.client_config for each in self.webhooks)]
        services = filter(None, (each.get("service") for each in callers))
        return {Key(each["namespace"], each["name"]) for each in services}


async def find_registrations(kube: Client, objects: Collection[Json]) -> list[Registration]:
    """Returns those among the objects, as the cluster has them now, and those that name one of the
    objects' Services, since some operators register themselves.
    """
    found = []
    for resource in MUTATING, VALIDATING, API_SERVICES, CRDS:
        for name in (Key.of(each).name for each in objects if each["kind"] == resource.kind):
            if raw := await kube.find(resource, Key("", name)):
                found.append(Registration(resource, raw))
    if services := {Key.of(each) for each in objects if each["kind"] == "Service"}:
        listed = {(each.resource, each.name) for each in found}
        found += [
            each
            for each in await all_registrations(kube)
            if each.services and each.services <= services
            if (each.resource, each.name) not in listed
        ]
    return [each for each in found if each.webhooks or each.services]


async def all_registrations(kube: Client) -> list[Registration]:
    """Lists the webhook configurations and APIServices that the user is allowed to see."""
    found = []
    for resource in MUTATING, VALIDATING, API_SERVICES:
        try:
            found += [Registration(resource, raw) for raw in (await kube.list(resource)).items]
        except ApiError as error:
            if error.status != 403:
                raise
    return [each for each in found if not each.name.startswith(PROBE_PREFIX)]


async def unregister(kube: Client, registration: Registration) -> None:
    """Stops the calls. While they fail, objects and whole namespaces cannot be deleted."""
    key = Key("", registration.name)
    if registration.resource != CRDS:
        await kube.delete(registration.resource, key)
        return
    with suppress(NotFound):
        await kube.patch(CRDS, key, {"spec": {"conversion": {"strategy": "None", "webhook": None}}})
