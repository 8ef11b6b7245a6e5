"""Hidden Markov models of any family, fitted by EM at any temperature."""

from fejax.latent.hmm.inference import Beliefs, Decoding, filter, smooth, viterbi
from fejax.latent.hmm.learning import fit, init, select, step
from fejax.latent.hmm.model import HMM

__all__ = [
    "HMM",
    "Beliefs",
    "Decoding",
    "filter",
    "fit",
    "init",
    "select",
    "smooth",
    "step",
    "viterbi",
]
