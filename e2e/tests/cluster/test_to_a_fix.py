"""An author's way from a red run to a fix, through the command line alone."""

import asyncio
import json
import os
import re
import shlex
import sys
from subprocess import PIPE

import pytest
from sweeps import BUGS, sweep_file

pytestmark = [pytest.mark.asyncio, pytest.mark.timeout(900)]

FIRST, SECOND = "drops-conflicts", "finalizer-last"


async def test_a_baseline_a_new_bug_a_hold_a_fix_and_a_rerun(tmp_path):
    def with_bugs(*bugs):
        sweep_file(tmp_path, ",".join(bugs) or "correct").rename(tmp_path / "target.yaml")

    async def start(*words):
        command = sys.executable, "-m", "midplan.cli", *words
        environment = os.environ | {"MIDPLAN_CLUSTER": "local", "COLUMNS": "300"}
        return await asyncio.create_subprocess_exec(
            *command, cwd=tmp_path, env=environment, stdin=PIPE, stdout=PIPE
        )

    def sweep(*words, of=(FIRST, SECOND)):
        narrowed = [
            f"--{k}={v}" for bug in of for k, v in zip(("fault", "at"), BUGS[bug], strict=False)
        ]
        return start("sweep", "--target=target.yaml", "--patience=8s", *narrowed, *words)

    async def ended(starting):
        process = await starting
        output, _ = await process.communicate()
        return process.returncode, output.decode()

    with_bugs(FIRST)
    code, output = await ended(sweep("--json=red.json", of=[FIRST]))
    assert (code, "1 finding in 1 cell" in output) == (1, True), output
    await ended(start("report", "red.json", "--write-baseline=known.yaml"))
    code, output = await ended(sweep("--baseline=known.yaml", of=[FIRST]))
    assert (code, "1 known" in output) == (0, True), output

    with_bugs(FIRST, SECOND)
    held = await sweep("--baseline=known.yaml", "--hold", "--json=held.json", of=[SECOND])
    try:
        said = (await held.stdout.readuntil(b"Press Enter")).decode()
        kubeconfig, *commands = re.findall(r"^  (export .*|\S*kubectl .*)$", said, re.M)
        get = next(command for command in commands if "pods,events" in command)
        script = f"{kubeconfig}; {commands[-1]} && {get.replace('pods,events', 'configmaps,pods')}"
        look = await asyncio.create_subprocess_exec("sh", "-c", script, stdout=PIPE)
        seen = (await look.communicate())[0].decode()
        assert "configmap/demo-claim" in seen  # This is what leaked.
        assert re.search(r"pod/operator-\S+ +1/1 +Running", seen)
        output, _ = await held.communicate(b"\n")
    finally:
        if held.returncode is None:
            held.terminate()
            await held.wait()
    assert (held.returncode, b"a ConfigMap too many" in output) == (1, True), output
    assert not await asyncio.to_thread(os.path.exists, shlex.split(kubeconfig)[1].partition("=")[2])

    with_bugs(FIRST)
    code, output = await ended(sweep("--rerun=held.json", "--json=fixed.json", of=[]))
    cells = json.loads((tmp_path / "fixed.json").read_text())["cells"]
    assert (code, [(cell["fault"], cell["at"]) for cell in cells]) == (0, [BUGS[SECOND][:2]]), (
        output
    )
