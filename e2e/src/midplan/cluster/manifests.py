"""Applies manifests of any kind, finding each kind's resource by discovery."""

from collections.abc import Iterable

from midplan.base.errors import UsageError
from midplan.cluster.discovery import Served, find_kind
from midplan.cluster.waiting import poll
from midplan.kube import Client, Json, Key
from midplan.kube.resources import CRDS


async def apply_manifests(kube: Client, manifests: Iterable[Json]) -> None:
    known: dict[tuple[str, str], Served] = {}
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
        # Discovery lags a little behind the condition.
        versions = [f"{spec['group']}/{v['name']}" for v in spec["versions"] if v["served"]]
        return all([await find_kind(kube, version, spec["names"]["kind"]) for version in versions])

    await poll(served, f"the CRD {name} was not established")
