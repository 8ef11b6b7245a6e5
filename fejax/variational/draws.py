"""Draws in the layout that ArviZ reads."""

import jax
import numpy as np

from fejax._base.inputs import PyTree


def as_chain(draws: PyTree) -> dict[str, np.ndarray]:
    """One chain: an array of shape ``(1, draws, ...)`` for each leaf, named by its path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "params": np.asarray(leaf)[None]
        for path, leaf in jax.tree.leaves_with_path(draws)
    }
