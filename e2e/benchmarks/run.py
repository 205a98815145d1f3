"""`make bench` measures each figure and its baseline in one run, and prints medians and ranges."""

import argparse
import asyncio
import json
import logging
import sys
from dataclasses import asdict
from pathlib import Path

import deaths
import fleet
import runtime
from figure import Figure

from midplan.base.errors import MidplanError
from midplan.base.logs import configure_logs
from midplan.cli.options import check_writable
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage.opening import open_stage

BENCHMARKS = {
    "queue": runtime.queue_operations,
    "kill": deaths.kills,
    "silence": deaths.silence,
    "ready": fleet.one_object,
    "kopf": runtime.against_kopf,
    "fleet": fleet.hundred_objects,
}


async def measure(names: list[str], rounds: int) -> list[Figure]:
    figures = []
    for name in names:
        print(f"Measuring {name}...", file=sys.stderr)
        # Each benchmark gets a new cluster, so that none is slowed by another's clean-up.
        async with open_stage(TestbedSettings.load(cluster="local")) as stage:
            figures += await BENCHMARKS[name](stage, rounds)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=BENCHMARKS)
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=3, metavar="N")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    configure_logs(logging.ERROR)
    check_writable(arguments.json)
    figures = asyncio.run(measure(arguments.only or list(BENCHMARKS), arguments.rounds))
    print("| Figure | Median (range) | Baseline | Result | Target |\n|---|---|---|---|---|")
    for figure in figures:
        print(f"| {' | '.join(figure.row())} |")
    if arguments.json:
        saved = [
            asdict(figure) | {"result": figure.result, "met": figure.met} for figure in figures
        ]
        arguments.json.write_text(json.dumps({"version": 1, "figures": saved}, indent=1))


if __name__ == "__main__":
    try:
        main()
    except MidplanError as error:
        sys.exit(f"bench: {error}")
