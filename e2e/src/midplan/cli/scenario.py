"""`midplan run SCENARIO`, for the scenarios that show a failure and then its cure."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path

import typer

from midplan.cli.live import errors, stage_for
from midplan.cli.options import save
from midplan.testbed.scenarios import SCENARIOS, script
from midplan.testbed.scenarios.result import ScenarioResult
from midplan.testbed.settings import TestbedSettings


def play(name: str, settings: TestbedSettings, json_file: Path | None) -> int:
    async def main() -> list[ScenarioResult]:
        async with stage_for(settings) as stage:
            with errors.status(f"Playing {name}"):
                return await script(name)(stage)

    results = asyncio.run(main())
    typer.echo(f"{name}: {SCENARIOS[name]}")
    for number, result in enumerate(results, 1):
        verdict = "as described" if result.as_described else f"NOT as described ({result.expected})"
        typer.secho(f"\n{number}. {result.title}: {result.observed}, {verdict}", bold=True)
        for line in "\n".join(result.evidence).splitlines():
            typer.echo(f"   {line}")
    passed = all(result.as_described for result in results)
    if json_file:
        result_json = {"version": 1, "scenario": name, "as_described": passed}
        save(
            json_file,
            json.dumps(result_json | {"acts": [asdict(result) for result in results]}, indent=1),
        )
    return 0 if passed else 1
