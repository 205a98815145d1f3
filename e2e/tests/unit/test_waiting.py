"""The polling loop, on virtual time."""

import asyncio

import pytest

from midplan.base.errors import MidplanError
from midplan.chaos.victim import Missed
from midplan.cluster.waiting import poll
from midplan.kube import ApiError

pytestmark = pytest.mark.looptime


def now():
    return asyncio.get_running_loop().time()


async def refused():
    raise ApiError(503, "the server is starting")


async def test_it_returns_the_first_truthy_result_of_a_plain_or_an_async_probe():
    results = iter([None, [], "first", 0, "second"])

    async def probe():
        return next(results)

    assert await poll(lambda: next(results), "nothing came") == "first"
    assert await poll(probe, "nothing came") == "second"


@pytest.mark.parametrize(
    ("scale", "within", "limit"), [("", None, 120), ("2.5", None, 300), ("2.5", 7, 7)]
)
async def test_only_the_default_limit_follows_the_time_scale(monkeypatch, scale, within, limit):
    monkeypatch.setenv("MIDPLAN_TIME_SCALE", scale)
    began = now()
    with pytest.raises(MidplanError, match=f"^nothing came in {limit} s$"):
        await poll(lambda: None, "nothing came", within=within, every=1)
    assert now() - began == pytest.approx(limit)


async def test_the_pause_doubles_up_to_its_cap_and_a_given_error_is_raised():
    began, calls = now(), []
    with pytest.raises(Missed):
        await poll(lambda: calls.append(now() - began), Missed(), within=12, every=1, back_off_to=4)
    assert calls == pytest.approx([0, 1, 3, 7, 11])


async def test_an_api_error_is_retried_and_quoted_or_else_raised():
    with pytest.raises(MidplanError, match=r"not ready in 1 s \(.*starting.*\)\. Log: api.log"):
        await poll(refused, "not ready", "api.log", within=1)
    with pytest.raises(ApiError):
        await poll(refused, "not ready", retry_api_errors=False)
