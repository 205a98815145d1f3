"""`midplan list`."""

from typer import echo, secho


def list_all() -> None:
    """List the scenarios, faults, points and policies."""
    from midplan.chaos.faults import CHOICES
    from midplan.chaos.points import BUSY, IDLE, POINTS
    from midplan.controller.policies import PRESETS, resolve
    from midplan.link import Policy
    from midplan.testbed.scenarios import SCENARIOS

    def guards(policy: Policy) -> str:
        waits = any(entry.get("waitForReady") for entry in policy.service_config["methodConfig"])
        has = {
            "keepalive": policy.keepalive,
            "deadlines": policy.deadlines,
            "pod watch": policy.pod_watch,
        }
        return ", ".join(
            [f"waitForReady {str(waits).lower()}", *(n for n, on in has.items() if on)]
        )

    sections = {
        "Scenarios": SCENARIOS,
        "Faults": {name: type(fault).__doc__ or "" for name, fault in CHOICES.items()},
        "Points": {name: point.summary for name, point in POINTS.items()},
        "Points of a target": {point.name: point.summary for point in (BUSY, IDLE)},
        "Policies": {name: guards(resolve(name)) for name in PRESETS},
    }
    for title, rows in sections.items():
        secho(title, bold=True)
        echo("".join(f"  {name:<19}{text}\n" for name, text in rows.items()))
