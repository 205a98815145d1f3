"""The faults that can be injected. To add one, write a class like these and list it here."""

from midplan.chaos.faults.base import Fault, Harm, Need
from midplan.chaos.faults.deaths import ControllerKill, Delete, Evict, ForceDelete, Kill, Vanish
from midplan.chaos.faults.harmless import Blip, NoFault, SlowPlan, SlowStart
from midplan.chaos.faults.silences import Freeze, Hang, NodeLoss, Partition
from midplan.chaos.faults.writes import (
    ApiConflict,
    ApiError,
    ApiLostReply,
    ApiStall,
    DeleteResource,
    KillAtWrite,
    WatchLag,
    WriteFault,
)

__all__ = ["CHOICES", "FAULTS", "NO_FAULT", "WRITE_FAULTS", "Fault", "Harm", "Need"]

FAULTS: dict[str, Fault] = {
    fault.name: fault()
    for fault in (
        Kill,
        Vanish,
        Delete,
        ForceDelete,
        Evict,
        NodeLoss,
        Freeze,
        Partition,
        Hang,
        ControllerKill,
        Blip,
        SlowStart,
        SlowPlan,
    )
}
NO_FAULT = NoFault()
CHOICES: dict[str, Fault] = {NO_FAULT.name: NO_FAULT} | FAULTS
"""These are the names that `--fault` accepts at a point in a worker's work."""
WRITE_FAULTS: dict[str, WriteFault] = {
    fault.name: fault()
    for fault in (
        ApiError,
        ApiLostReply,
        KillAtWrite,
        DeleteResource,
        ApiConflict,
        WatchLag,
        ApiStall,
    )
}
"""These land at one of the operator's writes. The most telling come first."""
