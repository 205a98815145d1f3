"""Work that lasts until the fault has landed. Work that sleeps can end before it is seen."""

import shlex

from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.verdict.judge import as_baseline


def held_work(target_file, line):
    """Returns a shell script that prints the line, and ends when `run_held` releases it."""
    return f"echo {line}; until [ -e {shlex.quote(str(_gate(target_file)))} ]; do sleep 0.1; done"


async def run_held(target_file, fault, stage):
    """Runs the target with no fault and then with this one, and holds the work in both runs."""
    experiment, gate = Experiment(load_target(target_file), fault), _gate(target_file)

    def release(entry):
        if entry.kind == "landed":
            gate.touch()

    unharmed = as_baseline(await experiment.unharmed().run(stage, release))
    gate.unlink(missing_ok=True)
    return await experiment.run(stage, release, unharmed)


def _gate(target_file):
    return target_file.with_suffix(".released")
