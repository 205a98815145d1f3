"""What is concluded from another operator's pods and signs. No cluster."""

import pytest

from midplan.chaos.faults import CHOICES
from midplan.kube import Key, Pod
from midplan.runtime import Change
from midplan.testbed.external.evidence import Evidence
from midplan.testbed.verdict.entries import Probed
from midplan.testbed.verdict.judge import judge
from midplan.testbed.verdict.timeline import Recording, Timeline, Unharmed


def worker(name, restarts=0, owner=None, state="running"):
    owners = [{"kind": "ReplicaSet", "name": owner, "uid": owner, "controller": True}]
    metadata = {"name": name, "uid": name, "ownerReferences": owners if owner else []}
    shown = {state: {}} if isinstance(state, str) else {"terminated": {"exitCode": state}}
    container = {"name": "c", "restartCount": restarts, "state": shown}
    phase = "Succeeded" if state == 0 else "Running"
    status = {"phase": phase, "containerStatuses": [container]}
    return Pod.model_validate({"metadata": metadata, "status": status})


class Stepped(Timeline):
    """Its clock moves only when it is told to."""

    time = 0.0

    def now(self):
        return self.time


def steps(evidence, timeline):
    def appears(pod):
        return lambda: evidence.worker_changed(Change(pod.key, None, pod))

    def status(busy=False, done="", failed=""):
        return lambda: evidence.signs_changed(busy=busy, done=done, failed=failed)

    def nudge(wrote):
        timeline.note("fault", "nudged", "")
        timeline.add(Probed(text="", answered=False, wrote=wrote))
        evidence.note_unclear_silence(may_have_given_up=wrote)

    def logs(text):
        return lambda: [evidence.log_read(pod, text) for pod in evidence.logs_to_read()[-1:]]

    return {
        "new-pod": appears(worker("second")),
        "pending-pod": appears(worker("second", state="waiting")),
        "pod-succeeds": appears(worker("second", state=0)),
        "pod-goes": lambda: evidence.worker_changed(
            Change(Key("", "second"), worker("second"), None)
        ),
        "drains": appears(worker("first", owner="set", state=0)),
        "same-set": appears(worker("second", owner="set")),
        "restart": appears(worker("first", restarts=1, owner="set")),
        "gets-busy": logs("x"),
        "is-idle": logs(""),
        "shows-busy": status(busy=True),
        "later": lambda: setattr(timeline, "time", timeline.time + 4),
        "done": status(done="done"),
        "fails": status(failed="failed"),
        "writes": lambda: nudge(wrote=True),
        "calls-again": evidence.victim_was_busy_again,
        "error": lambda: evidence.error_count_read(4),
        "no-error": lambda: evidence.error_count_read(3),
        "reborn": evidence.operator_restarted,
        "ended": lambda: timeline.note("fault", "ended", ""),
        "nudge": lambda: nudge(wrote=False),
    }


def concluded(fault, story, log="x", work=5, allowed=False, others=(), version=1, idle=False):
    timeline, how = Stepped(), {"idle": idle, "restart_is_notice": version == 1}
    evidence = Evidence(timeline, CHOICES[fault], log, "demo", **how)
    victim = worker("first", owner="set")
    evidence.set_victim(victim, [victim, *others])
    evidence.error_count_read(3)
    for kind in ("aimed", "injected", "landed", *(["triggered"] if idle else [])):
        timeline.note("fault", kind, kind)
        timeline.time += 0.1
    for step in story.split():
        steps(evidence, timeline)[step]()
    evidence.conclude(skipping_allowed=allowed)
    timeline.note("fault", "finished", "")
    names = dict.fromkeys(["target", "policy", "at", "cluster", "stand_ins", "replay"], "")
    facts = {"fault": fault, "unharmed": Unharmed(seconds=work), "timeline": timeline.entries}
    return judge(Recording(**names, **facts, timers={}, bound=10)).verdict


@pytest.mark.parametrize(
    ("fault", "story", "verdict"),
    [
        ("kill", "new-pod gets-busy done", "recovered"),
        ("kill", "pod-succeeds done gets-busy", "recovered"),
        ("kill", "done", "unsafe"),
        ("kill", "error done", "unsafe"),
        ("kill", "pending-pod done later", "unsafe"),
        ("kill", "new-pod done later is-idle", "unsafe"),
        ("kill", "new-pod later is-idle pod-goes done later", "unsafe"),
        ("kill", "new-pod later pod-succeeds is-idle done", "unsafe"),
        ("kill", "new-pod is-idle later pod-goes done", "inconclusive"),
        ("kill", "pod-succeeds pod-goes done", "inconclusive"),
        ("freeze", "later done", "unsafe"),
        ("delete", "drains done", "inconclusive"),
        ("kill", "new-pod", "stuck"),
        ("kill", "error", "stuck"),
        ("kill", "no-error nudge", "wedged"),
        ("kill", "writes", "inconclusive"),
        ("kill", "fails", "gave-up"),
        ("hang", "later done", "inconclusive"),
        ("hang", "later calls-again done", "inconclusive"),
        ("hang", "later later later done", "unsafe"),
        ("hang", "later later later calls-again done", "survived"),
        ("partition", "later later later done ended", "unsafe"),
        ("partition", "drains done ended", "survived"),
        ("kill", "restart nudge", "wedged"),
        ("kill", "restart done is-idle", "unsafe"),
        ("kill", "restart gets-busy done", "recovered"),
        ("kill", "same-set nudge", "wedged"),
        ("kill", "same-set gets-busy done", "recovered"),
        ("kill", "reborn new-pod gets-busy done", "unsafe"),
        ("partition", "done ended", "inconclusive"),
        ("partition", "error ended done", "survived"),
        ("partition", "new-pod ended done is-idle", "inconclusive"),
        ("controller-kill", "done reborn", "inconclusive"),
        ("controller-kill", "reborn done", "survived"),
        ("controller-kill", "reborn new-pod gets-busy done", "recovered"),
        ("controller-kill", "reborn", "stuck"),
        ("none", "done", "survived"),
        ("none", "new-pod done", "survived"),
        ("none", "error", "inconclusive"),
    ],
)
async def test_what_is_concluded_from_outside(fault, story, verdict):
    assert concluded(fault, story) == verdict


@pytest.mark.parametrize(
    ("story", "how", "verdict"),
    [
        ("done", {"work": 0.5}, "inconclusive"),
        ("restart gets-busy done", {"version": 2}, "survived"),
        ("error restart gets-busy done", {"version": 2}, "recovered"),
        ("restart gets-busy", {"version": 2}, "stuck"),
        ("done", {"idle": True, "log": None, "work": 0.1}, "unsafe"),
        ("same-set done", {"idle": True, "log": None}, "recovered"),
        ("same-set nudge", {"idle": True, "log": None}, "wedged"),
        ("done", {"allowed": True}, "recovered"),
        ("pending-pod done", {"allowed": True}, "recovered"),
        ("done", {"allowed": True, "work": 0.5}, "inconclusive"),
        ("gets-busy done", {"others": [worker("idle")]}, "recovered"),
        ("gets-busy done", {"others": [worker("earlier", state=0)]}, "unsafe"),
        ("shows-busy new-pod done", {"log": None}, "recovered"),
        ("new-pod shows-busy done", {"log": None}, "recovered"),
        ("shows-busy pending-pod done", {"log": None}, "unsafe"),
        ("new-pod done", {"log": None}, "unsafe"),
        ("shows-busy restart done", {"log": None}, "inconclusive"),
    ],
)
async def test_who_did_the_work_that_was_killed(story, how, verdict):
    assert concluded("kill", story, **how) == verdict
