"""The testbed runs experiments, judges them and reports them.

The public names are imported on first use, because pytest imports this package in every run.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Outcome", "Reference", "load_target"]

_HOMES = {"Outcome": "verdict.outcome", "Reference": "reference", "load_target": "external"}

if TYPE_CHECKING:
    from midplan.testbed.external import load_target
    from midplan.testbed.reference import Reference
    from midplan.testbed.verdict.outcome import Outcome
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
