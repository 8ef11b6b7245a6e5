"""Priors over a pytree of parameters, and divergences from them.

A prior is a distribution with ``log_prob``, fejax's or NumPyro's; a pytree of them with the keys of
the parameters; or a function that gives the log density. A distribution over arrays applies to each
array below it, and is broadcast.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from fejax._base import kernels, linalg
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.records import Record
from fejax.core.gaussian import DiagonalGaussian, FullGaussian, Gaussian
from fejax.variational import seeds
from fejax.variational.transforms import spread_over


class Renyi(Record):
    """The Rényi divergence of order ``alpha`` from a Gaussian prior, as the ``penalty`` of `fit`.

    Below 1 it gives a wider posterior than KL does, and one that a wrong prior pulls less.
    """

    alpha: ArrayLike

    def __call__(self, q: Gaussian, prior: Any) -> Array:
        gaussian = as_gaussian(prior, q.mean)
        if gaussian is None:
            raise ValueError(
                "Renyi needs a Gaussian prior: a fejax Gaussian, or NumPyro's Normal or "
                "MultivariateNormal. For another prior, pass your own function as the penalty."
            )
        return q.renyi_divergence(gaussian, self.alpha)


def _is_function(prior: Any) -> bool:
    return callable(prior) and not hasattr(prior, "log_prob")


def _factors(prior: Any, params: PyTree) -> Iterator[tuple[Any, PyTree]]:
    """Each independent factor of the prior, or ``None``, and the parameters that it is over."""
    for distribution, part in spread_over("prior", prior, params, "log_prob"):
        if isinstance(distribution, Gaussian) and not jax.tree_util.all_leaves([distribution.mean]):
            yield distribution, part
            continue
        for leaf in jax.tree.leaves(part):
            shape = distribution.shape() if hasattr(distribution, "shape") else ()
            shape = np.shape(distribution.mean) if isinstance(distribution, Gaussian) else shape
            sizes = zip(reversed(shape), reversed(leaf.shape), strict=False)
            if len(shape) > leaf.ndim or any(own not in (1, size) for own, size in sizes):
                raise ValueError(
                    f"prior has shape {shape} for a parameter of shape {leaf.shape}. Pass one "
                    "that broadcasts to the parameter."
                )
            yield distribution, leaf


def log_prior(prior: Any, params: PyTree) -> Array | float:
    """The log density; parameters that the prior leaves out have a flat one."""
    if _is_function(prior):
        return jnp.sum(prior(params))
    return sum(jnp.sum(p.log_prob(x)) for p, x in _factors(prior, params) if p is not None) + 0.0


@kernels.broadcasting
def draw(seed: Array, prior: Any, params: PyTree) -> PyTree:
    """A draw with the structure of ``params``; NaN for those whose prior cannot be sampled."""
    factors = _factors(None if _is_function(prior) else prior, params)
    parts = [_draw_factor(seed, i, p, part) for i, (p, part) in enumerate(factors)]
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(parts))


def _draw_factor(seed: Array, index: int, distribution: Any, part: PyTree) -> PyTree:
    if (gaussian := _gaussian_block(distribution, part)) is not None:
        return gaussian.sample(seeds.key(seed, index))
    if hasattr(distribution, "expand"):
        # A prior needs only a density. Its sampler may be missing, or need another package.
        with suppress(Exception):
            batch = part.shape[: part.ndim - distribution.event_dim]
            return distribution.expand(batch).sample(seeds.key(seed, index))
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan), part)


def implied_transforms(prior: Any, params: PyTree) -> list[Any]:
    """For each leaf, the transform onto the support of its NumPyro prior, or ``None``."""
    factors = _factors(None if _is_function(prior) else prior, params)
    return [_onto_support(p) for p, part in factors for _ in jax.tree.leaves(part)]


def _onto_support(distribution: Any) -> Any:
    if not hasattr(distribution, "support"):
        return None
    from numpyro.distributions import biject_to, constraints

    support = distribution.support
    is_real = getattr(support, "base_constraint", support) == constraints.real
    return None if is_real else biject_to(support)


def as_gaussian(prior: Any, params: PyTree) -> Gaussian | None:
    """The prior as one Gaussian over all of ``params``, if it is one."""
    if prior is None or _is_function(prior):
        return None
    blocks = [_gaussian_block(p, part) for p, part in _factors(prior, params)]
    found = [block for block in blocks if block is not None]
    if len(found) < len(blocks):
        return None
    structure: Any = jax.tree.structure(params)
    mean = structure.unflatten(jax.tree.leaves([block.mean for block in found]))
    if all(isinstance(block, DiagonalGaussian) for block in found):
        return DiagonalGaussian(
            mean, structure.unflatten(jax.tree.leaves([b.stddev for b in found]))
        )
    if len(found) == 1:
        return found[0].replace(mean=mean) if isinstance(found[0], FullGaussian) else found[0]
    return FullGaussian(mean, linalg.cholesky(block_diag(*(b.covariance for b in found))))


def _gaussian_block(distribution: Any, part: PyTree) -> Gaussian | None:
    while type(distribution).__name__ in ("Independent", "ExpandedDistribution"):
        distribution = distribution.base_dist
    if type(distribution).__name__ == "Normal":
        distribution = DiagonalGaussian(distribution.loc, distribution.scale)
    elif type(distribution).__name__ == "MultivariateNormal" and not distribution.batch_shape:
        distribution = FullGaussian(distribution.loc, distribution.scale_tril)
    if isinstance(distribution, DiagonalGaussian):
        mean = jax.tree.map(lambda m, x: jnp.broadcast_to(m, x.shape), distribution.mean, part)
        return distribution.replace(mean=mean)
    is_whole = isinstance(distribution, Gaussian) and (
        jax.tree.map(jnp.shape, distribution.mean) == jax.tree.map(jnp.shape, part)
    )
    return distribution if is_whole else None
