"""`make bench` measures each figure and its baseline in one run, and prints medians and ranges."""

import argparse
import asyncio
import json
import logging
import sys
from pathlib import Path

import deaths
import fleet
import matrices
import on_kind
import runtime
import sweeping
from figure import Figure

from midplan.base.errors import MidplanError
from midplan.base.logs import configure_logs
from midplan.cli.options import check_writable
from midplan.cluster.kind.preflight import KindUnusable
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage.opening import open_stage

LOCAL = {
    # This one is first, because it reads the peak memory of this very process.
    "matrix": matrices.growth,
    "sweep": sweeping.growth,
    "proxy": sweeping.overhead,
    "queue": runtime.queue_operations,
    "kill": deaths.kills,
    "silence": deaths.silence,
    "ready": fleet.one_object,
    "kopf": runtime.against_kopf,
    "fleet": fleet.many_objects,
}
GROUPS = [*LOCAL, "kind"]


async def measure(name: str, rounds: int) -> list[Figure]:
    if name == "kind":
        try:
            return await on_kind.measure(rounds)
        except KindUnusable as error:
            print(f"kind was NOT measured, because {error.reason}", file=sys.stderr)
            return []
    # Each group gets a new cluster, so that none is slowed by another's clean-up.
    async with open_stage(TestbedSettings.load(cluster="local")) as stage:
        return await LOCAL[name](stage, rounds)


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    for row in headings, ["---"] * len(headings), *rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUPS)
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=3, metavar="N")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    configure_logs(logging.ERROR)
    check_writable(arguments.json)
    figures = []
    for name in arguments.only or GROUPS:
        print(f"Measuring {name}...", file=sys.stderr)
        measured = asyncio.run(measure(name, arguments.rounds))
        headings = ["Figure", "Median (range)", "Baseline", "Result", "Target"]
        print_table(headings, [figure.row() for figure in measured])
        for figure in (figure for figure in measured if figure.profile):
            print_table([figure.name, "ms"], figure.profile_rows())
        figures += measured
        # The samples are saved after each group, so that a later failure does not lose them.
        if arguments.json:
            saved = [vars(each) | {"result": each.result, "met": each.met} for each in figures]
            arguments.json.write_text(json.dumps({"version": 1, "figures": saved}, indent=1))


if __name__ == "__main__":
    try:
        main()
    except MidplanError as error:
        sys.exit(f"bench: {error}")
