"""Computes a pod's status from the states of its containers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from midplan.kube import Json

TERMINAL = ("Succeeded", "Failed")


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def waiting(reason: str, message: str = "") -> Json:
    return {"waiting": {"reason": reason} | ({"message": message} if message else {})}


@dataclass
class ContainerState:
    name: str
    image: str
    state: Json
    last_state: Json = field(default_factory=dict)
    container_id: str = ""
    restarts: int = 0
    started: bool = False
    ready: bool = False

    @classmethod
    def after_reboot(cls, reported: Json) -> Self:
        """After a reboot, a runtime reports its containers as dead, for an unknown reason."""
        state = cls(
            reported["name"],
            reported["image"],
            reported.get("state", {}),
            reported.get("lastState", {}),
            reported.get("containerID", ""),
            reported.get("restartCount", 0),
        )
        if "running" in state.state:
            state.terminate(255, "Unknown")
        return state

    @property
    def exit_code(self) -> int | None:
        return self.state["terminated"]["exitCode"] if "terminated" in self.state else None

    def terminate(self, code: int, reason: str = "", message: str = "") -> None:
        details = {
            "reason": reason or ("Error" if code else "Completed"),
            "message": message,
            "startedAt": self.state.get("running", {}).get("startedAt"),
            "finishedAt": timestamp(),
            "containerID": self.container_id,
        }
        self.state = {"terminated": {"exitCode": code} | {k: v for k, v in details.items() if v}}
        self.started = self.ready = False

    def render(self) -> Json:
        return {
            "name": self.name,
            "image": self.image,
            "imageID": "",
            "state": self.state,
            "lastState": self.last_state,
            "restartCount": self.restarts,
            "started": self.started,
            "ready": self.ready,
        } | ({"containerID": self.container_id} if self.container_id else {})


def phase(main: Sequence[ContainerState], init: Sequence[ContainerState], *, finished: bool) -> str:
    if finished:
        return "Succeeded" if all(c.exit_code == 0 for c in (*init, *main)) else "Failed"
    never_ran = any("waiting" in c.state and not c.last_state for c in main)
    return "Pending" if never_ran else "Running"


def conditions(
    main: Sequence[ContainerState],
    init: Sequence[ContainerState],
    *,
    current_phase: str,
    has_sandbox: bool,
    before: Mapping[str, Json],
) -> list[Json]:
    def condition(kind: str, holds: bool, reason: str | None, message: str | None = None) -> Json:
        status = str(holds)
        unchanged = kind in before and before[kind]["status"] == status
        return {
            "type": kind,
            "status": status,
            "lastTransitionTime": before[kind]["lastTransitionTime"] if unchanged else timestamp(),
            # A null removes the old value, which the merge patch would otherwise keep.
            "reason": None if holds else reason,
            "message": None if holds else message,
        }

    unready = " ".join(c.name for c in main if not c.ready)
    unfinished = " ".join(c.name for c in init if c.exit_code != 0)
    why: tuple[str, str | None] = {
        "Succeeded": ("PodCompleted", None),
        "Failed": ("PodFailed", None),
    }.get(current_phase) or ("ContainersNotReady", f"containers with unready status: [{unready}]")
    return [
        condition("PodReadyToStartContainers", has_sandbox, None),
        condition(
            "Initialized",
            not unfinished,
            "ContainersNotInitialized",
            f"containers with incomplete status: [{unfinished}]",
        ),
        condition("Ready", not unready, *why),
        condition("ContainersReady", not unready, *why),
    ]
