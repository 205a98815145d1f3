"""`midplan soak`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option, echo

from midplan.base.durations import parse_duration
from midplan.base.errors import UsageError
from midplan.cli import options

if TYPE_CHECKING:
    from midplan.testbed.soak.result import SoakResult

MAX_DURATION = 24 * 3600
MIN_RATE, MAX_RATE = 0.01, 20


def soak(
    seed: options.Seed = None,
    objects: Annotated[int, Option(min=1, max=1000, help="How many Terraform objects.")] = 20,
    duration: Annotated[str, Option(help="How long the faults go on.")] = "5m",
    policy: options.Policy = None,
    cluster: options.Cluster = None,
    json_file: options.JsonFile = None,
    rate: Annotated[float, Option(help="Faults a second, on average.")] = 1.0,
) -> None:
    """Inject seeded runner, node, controller and API faults, and check that every object recovers.

    The seed replays the schedule of faults, but not their exact timing.
    """
    import asyncio

    from midplan.cli.live import stage_for, stderr
    from midplan.testbed.reference import Reference
    from midplan.testbed.settings import TestbedSettings
    from midplan.testbed.soak.run import soak as run_soak

    settings = TestbedSettings.load(seed=seed, cluster=cluster)
    setup, seconds = Reference(policy).setup, _seconds(duration)
    if not MIN_RATE <= rate <= MAX_RATE:
        raise UsageError(f"--rate must be from {MIN_RATE} to {MAX_RATE} faults a second")
    options.check_writable(json_file)

    async def main() -> SoakResult:
        async with stage_for(settings) as stage:
            stderr.print(f"Bringing {objects} objects to Ready, then {duration} of faults...")
            with stderr.status("Creating objects") as status:
                return await run_soak(
                    stage,
                    setup,
                    seed=settings.seed,
                    objects=objects,
                    duration=seconds,
                    rate=rate,
                    on_step=lambda step: status.update(
                        f"{step.at:.0f}s of {duration}: {step.fault}"
                    ),
                )

    result = asyncio.run(main())
    echo(_describe(result))
    if json_file:
        saved = {"version": 1, "problems": result.problems} | asdict(result)
        options.save(json_file, json.dumps(saved, indent=1))
    raise Exit(1 if result.problems else 0)


def _seconds(duration: str) -> float:
    try:
        seconds = parse_duration(duration)
    except ValueError as error:
        raise UsageError(f"--duration: {error}") from None
    if not 1 <= seconds <= MAX_DURATION:
        raise UsageError("--duration must be from 1s to 24h")
    return seconds


def _describe(result: SoakResult) -> str:
    kinds = ", ".join(f"{fault} {count}" for fault, count in sorted(result.landed.items()))
    moments = {"before": result.before, "midway": result.midway, "after": result.after}
    return "\n".join(
        [
            f"{sum(result.landed.values())} faults landed and {result.missed} missed: {kinds}",
            f"{result.objects} objects began {result.applies} side effects, and "
            f"{result.approvals} plans needed approval. The controller:",
            *(
                f"{when}: {f.memory_mib} MiB, {f.tasks} tasks, {f.descriptors} descriptors"
                for when, f in moments.items()
            ),
            *result.problems,
            "FAILED" if result.problems else "PASSED: all are Ready, and every invariant held",
            f"Seed {result.seed} replays this schedule of faults, but not their exact timing.",
        ]
    )
