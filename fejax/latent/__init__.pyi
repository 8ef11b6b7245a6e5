from . import em, hmm, mixture, vae
from ._engine.finishing import Fit
from ._engine.fitting import CollapseWarning
from .families.bernoulli import Bernoulli
from .families.categorical import Categorical
from .families.components import GaussianComponents
from .families.family import Family
from .families.gaussian import Gaussian
from .families.poisson import Poisson
from .hmm.model import HMM
from .mixture import Mixture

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
