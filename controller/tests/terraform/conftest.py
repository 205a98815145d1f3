import pytest

from midplan.controller.terraform.api import CallRecord, Terraform


@pytest.fixture
def terraform():
    def make(name="app", metadata=None, status=None, **spec):
        spec = {"interval": "100s", "sourceRef": {"kind": "ConfigMap", "name": "src"}} | spec
        metadata = {"name": name, "namespace": "ns", "uid": "u", "generation": 2} | (metadata or {})
        return Terraform.model_validate(
            {"metadata": metadata, "spec": spec, "status": status or {}}
        )

    return make


@pytest.fixture
def record():
    """A call that began at 1000 on the runner's clock, which is 900 s ahead of the controller's."""

    def make(call="Plan", **changes):
        where = {"pod": "p", "pod_uid": "pod-uid", "node": "n", "grace_seconds": 30}
        when = {"recorded_at": 100.0, "since": 1000.0}
        return CallRecord(call=call, run_id="r", lock_owner="tf@p", **where | when | changes)

    return make
