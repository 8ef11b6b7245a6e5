from . import natural, pairwise, quasi_newton, stein
from .comparison import Ranking, compare
from .gaussian_fit import ApproximationWarning, Posterior, fit
from .minibatch import MinibatchPosterior, fit_minibatch
from .pairwise import MeanField, PairwiseModel, ising, mean_field, potts
from .priors import Renyi
from .robust import density_power_loss, gaussian_power_loss
from .stein import Particles, fit_particles
from .target import pose
from .transforms import Interval, Positive, Simplex, Transformed

__all__ = [
    "ApproximationWarning",
    "Interval",
    "MeanField",
    "MinibatchPosterior",
    "PairwiseModel",
    "Particles",
    "Positive",
    "Posterior",
    "Ranking",
    "Renyi",
    "Simplex",
    "Transformed",
    "compare",
    "density_power_loss",
    "fit",
    "fit_minibatch",
    "fit_particles",
    "gaussian_power_loss",
    "ising",
    "mean_field",
    "natural",
    "pairwise",
    "pose",
    "potts",
    "quasi_newton",
    "stein",
]
