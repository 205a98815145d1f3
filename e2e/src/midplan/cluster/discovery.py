"""Asks the API server which kinds it serves."""

from contextlib import suppress
from dataclasses import dataclass

from midplan.kube import ApiError, Client, NotFound, Resource
from midplan.kube.transport import Request


@dataclass(frozen=True)
class Served:
    resource: Resource
    namespaced: bool
    verbs: tuple[str, ...]
    short_names: tuple[str, ...]

    def is_called(self, word: str) -> bool:
        """By kubectl's rules: `deploy`, `Deployment`, `deployments.apps` and so on."""
        name, _, group = word.lower().partition(".")
        our_group, _, version = self.resource.api_version.rpartition("/")
        names = self.resource.kind.lower(), self.resource.plural, *self.short_names
        return name in names and group in ("", our_group, f"{version}.{our_group}")


async def find_kind(kube: Client, api_version: str, kind: str) -> Served | None:
    with suppress(NotFound):
        served = await _served_in(kube, api_version)
        return next((each for each in served if each.resource.kind == kind), None)
    return None


async def all_served(kube: Client) -> list[Served]:
    """Each kind at its group's preferred version. The built-in ones come first."""
    groups = (await kube.request(Request("GET", "/apis")))["groups"]
    found = []
    for version in ["v1", *(group["preferredVersion"]["groupVersion"] for group in groups)]:
        with suppress(ApiError):  # a group that another server provides may be down
            found += await _served_in(kube, version)
    return found


async def _served_in(kube: Client, api_version: str) -> list[Served]:
    group = await kube.request(Request("GET", Resource(api_version, "", "").path()))
    return [
        Served(
            Resource(api_version, each["kind"], each["name"]),
            each["namespaced"],
            tuple(each.get("verbs") or ()),
            tuple(each.get("shortNames") or ()),
        )
        for each in group.get("resources") or ()
        if "/" not in each["name"]
    ]
