from . import information, latent, maxent, optim, pac_bayes, sampling, variational
from . import plot as plot
from ._base.solver import ConvergenceWarning, Status
from .core.bounds import dv_bound, elbo
from .core.budgets import TemperatureSolution, WorstCase, solve_temperature, worst_case
from .core.divergences import entropy, kl_divergence, renyi_divergence
from .core.free_energy import (
    fenchel_young_gap,
    fenchel_young_loss,
    free_energy,
    gibbs,
    log_gibbs,
    min_free_energy,
)
from .core.gaussian import DiagonalGaussian, FullGaussian, LowRankGaussian
from .core.penalties import KL, ChiSquare, CVaR, Euclidean, Penalty, Tsallis
from .core.thermodynamics import Thermodynamics, thermodynamics
from .optim.transforms import exponentiated_gradient, mirror_descent

__all__ = [
    "KL",
    "CVaR",
    "ChiSquare",
    "ConvergenceWarning",
    "DiagonalGaussian",
    "Euclidean",
    "FullGaussian",
    "LowRankGaussian",
    "Penalty",
    "Status",
    "TemperatureSolution",
    "Thermodynamics",
    "Tsallis",
    "WorstCase",
    "dv_bound",
    "elbo",
    "entropy",
    "exponentiated_gradient",
    "fenchel_young_gap",
    "fenchel_young_loss",
    "free_energy",
    "gibbs",
    "information",
    "kl_divergence",
    "latent",
    "log_gibbs",
    "maxent",
    "min_free_energy",
    "mirror_descent",
    "optim",
    "pac_bayes",
    "renyi_divergence",
    "sampling",
    "solve_temperature",
    "thermodynamics",
    "variational",
    "worst_case",
]
