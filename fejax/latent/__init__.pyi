from . import em, hmm, mixture, vae
from ._engine.finishing import Fit
from ._engine.fitting import CollapseWarning
from ._engine.selection import Selection
from .families.bernoulli import Bernoulli
from .families.categorical import Categorical
from .families.columns import Columns
from .families.components import GaussianComponents, GaussianErrors
from .families.family import Family
from .families.gaussian import Gaussian
from .families.poisson import Poisson
from .families.regression import Regression, RegressionComponents
from .families.student import StudentT, StudentTComponents
from .hmm.model import HMM
from .mixture import Mixture

__all__ = [
    "HMM",
    "Bernoulli",
    "Categorical",
    "CollapseWarning",
    "Columns",
    "Family",
    "Fit",
    "Gaussian",
    "GaussianComponents",
    "GaussianErrors",
    "Mixture",
    "Poisson",
    "Regression",
    "RegressionComponents",
    "Selection",
    "StudentT",
    "StudentTComponents",
    "em",
    "hmm",
    "mixture",
    "vae",
]
