import asyncio
import json
import random
from contextlib import asynccontextmanager
from itertools import pairwise
from types import SimpleNamespace

import pytest

from midplan.kube import (
    AlreadyExists,
    ApiError,
    Client,
    Conflict,
    Expired,
    Key,
    NotFound,
    Selection,
    Unavailable,
)
from midplan.kube.errors import Unreachable, error_from
from midplan.kube.resources import CONFIG_MAPS

pytestmark = pytest.mark.looptime
KEY = Key("ns", "a")
BODY = {"metadata": KEY._asdict()}
DOWN, DENIED, TAKEN = Unavailable(503, ""), ApiError(401, ""), AlreadyExists(409, "")
SILENCE = object()
VERBS = {
    "get": lambda kube: kube.get(CONFIG_MAPS, KEY),
    "list": lambda kube: kube.list(CONFIG_MAPS),
    "create": lambda kube: kube.create(CONFIG_MAPS, BODY),
    "update": lambda kube: kube.update(CONFIG_MAPS, BODY),
    "patch": lambda kube: kube.patch(CONFIG_MAPS, KEY, {}),
    "apply": lambda kube: kube.apply(CONFIG_MAPS, BODY),
    "delete": lambda kube: kube.delete(CONFIG_MAPS, KEY),
    "delete_collection": lambda kube: kube.delete_collection(CONFIG_MAPS, Selection("ns")),
}


class Script:
    """A transport whose requests fail in these ways, and then succeed."""

    def __init__(self, *failures):
        self.failures, self.requests, self.times = list(failures), [], []
        self.kube = Client(self, rng=random.Random(1))

    @asynccontextmanager
    async def open(self, request, timeout):
        self.requests.append(request)
        self.times.append(asyncio.get_running_loop().time())
        failure = self.failures.pop(0) if self.failures else None
        if failure is SILENCE:
            await asyncio.sleep(9999)
        if failure:
            raise failure
        body = json.dumps({"metadata": {"resourceVersion": "1"}}).encode()
        yield SimpleNamespace(read=lambda: asyncio.sleep(0, body))


@pytest.mark.parametrize("verb", VERBS)
async def test_every_verb_tries_a_second_connection_and_ends_at_its_deadline(verb, looptime):
    script = Script(SILENCE, SILENCE)
    with pytest.raises(Unavailable, match="no answer"):
        await VERBS[verb](script.kube)
    assert looptime == 30
    assert len(script.requests) == 2
    assert script.requests[0].query["timeout"] == "15000ms"


async def test_retries_back_off_with_jitter_until_the_deadline(looptime):
    script = Script(*[DOWN] * 99)
    with pytest.raises(Unavailable):
        await script.kube.get(CONFIG_MAPS, KEY)
    pauses = [round(b - a, 4) for a, b in pairwise(script.times)]
    assert 26 < float(looptime) <= 30
    assert pauses[:6] == sorted(pauses[:6])
    assert len(set(pauses)) == len(pauses) < 25


async def test_a_retry_honours_retry_after(looptime):
    await Script(Unavailable(429, "", 7)).kube.get(CONFIG_MAPS, KEY)
    assert 7 < float(looptime) < 7.2


@pytest.mark.parametrize("status", [400, 403, 404, 409, 410, 422])
async def test_a_refusal_is_not_retried(status):
    with pytest.raises(ApiError):
        await Script(error_from(status, {})).kube.get(CONFIG_MAPS, KEY)


@pytest.mark.parametrize("earlier", [[], [DOWN]])
async def test_a_401_is_retried_once_whatever_came_before(earlier):
    await Script(*earlier, DENIED).kube.get(CONFIG_MAPS, KEY)
    with pytest.raises(ApiError):
        await Script(*earlier, DENIED, DENIED).kube.get(CONFIG_MAPS, KEY)


async def test_a_create_keeps_one_name_and_takes_the_object_that_its_lost_try_made():
    script = Script(DOWN, TAKEN)
    await script.kube.create(CONFIG_MAPS, {"metadata": {"namespace": "ns", "generateName": "x-"}})
    first, second, get = script.requests
    assert first.body == second.body
    assert get.path.endswith("/" + first.body["metadata"]["name"])


@pytest.mark.parametrize("earlier", [None, Unavailable(429, ""), Unreachable(0, ""), DENIED])
async def test_a_create_does_not_take_an_object_that_it_cannot_have_made(earlier):
    with pytest.raises(AlreadyExists):
        await Script(*filter(None, [earlier, TAKEN])).kube.create(CONFIG_MAPS, BODY)


async def test_a_guard_runs_before_each_try_of_a_write_and_never_before_a_read():
    checks = []
    kube = Script(DOWN, DOWN).kube.guarded(lambda: checks.append(1))
    await kube.update(CONFIG_MAPS, BODY)
    await kube.get(CONFIG_MAPS, KEY)
    assert len(checks) == 3


@pytest.mark.parametrize(
    "key", [Key("ns", ""), Key("ns", ".."), Key("ns", "a/status"), Key("ns/secrets", "a")]
)
async def test_a_name_that_would_address_something_else_is_never_sent(key):
    script = Script()
    assert await script.kube.find(CONFIG_MAPS, key) is None
    assert not await script.kube.delete(CONFIG_MAPS, key)
    with pytest.raises(NotFound):
        await script.kube.patch(CONFIG_MAPS, key, {})
    assert script.requests == []


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (403, {}, ApiError),
        (404, {}, NotFound),
        (409, {"reason": "Conflict"}, Conflict),
        (409, {"reason": "AlreadyExists"}, AlreadyExists),
        (410, {}, Expired),
        (504, {"details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}}, Expired),
        (429, {}, Unavailable),
        (500, {"details": None}, Unavailable),
        (502, {"details": "a gateway's own JSON"}, Unavailable),
    ],
)
async def test_each_status_has_its_type(status, body, kind):
    assert type(error_from(status, body)) is kind
