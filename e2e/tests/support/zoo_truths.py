"""The true verdict of each of the zoo's operators, whether it is run live or judged from a file."""

from pathlib import Path

from midplan.chaos.faults import FAULTS

RECORDED = Path(__file__).parents[1] / "unit/zoo-histories.json.gz"
DEATHS = ("kill", "vanish", "delete", "force-delete", "evict")
SILENCES = ("node-loss", "freeze", "partition", "hang")
EVERY = [name for name, fault in FAULTS.items() if "runner" not in fault.needs]


def at(point, **verdicts):
    """A keyword is a fault, whose underscore stands for a hyphen."""
    return {(fault.replace("_", "-"), point): verdict for fault, verdict in verdicts.items()}


def every(deaths, silences, **others):
    """Gives every fault a verdict at busy, so a new one fails the zoo until its truth is here."""
    usual = dict.fromkeys(DEATHS, deaths) | dict.fromkeys(SILENCES, silences)
    usual["controller-kill"] = "recovered"
    return {(fault, "busy"): usual.get(fault) for fault in EVERY} | at("busy", **others)


TRUTHS = {
    "correct": every("recovered", "recovered") | at("busy", none="survived"),
    "no-deadline": every("recovered", "wedged"),
    "wait-for-ready": every("wedged", "wedged", kill="survived"),
    "long-back-off": every("late", "late"),
    "gives-up": every("gave-up", "gave-up"),
    "swallows": every("unsafe", "unsafe"),
    # Kubernetes removes the victim's pod in the other cases, so nothing is left to leak.
    "leaks": every(
        "recovered", "unsafe", kill="unsafe", node_loss="recovered", controller_kill="unsafe"
    ),
    "job": every(
        "recovered",
        "stuck",
        node_loss="recovered",
        partition="survived",
        controller_kill="survived",
    ),
    "service": every(
        "recovered", "recovered", partition="survived", hang="survived", controller_kill="survived"
    )
    | at("idle", vanish="recovered", freeze="recovered"),
    "one-thread": every("recovered", "wedged"),
    # Each of the rest has a shape of its own, and stands beside a twin with the opposite verdict.
    "shards": at("busy", kill="recovered", freeze="recovered"),
    "drops-a-shard": at("busy", kill="unsafe", freeze="unsafe"),
    "in-turn": at("busy", kill="recovered", partition="recovered"),
    "skips-a-turn": at("busy", kill="unsafe", partition="unsafe"),
    "endless-finalizer": at("busy", none="stuck"),
    "service-finalizer": at("busy", none="survived")
    | at("before-delete", vanish="recovered")
    | at("during-delete", vanish="recovered"),
    "service-dead-client": at("busy", none="survived", vanish="recovered")
    | at("before-delete", vanish="stuck"),
    # Its deadline is four fifths of its bound, and it serves no metrics.
    "service-calls-again": at("busy", hang="survived", partition="survived"),
    "service-no-deadline": at("busy", hang="wedged", partition="wedged")
    | at("idle", vanish="recovered", hang="wedged"),
    "drains": at("busy", delete="survived", evict="survived"),
    "quits": at("busy", delete="unsafe", evict="unsafe"),
    # Its twins are `skips-a-turn` and `quits`, whose time is spent in the worker.
    "stores-slowly": at("busy", kill="inconclusive", freeze="inconclusive"),
    "noisy": at("busy", freeze="recovered"),
    "noisy-no-deadline": at("busy", freeze="wedged"),
}
EVIDENCE = [
    ("no-deadline", "freeze", "busy", "only this object's key is stuck"),
    ("no-deadline", "freeze", "busy", "Give that wait a deadline"),
    ("one-thread", "freeze", "busy", "the whole operator is stuck"),
    ("wait-for-ready", "vanish", "busy", "workqueue_longest_running_processor_seconds"),
    ("wait-for-ready", "kill", "busy", "Nothing shows that the operator noticed"),
    ("long-back-off", "kill", "busy", "status = StatusCode.UNAVAILABLE"),
    ("long-back-off", "kill", "busy", "A second trial ended the same way"),
    ("gives-up", "hang", "busy", "DEADLINE_EXCEEDED"),
    ("swallows", "partition", "busy", "killed_work_is_not_done"),
    ("leaks", "kill", "busy", "nothing_leaks"),
    ("job", "freeze", "busy", "its reconcile is not parked"),
    ("drops-a-shard", "kill", "busy", "Workers were busy 3 time(s), and 3 with no fault"),
    ("skips-a-turn", "kill", "busy", "the operator went on after"),
    ("endless-finalizer", "none", "busy", "its deletion fails"),
    ("service-dead-client", "vanish", "before-delete", "The step delete never ended"),
    ("stores-slowly", "kill", "busy", "may have finished before the fault"),
    ("noisy", "freeze", "busy", ": worker-"),
]


def by_cell(outcomes):
    return {(each.history.policy, each.history.fault, each.history.at): each for each in outcomes}


def wrong_verdicts(outcomes, name):
    """Returns the report of each of the operator's cells whose verdict is not the true one."""
    found = ((outcomes[name, *cell], true) for cell, true in TRUTHS[name].items())
    return "\n\n".join(f"Not {true}: {each}" for each, true in found if each.verdict != true)
