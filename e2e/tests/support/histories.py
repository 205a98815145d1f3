"""Builds histories from short stories, for the tests of the checkers."""

from midplan.chaos.faults import CHOICES
from midplan.testbed.history import History
from midplan.testbed.history.entries import class_of
from midplan.testbed.verdict.judge import judge

STATES = ("pending", "running", "terminating", "gone")
DELETION = "step:delete ready settled"


def at(t, kind, text="", **data):
    return class_of(kind)(t=t, lane="fault", kind=kind, text=text or kind, **data)


def entry(t, word):
    """A word is a kind of entry or a pod's state, and after a colon what it is about.

    A worker whose name starts with `kept` belongs to a ReplicaSet.
    """
    kind, _, about = word.partition(":")
    if kind in STATES or kind.startswith("exit="):
        state, owner = kind.replace("exit=", "exited "), "ReplicaSet" * about.startswith("kept")
        return at(t, "pod", f"{about} {state}", uid=about, name=about, state=state, owner=owner)
    return {
        "step": lambda: at(t, kind, name=about, action=about, sign="its sign holds"),
        "shown": lambda: at(t, "busy", uid=about, own=False),
        "healed": lambda: at(t, "ended", spared=True),
        "errors": lambda: at(t, "metrics", "an error", longest=None, errors=float(about)),
        "longest": lambda: at(t, "metrics", longest=float(about)),
        "sibling": lambda: at(t, kind, answered=about == "yes"),
        "call": lambda: at(t, kind, f"{about}, channel TRANSIENT_FAILURE", call=about),
    }.get(kind, lambda: at(t, kind, word, **({"uid": about} if about else {})))()


def timeline(story):
    """A number moves the clock to that time. `hit:W` aims the fault at a worker and lands it."""
    t, entries = 0.0, []
    for word in story.split():
        if word[0].isdigit():
            t = float(word)
            continue
        hit = word.startswith("hit:")
        for each in [word.replace("hit", "aimed"), "injected", "landed"] if hit else [word]:
            t = round(t + 0.001, 3)
            entries.append(entry(t, each))
    return entries


def history(entries, fault="none", **more):
    names = dict.fromkeys(["target", "policy", "cluster", "stand_ins", "replay"], "")
    if isinstance(entries, str):
        entries = timeline(f"step:create {entries} finished")
    fields = names | {"at": "busy", "timers": {}, "bound": 10, "harm": CHOICES[fault].harm} | more
    return History(**fields, fault=fault, timeline=sorted(entries, key=lambda each: each.t))


def judged(fault, story, *unharmed, **more):
    return judge(history(story, fault, **more), [history(each) for each in unharmed])
