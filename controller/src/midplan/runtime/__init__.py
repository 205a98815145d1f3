"""A controller runtime for asyncio, with controller-runtime's behaviour and metric names."""

from midplan.runtime import conditions
from midplan.runtime.controller import (
    Controller,
    Reconciler,
    Result,
    RetryError,
    TerminalError,
    doing,
)
from midplan.runtime.election import Election
from midplan.runtime.informer import Change, Informer
from midplan.runtime.manager import Manager, run

__all__ = [
    "Change",
    "Controller",
    "Election",
    "Informer",
    "Manager",
    "Reconciler",
    "Result",
    "RetryError",
    "TerminalError",
    "conditions",
    "doing",
    "run",
]
