"""This package runs experiments, in the same way for the reference and for other operators."""

from midplan.testbed.experiment.run import Experiment

__all__ = ["Experiment"]
