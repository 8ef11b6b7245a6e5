"""Matplotlib views of results. Needs the ``plot`` extra."""

from fejax.plot.core import thermodynamics
from fejax.plot.information import (
    column_information,
    critic_training,
    information_plane,
    rate_distortion,
)
from fejax.plot.latent import annealing_path, components, free_energy_trace, selection, states
from fejax.plot.maxent import balance, weights
from fejax.plot.pac_bayes import risk_bounds

__all__ = [
    "annealing_path",
    "balance",
    "column_information",
    "components",
    "critic_training",
    "free_energy_trace",
    "information_plane",
    "rate_distortion",
    "risk_bounds",
    "selection",
    "states",
    "thermodynamics",
    "weights",
]
