"""The schedule of faults. A seed replays it, though not the exact timing of what each one hits."""

import random
from dataclasses import dataclass

RATE = 1.0
"""Faults a second, on average."""
NODE_GAP = 30.0
"""Seconds between node faults, whatever the rate: each has to wait for a node."""
RUNNER_FAULTS = {"kill": 6, "delete": 3, "force-delete": 3, "evict": 3, "freeze": 1, "partition": 1}
API_FAULTS = {
    "throttle": 1,
    "plain-503": 1,
    "rpc-unavailable": 1,
    "etcd-timeout": 1,
    "reset": 1,
    "commit-then-fail": 2,
    "fail-then-commit": 2,
    "close-watches": 1,
}
NODE_FAULTS = ("node-loss", "node-deletion")
CONTROLLER_FAULT = "controller-kill"


@dataclass(frozen=True)
class Step:
    at: float
    fault: str
    pick: int
    """Chooses among the runners that are there when the time comes, or how a node fault goes."""


def schedule(seed: int, duration: float, rate: float = RATE) -> list[Step]:
    """The controller is killed only in the first third: a fresh process would hide any growth."""
    rng = random.Random(seed)
    weights = RUNNER_FAULTS | API_FAULTS
    # Three at most, since a kubelet doubles its back-off with each restart.
    kills = range(min(max(1, round(duration / 100)), 3))
    steps = [
        Step(duration / 3 * (n + rng.random()) / len(kills), CONTROLLER_FAULT, 0) for n in kills
    ]
    at = 0.0
    while (at := at + rng.expovariate(rate)) < duration:
        (fault,) = rng.choices(list(weights), list(weights.values()))
        steps.append(Step(at, fault, rng.randrange(1000)))
    for n in range(int(duration / NODE_GAP)):
        fault = NODE_FAULTS[(seed + n) % len(NODE_FAULTS)]
        steps.append(Step(NODE_GAP * (n + rng.random() / 4), fault, rng.randrange(1000)))
    return sorted(steps, key=lambda step: step.at)
