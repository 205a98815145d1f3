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
    parts = [
        _comment("Written by `midplan init`, from one run. Every key is in docs/target-files.md."),
        _comment(f"Next: midplan matrix --cluster kind --target {path}"),
        _keys({"version": 2, **given}),
        _comment(f"{pod.key.name} did the work. Other new pods: {', '.join(others) or 'none'}."),
        _keys({"workers": workers}),
    ]
    if line:
        parts += [_comment(f"It logged this at {busy_at:.0f}s."), _keys({"busy": {"log": line[1]}})]
    else:
        parts += [
            _comment("It logged nothing. A log line, as in {log: working}, is the stricter sign."),
            _keys({"busy": f"pod -l {selector}{where} --for=condition=Ready"}),
        ]
    if work < _ENOUGH_WORK:
        parts.append(
            _comment(f"The work took only {work:.1f}s. Make it longer, or faults will miss.")
        )
    parts += [_comment(f"This held from {done_at:.0f}s on."), _keys({"done": done.sign})]
    if failed := seen.failed(done):
        parts += [
            _comment("This is a guess, since the run did not fail. Check it."),
            _keys({"failed": failed}),
        ]
    else:
        parts.append(
            "# How does the operator say that it has given up?\n# failed: condition=Stalled\n"
        )
    if len(seen.operator_pods) > 1:
        choices = "; ".join(map(seen.selector, seen.operator_pods))
        parts += [_comment(f"partition and controller-kill need the operator's pod: {choices}")]
        parts += [_comment(f"operator: {seen.selector(seen.operator_pods[0])}")]
    bound, wait = max(30, 3 * math.ceil(done_at)), max(120, 6 * math.ceil(done_at))
    return "".join(
        [
            *parts,
            _comment(
                "Three times the whole run, or 30s. Raise it above the operator's own timeouts."
            ),
            _keys({"bound": f"{bound}s", "wait": f"{wait}s"}),
            _comment("To test for a missing deadline, say how to make the work never end:"),
            _comment("hang: {patch: {spec: {seconds: 100000}}}"),
        ]
    )


def _comment(text: str) -> str:
    return f"# {' '.join(text.split())}\n"


def _keys(keys: Json) -> str:
    return yaml.safe_dump(keys, sort_keys=False, width=100, allow_unicode=True)
