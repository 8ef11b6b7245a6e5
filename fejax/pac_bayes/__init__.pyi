from .certificate import Certificate, certify
from .finite import FittedPosterior, GibbsPosterior, fit, gibbs_posterior
from .outward import kl_inverse
from .risk_bounds import (
    catoni_bound,
    hoeffding_bound,
    holdout_bound,
    kl_bound,
    lambda_bound,
    mcallester_bound,
    quadratic_bound,
    tandem_bound,
)
from .stochastic import NetworkPosterior, NetworkPosteriorState, init, result, step, train
from .vote import MajorityVote, fit_majority_vote

__all__ = [
    "Certificate",
    "FittedPosterior",
    "GibbsPosterior",
    "MajorityVote",
    "NetworkPosterior",
    "NetworkPosteriorState",
    "catoni_bound",
    "certify",
    "fit",
    "fit_majority_vote",
    "gibbs_posterior",
    "hoeffding_bound",
    "holdout_bound",
    "init",
    "kl_bound",
    "kl_inverse",
    "lambda_bound",
    "mcallester_bound",
    "quadratic_bound",
    "result",
    "step",
    "tandem_bound",
    "train",
]
