"""Mixtures of any family, fitted by EM at any temperature."""

from fejax.latent.mixture.annealing import Annealing, anneal
from fejax.latent.mixture.learning import fit, init, step
from fejax.latent.mixture.model import Mixture

__all__ = ["Annealing", "Mixture", "anneal", "fit", "init", "step"]
