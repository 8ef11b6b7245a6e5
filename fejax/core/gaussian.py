"""Gaussian distributions over any pytree of parameters."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular

from fejax._base import inputs
from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul
from fejax._base.records import Record

_LOG_2PI = math.log(2 * math.pi)


class Gaussian(Record):
    """``mean + A·ε`` for standard normal ``ε``; a subclass says what ``A`` is.

    ``A`` acts on the flat vector of ``jax.flatten_util.ravel_pytree(mean)``.

    Attributes:
        mean: Any pytree of arrays. Samples have its structure.
    """

    mean: PyTree

    def colour(self, noise: Array) -> Array:
        """``A·ε`` along the last axis."""
        raise NotImplementedError

    def whiten(self, deviation: Array) -> Array:
        """The inverse of `colour`."""
        raise NotImplementedError

    def log_det(self) -> Array:
        """``log |det A|``."""
        raise NotImplementedError

    def flat_mean(self) -> tuple[Array, Callable[[Array], PyTree]]:
        """The mean as one floating vector, and the function that restores its structure."""
        dtype = inputs.float_dtype(*jax.tree.leaves(self.mean))
        return ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self.mean))

    @jax.jit(static_argnames="shape")
    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> PyTree:
        """Draws that are differentiable in the parameters; each leaf gains ``shape`` in front."""
        shape = (shape,) if isinstance(shape, int) else shape
        mean, unravel = self.flat_mean()
        noise = jax.random.normal(key, (math.prod(shape), mean.size), mean.dtype)
        draws = jax.vmap(unravel)(mean + self.colour(noise))
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), draws)

    @jax.jit
    def log_prob(self, value: PyTree) -> Array:
        """The log density of a pytree like the mean, whose leaves may have batch axes in front."""

        def flat_deviation(mean: Array, leaf: Array) -> Array:
            batch = jnp.shape(leaf)[: jnp.ndim(leaf) - jnp.ndim(mean)]
            if batch + jnp.shape(mean) != jnp.shape(leaf):
                raise ValueError(
                    f"value has a leaf of shape {jnp.shape(leaf)}, which does not end in its "
                    f"mean's shape {jnp.shape(mean)}. Put batch axes first."
                )
            return jnp.reshape(leaf - mean, (*batch, jnp.size(mean)))

        deviations = jax.tree.leaves(jax.tree.map(flat_deviation, self.mean, value))
        noise = self.whiten(jnp.concatenate(deviations, -1).astype(self.flat_mean()[0].dtype))
        return -jnp.sum(noise**2 + _LOG_2PI, -1) / 2 - self.log_det()

    @jax.jit
    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        return self.flat_mean()[0].size * (1 + _LOG_2PI) / 2 + self.log_det()


class DiagonalGaussian(Gaussian):
    """Independent Gaussians.

    Attributes:
        scale: Standard deviations: one number, or a pytree that broadcasts against the mean.

    Example:
        >>> q = DiagonalGaussian({"w": jnp.zeros(3), "b": 0.0}, scale=0.1)
        >>> q.sample(jax.random.key(0), (5,))["w"].shape
        (5, 3)
    """

    scale: PyTree = 1.0

    def flat_scale(self) -> Array:
        """The standard deviations as one vector; NaN where they are not positive."""
        scales = jax.tree.broadcast(self.scale, self.mean)
        full = jax.tree.map(lambda s, m: jnp.broadcast_to(s, jnp.shape(m)), scales, self.mean)
        flat = ravel_pytree(full)[0].astype(self.flat_mean()[0].dtype)
        return flat * inputs.nan_unless(flat > 0, flat.dtype)

    def colour(self, noise: Array) -> Array:
        return noise * self.flat_scale()

    def whiten(self, deviation: Array) -> Array:
        return deviation / self.flat_scale()

    def log_det(self) -> Array:
        return jnp.sum(jnp.log(self.flat_scale()))


class FullGaussian(Gaussian):
    """A Gaussian with covariance ``L·Lᵀ``.

    Attributes:
        scale_tril: The Cholesky factor ``L``, of shape ``(d, d)``. Its upper triangle is ignored.

    Example:
        >>> round(float(FullGaussian(jnp.zeros(2), jnp.eye(2)).entropy()), 4)
        2.8379
    """

    scale_tril: Array

    @property
    def covariance(self) -> Array:
        """The covariance of the flat vector."""
        return matmul(self._factor(), self._factor().T)

    def _factor(self) -> Array:
        mean, _ = self.flat_mean()
        if np.shape(self.scale_tril) != (mean.size, mean.size):
            raise ValueError(
                f"scale_tril has shape {np.shape(self.scale_tril)}, but the mean has {mean.size} "
                "entries. Pass the square Cholesky factor of their covariance."
            )
        return jnp.tril(jnp.asarray(self.scale_tril, mean.dtype))

    def colour(self, noise: Array) -> Array:
        return matmul(noise, self._factor().T)

    def whiten(self, deviation: Array) -> Array:
        columns = deviation.reshape(-1, deviation.shape[-1]).T
        return solve_triangular(self._factor(), columns, lower=True).T.reshape(deviation.shape)

    def log_det(self) -> Array:
        return jnp.sum(jnp.log(jnp.abs(jnp.diagonal(self._factor()))))
