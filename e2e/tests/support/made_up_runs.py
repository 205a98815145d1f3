"""Fixtures that run experiments and commands with a made-up subject in place of a cluster."""

import asyncio
import json
import signal
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from histories import DELETION, at, timeline
from typer.testing import CliRunner

from midplan.cli.main import app
from midplan.testbed.reference import Reference
from midplan.testbed.stage import Stage

END = f"ready settled {DELETION}"
STORIES = {
    None: f"running:a hit:a 0.1 failed running:b {END}",
    "hangs": "running:a hit:a 12 overdue nudged longest:99",
    "crashes": f"running:a hit:a failed exited running:b {END}",
    "crash-loops": "running:a hit:a failed exited overdue",
    "dawdles": f"running:a hit:a 12 overdue nudged failed running:b {END}",
}


class MadeUpCluster:
    name, stand_ins, spare_nodes = "made-up", "all", 1

    def spare_node(self):
        return nullcontext()


async def scripted(trial, act):
    """Stands in for a trial. `act` is an error, or the name of a story."""
    if isinstance(act, Exception):
        raise act
    if act == "ctrl-c":
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()
    await asyncio.sleep(0)
    story = STORIES[act]
    if not trial.blank.harmed:
        story = story.replace("hit:a", "") if act else f"running:a {END}"
    status, error = '{"phase": "Planning"}', "Traceback\nValueError: the very end"
    pods = "op is Running. Its log ends:\nforbidden"
    last = at(99, "finished", status=status, error=error, pods=pods)
    seen = {"resource": {"status": {"phase": "Planning"}}, "pods": ({"kind": "Pod"},)}
    entries = (*timeline(f"step:create {story}"), last)
    return trial.blank.model_copy(update={"timeline": entries, **seen})


async def no_logs():
    return {}


@pytest.fixture
def stage():
    return Stage(MadeUpCluster())


@pytest.fixture
def script(monkeypatch, tmp_path, stage):
    """Says what every Reference does under a fault, and gives the faults that were deployed."""
    deployed = []

    @asynccontextmanager
    async def stage_for(settings, context, our_images):
        yield stage

    def script(**acts):
        def deploy(self, trial):
            deployed.append(trial.fault.name)
            return nullcontext(SimpleNamespace(sandbox=SimpleNamespace(logs=no_logs)))

        def trial_run(trial, operator):
            act = acts.get(trial.fault.name)
            act = act.pop(0) if isinstance(act, list) else act
            return SimpleNamespace(run=lambda node: scripted(trial, act))

        lacks = {"hang": "cannot be aimed"} if acts.get("hang") == "skip" else {}
        monkeypatch.setattr(Reference, "deploy", deploy)
        monkeypatch.setattr(Reference, "lacks", lambda self, cluster: lacks)
        monkeypatch.setattr("midplan.testbed.experiment.run.TrialRun", trial_run)
        return deployed

    monkeypatch.setattr("midplan.cli.live.stage_for", stage_for)
    monkeypatch.setattr("midplan.base.logs.configure_logs", lambda level: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("keepalive: {time: 10s, timeout: 20s}")
    (tmp_path / "slow.yaml").write_text("keepalive: {time: 2h, timeout: 20s}")
    return script


@pytest.fixture
def midplan(tmp_path):
    def midplan(words):
        files = "--json out.json --html out.html --junit out.xml"
        result = CliRunner().invoke(app, f"{words} {files}".split(), catch_exceptions=False)
        saved = json.loads((tmp_path / "out.json").read_text())
        xml = (tmp_path / "out.xml").read_text()
        return SimpleNamespace(
            code=result.exit_code,
            console=" ".join(result.stdout.split()),
            errors=result.stderr,
            cells=saved.get("cells", [saved]),
            html=(tmp_path / "out.html").read_text(),
            xml=xml,
            failures=int(ElementTree.fromstring(xml).get("failures")),
        )

    return midplan
