"""Draws in the layout that ArviZ reads."""

import jax
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import PyTree
from fejax._base.solver import Solution
from fejax.core.gaussian import Gaussian
from fejax.variational.transforms import Transformed


class Approximation(Solution):
    """A result that holds a distribution ``q`` of the parameters."""

    q: Gaussian | Transformed

    def draws(self, key: Array, num_samples: int = 1000) -> dict[str, np.ndarray]:
        """Draws from ``q`` as one chain, with a name for each parameter, as ArviZ takes them."""
        num_samples = inputs.as_count("num_samples", num_samples)
        return as_chain(self.q.sample(inputs.as_key(key), num_samples))


def as_chain(draws: PyTree) -> dict[str, np.ndarray]:
    """One chain: an array of shape ``(1, draws, ...)`` for each leaf, named by its path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "params": np.asarray(leaf)[None]
        for path, leaf in jax.tree.leaves_with_path(draws)
    }
