"""Sets a ResourceQuota, and waits until the API server enforces it."""

from midplan.cluster.waiting import poll
from midplan.kube import ApiError, Resource
from midplan.kube.transport import Request

QUOTAS = Resource("v1", "ResourceQuota", "resourcequotas")
SERVICES = Resource("v1", "Service", "services")


async def enforce_quota(kube, namespace, **hard):
    """Admission reads quotas from a cache, so a quota has a status before it is enforced.

    This quota also forbids Services. A dry run of one is refused once the cache has caught up.
    """
    metadata = {"name": "limits", "namespace": namespace}
    await kube.create(QUOTAS, {"metadata": metadata, "spec": {"hard": hard | {"services": "0"}}})
    service = {"metadata": metadata, "spec": {"clusterIP": "None"}}

    async def refused():
        try:
            await kube.request(
                Request("POST", SERVICES.path(namespace), {"dryRun": "All"}, service)
            )
        except ApiError as error:
            if "exceeded quota" in str(error):
                return True
            raise
        return False

    await poll(refused, "the quota was not enforced")
