"""Maximum entropy: the loss is ``−λ·features``, and ``λ`` is solved for to match given means."""

from fejax.maxent.distribution import Distribution
from fejax.maxent.fitting import fit, init, result, step
from fejax.maxent.problem import Interval, Problem, pose
from fejax.maxent.raking import Raking, rake
from fejax.maxent.solver import State

__all__ = [
    "Distribution",
    "Interval",
    "Problem",
    "Raking",
    "State",
    "fit",
    "init",
    "pose",
    "rake",
    "result",
    "step",
]
