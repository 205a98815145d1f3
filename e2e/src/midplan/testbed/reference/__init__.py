"""midplan's own controller and runner, as a Target."""

from midplan.testbed.reference.target import Reference

__all__ = ["Reference"]
