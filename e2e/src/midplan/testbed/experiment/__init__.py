"""Running experiments. The reference and other people's operators take the same path."""

from midplan.testbed.experiment.run import Experiment

__all__ = ["Experiment"]
