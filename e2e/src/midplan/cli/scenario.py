"""`midplan run SCENARIO`, for the scenarios that show a failure and then its cure."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path

import typer

from midplan.cli.live import errors, stage_for
from midplan.cli.options import save
from midplan.testbed.scenarios import SCENARIOS, script
from midplan.testbed.scenarios.act import Act
from midplan.testbed.settings import TestbedSettings


def play(name: str, settings: TestbedSettings, json_file: Path | None) -> int:
    async def main() -> list[Act]:
        async with stage_for(settings) as stage:
            with errors.status(f"Playing {name}"):
                return await script(name)(stage)

    acts = asyncio.run(main())
    typer.echo(f"{name}: {SCENARIOS[name]}")
    for number, act in enumerate(acts, 1):
        result = "as described" if act.as_described else f"NOT as described ({act.expected})"
        typer.secho(f"\n{number}. {act.title}: {act.observed}, {result}", bold=True)
        for line in "\n".join(act.evidence).splitlines():
            typer.echo(f"   {line}")
    passed = all(act.as_described for act in acts)
    if json_file:
        result_json = {"version": 1, "scenario": name, "as_described": passed}
        save(json_file, json.dumps(result_json | {"acts": [asdict(act) for act in acts]}, indent=1))
    return 0 if passed else 1
