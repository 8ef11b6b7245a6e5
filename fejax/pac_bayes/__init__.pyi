from .bounds import (
    catoni_bound,
    hoeffding_bound,
    holdout_bound,
    kl_bound,
    lambda_bound,
    mcallester_bound,
    quadratic_bound,
    tandem_bound,
)
from .certificate import Certificate, certify
from .finite import FittedPosterior, GibbsPosterior, fit, gibbs_posterior
from .inverse import kl_inverse
from .networks import NetworkPosterior, train
from .vote import MajorityVote, fit_majority_vote

__all__ = [
    "Certificate",
    "FittedPosterior",
    "GibbsPosterior",
    "MajorityVote",
    "NetworkPosterior",
    "catoni_bound",
    "certify",
    "fit",
    "fit_majority_vote",
    "gibbs_posterior",
    "hoeffding_bound",
    "holdout_bound",
    "kl_bound",
    "kl_inverse",
    "lambda_bound",
    "mcallester_bound",
    "quadratic_bound",
    "tandem_bound",
    "train",
]
