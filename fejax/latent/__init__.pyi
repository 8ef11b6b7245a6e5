from . import em, hmm, mixture, vae
from .components import GaussianComponents
from .discrete import Bernoulli, Categorical, Poisson
from .family import Family
from .fitting import CollapseWarning, Fit
from .gaussian import Gaussian
from .hmm.model import HMM
from .mixture.model import Mixture

__all__ = [
    "HMM",
    "Bernoulli",
    "Categorical",
    "CollapseWarning",
    "Family",
    "Fit",
    "Gaussian",
    "GaussianComponents",
    "Mixture",
    "Poisson",
    "em",
    "hmm",
    "mixture",
    "vae",
]
