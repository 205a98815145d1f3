"""An operator that is not ours, described by a target file, as a Target."""

from midplan.testbed.external.target import load_target

__all__ = ["load_target"]
