"""What is read from pods' statuses: a controller's exits, and why a pod is not ready."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from midplan.kube import Key, Pod
from midplan.runtime import Change
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage.pods import Exits, describe, describe_crash_loops

STATES = {
    "up": {"running": {}},
    "creating": {"waiting": {"reason": "ContainerCreating"}},
    "down": {"terminated": {"exitCode": 1}},
    "unstarted": {"terminated": {"exitCode": 128, "reason": "StartError"}},
    "backoff": {"waiting": {"reason": "CrashLoopBackOff"}},
}


def controller(word):
    if word == "gone":
        return None
    state, count = word.split("/")
    statuses = [{"name": "c", "restartCount": int(count), "state": STATES[state]}]
    return Pod.model_validate(
        {"metadata": {"name": "c"}, "status": {"containerStatuses": statuses}}
    )


@pytest.mark.parametrize(
    ("story", "count"),
    [
        ("creating/0 up/0 up/0", 0),
        ("up/3 up/3", 0),
        ("up/0 down/0", 1),
        ("up/0 up/1", 1),
        ("up/0 down/0 creating/0 backoff/0 up/1", 1),
        ("up/0 down/0 gone", 1),
        ("up/0 gone", 1),
        ("up/0 down/0 up/1 backoff/1", 2),
        ("up/0 down/0 unstarted/1 backoff/1 up/2", 1),
        ("up/0 unstarted/1 up/2 down/2", 2),
    ],
)
async def test_each_exit_is_noted_once(story, count):
    exits = Exits(timeline := Timeline())
    for old, new in pairwise(map(controller, story.split())):
        exits.changed(Change(Key("", "c"), old, new))
    assert len(timeline.entries) == count


@pytest.mark.parametrize(("name", "shows_log"), [("kind", True), ("existing", False)])
async def test_crash_loops_are_found_and_a_strangers_log_is_left_unread(name, shows_log):
    async def listing(resource, selection):
        return SimpleNamespace(items=[controller(word).wire() for word in ("up/0", "backoff/2")])

    async def read_text(path, container, previous):
        return "no licence key"

    cluster = SimpleNamespace(name=name, kube=SimpleNamespace(list=listing, read_text=read_text))
    text = await describe_crash_loops(cluster)
    assert text.count(" is ") == text.count("CrashLoopBackOff, restart count 2") == 1
    assert ("no licence key" in text) == shows_log


async def test_a_crash_whose_container_was_removed_shows_the_next_ones_log():
    async def read_text(path, container, previous):
        return "unable to retrieve container logs for containerd://0123"

    async def logs(pod):
        return "no licence key"

    cluster = SimpleNamespace(logs=logs, kube=SimpleNamespace(read_text=read_text))
    assert (await describe(cluster, [controller("down/1")])).endswith("ends:\nno licence key")


@pytest.mark.parametrize("after", ["", "\nINFO later" * 30])
async def test_a_logs_tail_never_cuts_its_last_error(after):
    error = "Traceback (most recent call last):" + "\n  a frame" * 30 + "\nKeyError: " + "x" * 3000

    async def logs(pod):
        return f"INFO start\n{error}{after}"

    text = await describe(SimpleNamespace(logs=logs), [controller("up/0")])
    assert text.count("KeyError") == text.count(error) == 1
