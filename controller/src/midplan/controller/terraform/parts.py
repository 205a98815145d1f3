"""What the reconciler works with. All of it comes in through this one constructor."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from midplan.controller.terraform import locks
from midplan.controller.terraform.api import TERRAFORMS, CallRecord, Terraform
from midplan.controller.terraform.fencing import Fencing
from midplan.controller.terraform.ledger import Ledger
from midplan.controller.terraform.runner import Dialer
from midplan.controller.terraform.runners import Runners
from midplan.controller.terraform.slots import Slots
from midplan.controller.terraform.trust import Trust
from midplan.kube import Client, Pod
from midplan.runtime import Informer
from midplan.runtime.events import Recorder


@dataclass(frozen=True)
class Parts:
    kube: Client
    terraforms: Informer[Terraform]
    pods: Informer[Pod]
    events: Recorder
    trust: Trust
    runners: Runners
    dialer: Dialer
    fencing: Fencing
    slots: Slots
    ledger: Callable[[Client, Terraform], Ledger] = Ledger
    judge_lock: Callable[[locks.Lock, Iterable[CallRecord]], locks.Ruling] = locks.judge

    def event(self, tf: Terraform, reason: str, message: str, *, warning: bool = False) -> None:
        self.events.emit(TERRAFORMS, tf, reason, message, warning=warning)
