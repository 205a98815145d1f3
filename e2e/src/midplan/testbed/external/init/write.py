"""Writes the text of a target file, with a comment on where each value came from."""

import math

import yaml

from midplan.base.errors import MidplanError
from midplan.kube import Json
from midplan.testbed.external.init.infer import Observation, busy_line
from midplan.testbed.workload.objects import NAMESPACE

_ENOUGH_WORK = 4.0


def target_text(given: Json, seen: Observation, path: str) -> str:
    """`given` holds the keys that say how to install the operator and what to create."""
    found = seen.done()
    assert found
    done_at, done = found
    worker = seen.worker(done_at)
    pod = worker.pod
    ours = given.get("namespace") or NAMESPACE
    if not (selector := seen.selector(pod).replace(seen.namespace, ours)):
        raise MidplanError(f"the worker {pod.key} has no label to select it by. Give it one")
    workers: Json | str = selector
    where = ""
    if pod.key.namespace != seen.namespace:
        namespace = pod.key.namespace.replace(seen.namespace, ours)
        workers, where = {"selector": selector, "namespace": namespace}, f" -n {namespace}"
    line = busy_line(worker, done_at)
    busy_at = line[0] if line else worker.started
    work = done_at - busy_at
    others = [each.pod.key.name for each in seen.pods.values() if each is not worker]
    text = _part("Written by `midplan init`, from one run. Every key is in docs/target-files.md.")
    text += _part(f"Next: midplan matrix --cluster kind --target {path}", version=2, **given)
    note = f"{pod.key.name} did the work. Other new pods: {', '.join(others) or 'none'}."
    text += _part(note, workers=workers)
    if line:
        text += _part(f"It logged this at {busy_at:.0f}s.", busy={"log": line[1]})
    else:
        note = "It logged nothing. A log line, as in {log: working}, is the stricter sign."
        text += _part(note, busy=f"pod -l {selector}{where} --for=condition=Ready")
    if work < _ENOUGH_WORK:
        text += _part(f"The work took only {work:.1f}s. Make it longer, or faults will miss.")
    text += _part(f"This held from {done_at:.0f}s on.", done=done.sign)
    if failed := seen.failed(done):
        text += _part("This is a guess, since the run did not fail. Check it.", failed=failed)
    else:
        text += _part("How does the operator say that it has given up?")
        text += _part("failed: condition=Stalled")
    if len(seen.operator_pods) > 1:
        choices = "; ".join(map(seen.selector, seen.operator_pods))
        text += _part(f"partition and controller-kill need the operator's pod: {choices}")
        text += _part(f"operator: {seen.selector(seen.operator_pods[0])}")
    bound, wait = max(30, 3 * math.ceil(done_at)), max(120, 6 * math.ceil(done_at))
    note = "Three times the whole run, or 30s. Raise it above the operator's own timeouts."
    text += _part(note, bound=f"{bound}s", wait=f"{wait}s")
    text += _part("To test for a missing deadline, say how to make the work never end:")
    return text + _part("hang: {patch: {spec: {seconds: 100000}}}")


def _part(comment: str, **keys: object) -> str:
    """Returns a line of comment, and under it the keys that it is about."""
    below = yaml.safe_dump(keys, sort_keys=False, width=100, allow_unicode=True) if keys else ""
    return f"# {' '.join(comment.split())}\n{below}"
