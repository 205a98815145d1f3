"""What is reported is what happened."""

import asyncio
import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from midplan.controller.terraform.backend import ClusterState
from midplan.controller.terraform.ledger import Ledger
from midplan.controller.terraform.reconciler import Reconciliation
from midplan.controller.terraform.setbacks import Failed
from midplan.kube import Conflict


async def times_out_by_itself():
    raise TimeoutError("the registry is slow")


@pytest.mark.parametrize(
    ("timeout", "step", "said"),
    [
        (None, times_out_by_itself, "the registry is slow"),
        ("1h", times_out_by_itself, "the registry is slow"),
        ("10ms", lambda: asyncio.sleep(60), "spec.timeout (10ms)"),
    ],
)
async def test_spec_timeout_is_blamed_only_when_it_ran_out(terraform, timeout, step, said):
    slots = SimpleNamespace(hold=lambda key, look_again: nullcontext())
    parts = SimpleNamespace(kube=None, ledger=Ledger, slots=slots)
    with pytest.raises(Failed) as raised:
        async with Reconciliation(parts, terraform(timeout=timeout)).admitted():
            await step()
    assert said in raised.value.message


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
    assert await ClusterState(leases, terraform()).unlock("ours") == (left is None)
    assert leases.lease["spec"].get("holderIdentity") == left
