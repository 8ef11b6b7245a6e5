"""Draws from ``q* ∝ prior·exp(−L/T)``, and ``log Z``, where the states cannot be listed."""

from fejax.sampling.continuous import init, result, sample, step
from fejax.sampling.multistate import FreeEnergies, Mean, OverlapWarning, mbar
from fejax.sampling.path import Curve
from fejax.sampling.spins import sample_pairwise
from fejax.sampling.tempering import TemperingState
from fejax.sampling.user_moves import sample_with
from fejax.sampling.verdict import Samples, SamplingWarning

__all__ = [
    "Curve",
    "FreeEnergies",
    "Mean",
    "OverlapWarning",
    "Samples",
    "SamplingWarning",
    "TemperingState",
    "init",
    "mbar",
    "result",
    "sample",
    "sample_pairwise",
    "sample_with",
    "step",
]
