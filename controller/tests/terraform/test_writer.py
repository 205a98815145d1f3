import pytest

from midplan.controller.terraform.resource.writer import StatusWriter
from midplan.kube import Conflict, Unavailable
from midplan.runtime import RetryError


class Store:
    def __init__(self, tf):
        self.raw = tf.wire()
        self.raw["metadata"]["resourceVersion"] = "newer"
        self.error = None

    async def get(self, resource, key):
        return self.raw

    async def patch(self, resource, key, patch, subresource):
        if self.error:
            raise self.error
        if patch[0]["value"] != self.raw["metadata"]["resourceVersion"]:
            raise Conflict(409, "conflict")
        self.raw["status"] = patch[1]["value"]
        return self.raw


@pytest.fixture
def store(terraform):
    return Store(terraform())


@pytest.fixture
def write(terraform, store):
    writer = StatusWriter(store, None, terraform(), lambda: 0)
    return lambda: writer.write(writer.status.replace(applies=1))


async def test_an_edit_to_the_spec_does_not_stop_a_status_write(store, write):
    await write()
    assert store.raw["status"]["applies"] == 1


async def test_another_writers_status_is_never_overwritten(store, write):
    store.raw["status"]["applies"] = 7
    with pytest.raises(RetryError, match="another controller"):
        await write()
    assert store.raw["status"]["applies"] == 7


async def test_a_namesake_is_never_written_to(store, write):
    store.raw["metadata"]["uid"] = "another"
    with pytest.raises(RetryError, match="made again"):
        await write()
    assert store.raw["status"]["applies"] == 0


async def test_a_write_that_finally_fails_is_an_error(store, write):
    store.error = Unavailable(500, "etcdserver: request timed out")
    with pytest.raises(RetryError, match="etcdserver"):
        await write()
