"""One-off work on small data, which NumPy finishes sooner than XLA could compile it.

The same source serves both: it takes its `namespace` from its arrays, and loops by `each`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fejax._base import padding
from fejax._base.inputs import PyTree
from fejax._base.numerics import namespace


def run(kernel: Callable[..., Any], is_cheap: bool, *args: Any) -> Any:
    """``kernel(*args)``; in NumPy if that is cheap and the call is direct."""
    if not (is_cheap and padding.is_direct(args)):
        return kernel(*args)
    with np.errstate(all="ignore"):
        return inspect.unwrap(kernel)(*fetched(args))


def fetched(tree: PyTree) -> PyTree:
    """The tree with NumPy's arrays for JAX's, other than keys."""

    def fetch(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)
        return np.asarray(leaf) if is_array else leaf

    return jax.tree.map(fetch, tree)


def placed(tree: PyTree) -> PyTree:
    """The tree with JAX's arrays for NumPy's. The others stay put: they may span processes."""
    return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)


def each(fn: Callable[..., Any], *stacks: PyTree) -> PyTree:
    """``jax.vmap(fn)(*stacks)``; for stacks on the host, one member after another."""
    leaves, structure = jax.tree.flatten(stacks)
    if namespace(*leaves) is not np:
        return jax.vmap(fn)(*stacks)
    results = [fn(*jax.tree.unflatten(structure, member)) for member in zip(*leaves, strict=True)]
    return jax.tree.map(lambda *leaves: np.array([np.asarray(a) for a in leaves]), *results)
