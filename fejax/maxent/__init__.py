"""Maximum entropy: the loss is ``−λ·features``, and ``λ`` is solved for to match given means."""

from fejax.maxent.dual import Interval, Problem
from fejax.maxent.matching import Distribution, fit, pose, result
from fejax.maxent.newton import State, init, step
from fejax.maxent.raking import Raking, rake
from fejax.maxent.weighted_means import WeightedMean

__all__ = [
    "Distribution",
    "Interval",
    "Problem",
    "Raking",
    "State",
    "WeightedMean",
    "fit",
    "init",
    "pose",
    "rake",
    "result",
    "step",
]
