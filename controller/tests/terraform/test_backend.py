import copy

import pytest

from midplan.controller.terraform.prerequisites.backend import KubernetesBackend
from midplan.kube import Conflict


class Leases:
    """The first update meets a conflict, after which `next_holder` has the lock."""

    def __init__(self, next_holder):
        self.lease = {"metadata": {}, "spec": {"holderIdentity": "ours"}}
        self.next_holders = [next_holder]

    async def find(self, resource, key):
        return copy.deepcopy(self.lease)

    async def update(self, resource, lease):
        if self.next_holders:
            self.lease["spec"]["holderIdentity"] = self.next_holders.pop()
            raise Conflict(409, "conflict")
        self.lease = lease


@pytest.mark.parametrize(("holder", "left"), [("ours", None), ("theirs", "theirs")])
async def test_an_unlock_that_meets_a_conflict_says_whether_it_released(terraform, holder, left):
    leases = Leases(holder)
    assert await KubernetesBackend(leases, terraform()).unlock("ours") == (left is None)
    assert leases.lease["spec"].get("holderIdentity") == left
