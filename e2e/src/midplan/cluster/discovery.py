"""Asks the API server which kinds it serves, and applies manifests of any of them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from midplan.base.errors import UsageError
from midplan.cluster.waiting import poll
from midplan.kube import ApiError, Client, Json, Key, NotFound, Resource
from midplan.kube.resources import CRDS
from midplan.kube.transport import Request


@dataclass(frozen=True)
class APIResource:
    resource: Resource
    namespaced: bool
    verbs: tuple[str, ...]
    short_names: tuple[str, ...]

    def has_name(self, word: str) -> bool:
        """Whether kubectl knows the resource by that word, such as `deploy` or `pods`."""
        name, _, group = word.lower().partition(".")
        our_group, _, version = self.resource.api_version.rpartition("/")
        names = self.resource.kind.lower(), self.resource.plural, *self.short_names
        return name in names and group in ("", our_group, f"{version}.{our_group}")


async def find_kind(kube: Client, api_version: str, kind: str) -> APIResource | None:
    with suppress(NotFound):
        served = await _served_in(kube, api_version)
        return next((each for each in served if each.resource.kind == kind), None)
    return None


async def all_served(kube: Client) -> list[APIResource]:
    """Lists each kind at its group's preferred version. The built-in kinds come first."""
    groups = (await kube.request(Request("GET", "/apis")))["groups"]
    found = []
    for version in ["v1", *(group["preferredVersion"]["groupVersion"] for group in groups)]:
        with suppress(ApiError):  # The server behind an aggregated API may be down.
            found += await _served_in(kube, version)
    return found


async def api_versions(kube: Client) -> set[str]:
    """Returns each `group/version` and `group/version/Kind`, as Helm's `.Capabilities` has them."""
    groups = (await kube.request(Request("GET", "/apis")))["groups"]
    versions = ["v1", *(each["groupVersion"] for group in groups for each in group["versions"])]
    # The server behind an aggregated API may be down, and is then not worth the usual retries.
    impatient, found = replace(kube, timeout=kube.timeout / 6), set(versions)
    for version in versions:
        with suppress(ApiError):
            found |= {
                f"{version}/{each.resource.kind}" for each in await _served_in(impatient, version)
            }
    return found


async def cluster_scoped(
    kube: Client, manifests: Iterable[Json], crds: Iterable[Json]
) -> list[Json]:
    """Returns the manifests that belong to no namespace.

    `crds` define kinds that the cluster may not serve yet. A kind that neither knows is included,
    since it may turn out to be cluster-scoped.
    """
    defined = {name: crd["spec"].get("scope") for crd in crds for name in versions_defined(crd)}
    namespaced = {name: scope == "Namespaced" for name, scope in defined.items()}
    found = []
    for manifest in manifests:
        version, kind = manifest["apiVersion"], manifest["kind"]
        if (name := f"{version}/{kind}") not in namespaced:
            served = await find_kind(kube, version, kind)
            namespaced[name] = bool(served and served.namespaced)
        if not namespaced[name]:
            found.append(manifest)
    return found


def versions_defined(crd: Json) -> set[str]:
    """Returns what the object adds to `api_versions`, which is nothing unless it is a valid CRD."""
    match crd:
        case {
            "kind": CRDS.kind,
            "spec": {"group": group, "names": {"kind": kind}, "versions": list(versions)},
        }:
            served = [v.get("name") for v in versions if isinstance(v, dict) and v.get("served")]
            return {f"{group}/{version}{end}" for version in served for end in ("", f"/{kind}")}
    return set()


async def _served_in(kube: Client, api_version: str) -> list[APIResource]:
    group = await kube.request(Request("GET", Resource(api_version, "", "").path()))
    return [
        APIResource(
            Resource(api_version, each["kind"], each["name"]),
            each["namespaced"],
            tuple(each.get("verbs") or ()),
            tuple(each.get("shortNames") or ()),
        )
        for each in group.get("resources") or ()
        if "/" not in each["name"]
    ]


async def apply_manifests(kube: Client, manifests: Iterable[Json]) -> None:
    known: dict[tuple[str, str], APIResource] = {}
    for manifest in manifests:
        metadata = dict(manifest.get("metadata") or {})
        version, kind = manifest.get("apiVersion"), manifest.get("kind")
        if not (version and kind and metadata.get("name")):
            raise UsageError("a manifest needs apiVersion, kind and metadata.name")
        if (version, kind) not in known:
            if not (found := await find_kind(kube, version, kind)):
                raise UsageError(f"the cluster has no kind {kind} in {version}. Is a CRD missing?")
            known[version, kind] = found
        namespace = metadata.pop("namespace", "") or "default"
        if known[version, kind].namespaced:
            metadata["namespace"] = namespace
        resource = known[version, kind].resource
        await kube.apply(resource, manifest | {"metadata": metadata})
        if resource == CRDS:
            await await_served(kube, metadata["name"])


async def await_served(kube: Client, name: str) -> None:
    async def served() -> bool:
        crd = await kube.get(CRDS, Key("", name))
        conditions, spec = crd.get("status", {}).get("conditions") or [], crd["spec"]
        if not any(c["type"] == "Established" and c["status"] == "True" for c in conditions):
            return False
        # Discovery lists a new kind a little after its CRD is Established.
        versions = [f"{spec['group']}/{v['name']}" for v in spec["versions"] if v["served"]]
        return all([await find_kind(kube, version, spec["names"]["kind"]) for version in versions])

    await poll(served, f"the CRD {name} was not established")
