from . import natural, pairwise, quasi_newton, stein
from .constraints import Interval, Positive, Simplex, Transformed
from .evidence import Ranking, compare
from .minibatch import MinibatchPosterior, fit_minibatch
from .numpyro_model import NumPyroModel, from_numpyro
from .pairwise import MeanField, PairwiseModel, ising, mean_field, potts
from .posterior import ApproximationWarning, Posterior, fit
from .robust import density_power_loss, gaussian_power_loss
from .stein import Particles, fit_particles
from .target import Renyi, pose

__all__ = [
    "ApproximationWarning",
    "Interval",
    "MeanField",
    "MinibatchPosterior",
    "NumPyroModel",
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
    "from_numpyro",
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
