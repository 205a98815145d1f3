"""Writes the text of a target file, with a comment on where each value came from."""

import math
from collections.abc import Sequence

import yaml

from midplan.kube import Json, Key, Pod
from midplan.testbed.external.containers import doubt_about_main, likely_main
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.file.signs import selects
from midplan.testbed.external.init.facts import failed_sign
from midplan.testbed.external.init.infer import Observation, SeenPod, busy_line, replicas_of
from midplan.testbed.workload.objects import NAMESPACE, title

FILL_IN = "FILL IN"
_ENOUGH_WORK = 4.0
_BOUND, _WAIT = 30, 120


def target_text(given: Json, draft: TargetFile, seen: Observation, next_command: str) -> str:
    """`given` holds the keys that the user's options stand for, from which `draft` was made."""
    fact = seen.done()
    done = given.get("done") or (fact.sign if fact else FILL_IN)
    done_at = seen.done_at or (fact.since if fact else seen.facts.changed_at)
    known = {key: value for key, value in given.items() if key not in ("done", "workers")}
    text = _part("Written by `midplan init`, from one run. `midplan schema` describes every key.")
    text += _part(f"Next: {next_command}", version=2, **known)
    text += _operator(draft, seen)
    text += _part(_about_done(given, seen, done_at), done=done)
    if fact and done == fact.sign and (failed := failed_sign(fact, seen.schema)):
        text += _part("This is a guess, since the run did not fail. Check it.", failed=failed)
    else:
        text += _optional("if it can say that it has given up", "failed: condition=Stalled")
    text += _workers(given | {"done": done}, draft, seen, done_at)
    bound = max(_BOUND, math.ceil(seen.lease_seconds) + 15)
    note = "How long it may take to react. Raise it above the operator's own timeouts and back-off."
    text += _part(note, bound=f"{bound}s")
    wait = max(_WAIT, 3 * math.ceil(done_at), 2 * math.ceil(seen.start_seconds))
    return text + _part("The limit on its start, and on each step.", wait=f"{wait}s")


def _about_done(given: Json, seen: Observation, done_at: float) -> str:
    if "done" in given:
        held = f"It held from {done_at:.0f}s on." if seen.ended else f"{FILL_IN}: it never held."
        return f"This is from --done. {held}"
    if not seen.done():
        failure = seen.facts.failure()
        why = f"The run ended with {failure.sign}" if failure else "The operator changed nothing"
        return f"{FILL_IN} what shows that the work is done, such as condition=Ready. {why}."
    if seen.success():
        return f"This held from {done_at:.0f}s on."
    if seen.ended:
        return f"No status named success. This came last, at {done_at:.0f}s, as the writes stopped."
    return f"{FILL_IN} if this is wrong. It came last, at {done_at:.0f}s, but the run never ended."


def _operator(draft: TargetFile, seen: Observation) -> str:
    """The key is needed if the install has other pods, or a container has to be named."""
    pods, text = seen.operator, ""
    alone = len(replicas_of(seen.installed[:1], seen.installed)) == len(seen.installed)
    if pods and (not alone or doubt_about_main(pods[0], None)) and seen.selector(pods):
        note = f"The writes came from {' or '.join(pod.key.name for pod in pods)}."
        text = _pods(note, "operator", seen.selector(pods), pods, "")
    elif not alone:
        choices = "; ".join(sorted({seen.selector([pod]) for pod in seen.installed}))
        text = _optional(f"which pod is the operator, of: {choices}", "operator: LABELS")
    if seen.metrics:
        text += _part("Its error counter, and the age of its reconciles.", metrics=seen.metrics)
    if not draft.keys.namespace:
        instead = ", in place of metrics" if seen.metrics else ""
        text += _part(f"If one stuck object holds up no other, this is much faster{instead}:")
        text += _part("concurrent: true")
        if wide := ", ".join(map(title, seen.wide_setup)):
            text += _part(f"Experiments still take turns while setup has {wide}.")
            text += _part("Move what is cluster-scoped to a last step of install.")
    return text


def _workers(given: Json, draft: TargetFile, seen: Observation, done_at: float) -> str:
    named = given.get("workers", "").replace(NAMESPACE, seen.namespace)
    pods = [each for each in seen.pods.values() if not named or selects(named, each.pod)]
    worker = seen.worker(pods, done_at)
    if not worker:
        why = f"No pod matched {given['workers']}" if named else "It started no pod"
        note = f"if it has a pod that does its work. {why}, so only the operator is disturbed"
        return _optional(note, "workers: app=worker", "busy: {log: working}")
    pod, ours = worker.pod, draft.keys.namespace or NAMESPACE
    selector = given.get("workers") or seen.selector([pod]).replace(seen.namespace, ours)
    if not selector:
        note = f"once {pod.key.name}, which did the work, has a label"
        return _optional(note, "workers: app=worker", "busy: {log: working}")
    namespace = pod.key.namespace.replace(seen.namespace, ours)
    namespace = "" if namespace == ours else namespace
    others = ", ".join(each.pod.key.name for each in seen.pods.values() if each is not worker)
    role = "was there, and the operator may talk to it" if worker.earlier else "did the work"
    note = f"{pod.key.name} {role}. Other pods: {others or 'none'}."
    text = _pods(note, "workers", selector, [pod], namespace)
    line = busy_line(worker, done_at)
    work = done_at - (line[0] if line else worker.started or 0)
    if worker.long_lived and not (line and work >= _ENOUGH_WORK):
        return text + _idle_worker(given, draft, worker)
    if line:
        text += _part(f"It logged this at {line[0]:.0f}s.", busy={"log": line[1]})
    else:
        note = "It logged nothing. A log line, as in {log: working}, is the stricter sign."
        where = f" -n {namespace}" if namespace else ""
        text += _part(note, busy=f"pod -l {selector}{where} --for=condition=Ready")
    if work < _ENOUGH_WORK:
        text += _part(f"The work took only {work:.1f}s. Make it longer, or faults will miss.")
    note = "how to make the work never end, to test for a missing deadline"
    return text + _optional(note, "hang: {patch: {spec: {seconds: 100000}}}")


def _idle_worker(given: Json, draft: TargetFile, worker: SeenPod) -> str:
    """A worker that is never busy for long is hit at rest, and the next step then meets it."""
    resource = draft.resource
    steps: list[Json] = [{"delete": f"{resource['kind']}/{Key.of(resource).name}"}]
    if worker.earlier:
        steps.append({"name": "again", "create": given["resource"], "done": given["done"]})
    note = "It was never busy for long, so each fault hits it at rest, before one of these steps."
    example = "- {patch: {spec: {replicas: 2}}, done: condition=Ready}"
    return _part(note, steps=steps) + _optional("a first step that needs it", example)


def _pods(note: str, key: str, selector: str, pods: Sequence[Pod], namespace: str) -> str:
    value = {"selector": selector, "namespace": namespace}
    if doubt_about_main(pods[0], None):
        value["container"] = likely_main(pods[0])
        names = ", ".join(sorted(each.name for each in pods[0].status.container_statuses))
        note += f" The container is a guess among {names}. Check it."
    value = {name: text for name, text in value.items() if text}
    return _part(note, **{key: value if len(value) > 1 else selector})


def _optional(what: str, *lines: str) -> str:
    return "".join(map(_part, [f"{FILL_IN} {what}:", *lines]))


def _part(comment: str, **keys: object) -> str:
    """Returns a line of comment, and under it the keys that it is about."""
    below = yaml.safe_dump(keys, sort_keys=False, width=100, allow_unicode=True) if keys else ""
    return f"# {' '.join(comment.split())}\n{below}"
