"""Draws in the layout that ArviZ reads."""

from functools import partial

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
        return as_chain(self.q.sample(inputs.as_key(key), num_samples), self.sweep_shape)


def as_chain(draws: PyTree, sweep_shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """One chain: an array of shape ``(1, draws, ...)`` for each leaf, named by its path.

    A sweep's axes come before these.
    """
    names = partial(jax.tree_util.keystr, simple=True, separator=".")
    return {
        names(path) or "params": np.expand_dims(np.asarray(leaf), len(sweep_shape))
        for path, leaf in jax.tree.leaves_with_path(draws)
    }
