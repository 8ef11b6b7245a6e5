"""Gaussian distributions over any pytree of parameters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from fejax._base import inputs, kernels, linalg
from fejax._base.derivatives import clip_rounding
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import log1p_over, log_ratio, matmul
from fejax._base.records import static
from fejax._base.results import Result, per_member

_LOG_2PI = math.log(2 * math.pi)

LARGEST_DENSE = 4096
"""The most parameters for which a square matrix is formed."""


def _as_leaf(name: str, leaf: Any) -> Any:
    """Lists and pandas objects as arrays. Anything else may stand for one, as in ``in_axes``."""
    return inputs.as_array(name, leaf) if isinstance(leaf, list) or hasattr(leaf, "iloc") else leaf


class Gaussian(Result):
    """``mean + A·ε`` for standard normal ``ε``; a subclass says what ``A`` is.

    ``A`` acts on the flat vector of ``jax.flatten_util.ravel_pytree(mean)``.

    Attributes:
        mean: Any pytree of arrays. Samples have its structure.
    """

    mean: PyTree

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            arrays = jax.tree.map(partial(_as_leaf, name), value, is_leaf=inputs.is_list_of_numbers)
            object.__setattr__(self, name, arrays)
        for scale in jax.tree.leaves(getattr(self, "scale", None)):
            inputs.require("scale", scale, lambda s: s > 0, "is not a standard deviation.")

    def _unchecked(self, **changes: Any) -> Self:
        """`replace` for a solver on the host, whose own NaN is for its status to report."""
        new = jax.tree.map(lambda leaf: leaf, self)
        vars(new).update(changes)
        return new

    def colour(self, noise: Array) -> Array:
        """``A·ε`` along the last axis."""
        raise NotImplementedError

    def whiten(self, deviation: Array) -> Array:
        """The inverse of `colour`."""
        raise NotImplementedError

    def log_det(self) -> Array:
        """``log |det A|``."""
        raise NotImplementedError

    def flat_stddev(self) -> Array:
        """The marginal standard deviations, as one vector."""
        raise NotImplementedError

    @property
    @per_member
    def stddev(self) -> PyTree:
        """The marginal standard deviations, in the structure of the mean."""
        return self.flat_mean()[1](self.flat_stddev())

    @property
    @per_member
    def covariance(self) -> Array:
        """The covariance of the flat vector."""
        transposed = self.colour(self._identity())
        return matmul(transposed.T, transposed)

    def _identity(self) -> Array:
        mean, _ = self.flat_mean()
        if mean.size > LARGEST_DENSE:
            raise ValueError(
                f"A dense matrix over {mean.size} parameters is too large; the limit is "
                f"{LARGEST_DENSE}. Use diagonal Gaussians, or `stddev`."
            )
        return jnp.eye(mean.size, dtype=mean.dtype)

    def flat_mean(self) -> tuple[Array, Callable[[Array], PyTree]]:
        """The mean as one floating vector, and the function that restores its structure."""
        dtype = inputs.float_dtype(*jax.tree.leaves(self.mean))
        return ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self.mean))

    @per_member
    @partial(kernels.jit, static_argnames="shape")
    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> PyTree:
        """Draws that are differentiable in the parameters; each leaf gains ``shape`` in front."""
        return self.sample_and_log_prob(key, shape)[0]

    @per_member
    @partial(kernels.jit, static_argnames="shape")
    def sample_and_log_prob(
        self, key: Array, shape: int | tuple[int, ...] = ()
    ) -> tuple[PyTree, Array]:
        """`sample`, with log densities that stay exact where the draws round to the mean."""
        shape = (shape,) if isinstance(shape, int) else shape
        mean, unravel = self.flat_mean()
        noise = jax.random.normal(inputs.as_key(key), (math.prod(shape), mean.size), mean.dtype)
        draws = jax.vmap(unravel)(mean + self.colour(noise)), self._log_density(noise)
        return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), draws)

    def _log_density(self, noise: Array) -> Array:
        return -jnp.sum(noise**2 + _LOG_2PI, -1) / 2 - self.log_det()

    @per_member
    @kernels.jit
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
        return self._log_density(noise)

    @per_member
    @kernels.jit
    def entropy(self) -> Array:
        """The differential entropy, in nats."""
        return self.flat_mean()[0].size * (1 + _LOG_2PI) / 2 + self.log_det()

    @per_member
    @kernels.jit
    def kl_divergence(self, other: "Gaussian") -> Array:
        """``KL(self‖other)``, in nats. It takes linear time if ``other`` is diagonal.

        Example:
            >>> float(DiagonalGaussian(jnp.array([3.0, 0.0])).kl_divergence(
            ...     DiagonalGaussian(jnp.zeros(2))))
            4.5
        """
        distance = jnp.sum(self._shift_from(other) ** 2)
        if isinstance(other, DiagonalGaussian):
            # Term by term, so that a small divergence over many weights does not cancel.
            stddev = self.flat_stddev()
            ratio = 2 * log_ratio(stddev, other.flat_stddev())
            is_independent = isinstance(self, DiagonalGaussian)
            coupling = 0 if is_independent else jnp.sum(jnp.log(stddev)) - self.log_det()
            return clip_rounding((distance + jnp.sum(jnp.expm1(ratio) - ratio)) / 2 + coupling)
        identity = self._identity()
        spread = jnp.sum(other.whiten(self.colour(identity)) ** 2 - identity)
        return clip_rounding((distance + spread) / 2 + other.log_det() - self.log_det())

    @per_member
    @kernels.jit
    def renyi_divergence(self, other: "Gaussian", alpha: ArrayLike) -> Array:
        """``log ∫ q^α p^(1−α) / (α − 1)`` for a finite ``α > 0``; at 1 it is `kl_divergence`.

        Above 1 it is infinite if ``self`` is too wide. It takes linear time if both are diagonal.
        """
        shift = self._shift_from(other)
        alpha = jnp.asarray(alpha, shift.dtype)
        if isinstance(self, DiagonalGaussian) and isinstance(other, DiagonalGaussian):
            excess = jnp.expm1(2 * log_ratio(self.flat_stddev(), other.flat_stddev()))
            blend = 1 + (1 - alpha) * excess
            is_finite = jnp.all(blend > 0)
            distance = jnp.sum(shift**2 / blend)
            spread = jnp.sum(excess * log1p_over((1 - alpha) * excess))
        else:
            identity = self._identity()
            transposed = other.whiten(self.colour(identity))
            excess = matmul(transposed.T, transposed) - identity
            root = linalg.cholesky(identity + (1 - alpha) * excess)
            is_finite = jnp.all(jnp.diagonal(root) > 0) | jnp.isnan(excess).any()
            distance = jnp.sum(linalg.solve_lower(root, shift) ** 2)
            values = linalg.eigvalsh(excess)
            spread = jnp.sum(values * log1p_over((1 - alpha) * values))
        value = (alpha * distance + spread) / 2 + other.log_det() - self.log_det()
        value = jnp.where(is_finite | (alpha <= 1), clip_rounding(value), jnp.inf)
        return value * inputs.nan_unless(alpha > 0, value.dtype)

    def _shift_from(self, other: "Gaussian") -> Array:
        mine, theirs = (jax.tree.map(jnp.shape, q.mean) for q in (self, other))
        if mine != theirs:
            raise ValueError(
                f"The means have shapes {mine} and {theirs}. Pass Gaussians over the same pytree."
            )
        return other.whiten(self.flat_mean()[0] - other.flat_mean()[0])


def _first_leaf(tree: PyTree) -> Any:
    return next(iter(jax.tree.leaves(tree)), None)


class _AnyNdim(int):
    """Lets ``DiagonalGaussian(0, None)`` stand for any other in ``in_axes``."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return True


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
    # That of the mean's first leaf, by which a sweep is told from one Gaussian over a matrix.
    _ndim: int = static(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        first = _first_leaf(self.mean)
        is_axis = first is None or type(first) is int
        object.__setattr__(self, "_ndim", _AnyNdim() if is_axis else np.ndim(first))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update({"_ndim": np.ndim(_first_leaf(fields["mean"]))} | fields)

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        shape = np.shape(_first_leaf(self.mean))
        return shape[: max(len(shape) - self._ndim, 0)]

    def replace(self, **changes: Any) -> Self:
        new = super().replace(**changes)
        added = np.ndim(_first_leaf(self.mean)) - self._ndim
        object.__setattr__(new, "_ndim", new._ndim - added)
        return new

    @per_member
    def flat_stddev(self) -> Array:
        scales = jax.tree.broadcast(self.scale, self.mean)
        full = jax.tree.map(lambda s, m: jnp.broadcast_to(s, jnp.shape(m)), scales, self.mean)
        flat = ravel_pytree(full)[0].astype(self.flat_mean()[0].dtype)
        return flat * inputs.nan_unless(flat > 0, flat.dtype)

    @per_member
    def colour(self, noise: Array) -> Array:
        return noise * self.flat_stddev()

    @per_member
    def whiten(self, deviation: Array) -> Array:
        return deviation / self.flat_stddev()

    @per_member
    def log_det(self) -> Array:
        return jnp.sum(jnp.log(self.flat_stddev()))


class FullGaussian(Gaussian):
    """A Gaussian with covariance ``L·Lᵀ``.

    Attributes:
        scale_tril: The Cholesky factor ``L``, of shape ``(d, d)``.

    Example:
        >>> round(float(FullGaussian(jnp.zeros(2), jnp.eye(2)).entropy()), 4)
        2.8379
    """

    scale_tril: Array

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.scale_tril, np.ndarray) and self.scale_tril.ndim == 2:
            advice = "is above the diagonal. Pass `np.linalg.cholesky(covariance)`."
            inputs.require("scale_tril", self.scale_tril, lambda a: np.triu(a, 1) == 0, advice)

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.scale_tril)[:-2]

    @per_member
    def flat_stddev(self) -> Array:
        return jnp.linalg.norm(self._factor(), axis=1)

    def _factor(self) -> Array:
        mean, _ = self.flat_mean()
        if np.shape(self.scale_tril) != (mean.size, mean.size):
            raise ValueError(
                f"scale_tril has shape {np.shape(self.scale_tril)}, but the mean has {mean.size} "
                "entries. Pass the square Cholesky factor of their covariance."
            )
        return jnp.tril(jnp.asarray(self.scale_tril, mean.dtype))

    @per_member
    def colour(self, noise: Array) -> Array:
        return matmul(noise, self._factor().T)

    @per_member
    def whiten(self, deviation: Array) -> Array:
        columns = deviation.reshape(-1, deviation.shape[-1]).T
        return linalg.solve_lower(self._factor(), columns).T.reshape(deviation.shape)

    @per_member
    def log_det(self) -> Array:
        return jnp.sum(jnp.log(jnp.abs(jnp.diagonal(self._factor()))))


class LowRankGaussian(Gaussian):
    """A Gaussian with covariance ``diag(scale²) + W·Wᵀ``. Its costs are linear in the dimension.

    Attributes:
        scale: As in `DiagonalGaussian`.
        factor: ``W``, of shape ``(d, rank)``.

    Example:
        >>> print(LowRankGaussian(jnp.zeros(2), 1.0, jnp.ones((2, 1))).covariance)
        [[2. 1.]
         [1. 2.]]
    """

    scale: PyTree
    factor: Array

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.factor)[:-2]

    def _parts(self) -> tuple[Array, Array, Array]:
        """``D``, ``B = D⁻¹W`` and ``C = chol(I + BᵀB)``, for ``A = D(I + B(I + C)⁻¹Bᵀ)``."""
        scale = DiagonalGaussian(self.mean, self.scale).flat_stddev()
        if np.ndim(self.factor) != 2 or len(self.factor) != scale.size:
            raise ValueError(
                f"factor has shape {np.shape(self.factor)}, but the mean has {scale.size} entries. "
                "Pass one row for each entry, and one column for each factor."
            )
        b = jnp.asarray(self.factor, scale.dtype) / scale[:, None]
        # QR does not square the condition number, as factorising I + BᵀB would.
        _, r = linalg.qr(jnp.concatenate([b, _eye(b)]))
        return scale, b, r.T * jnp.sign(jnp.diagonal(r))

    @per_member
    def flat_stddev(self) -> Array:
        scale, b, _ = self._parts()
        return scale * jnp.sqrt(1 + jnp.sum(b**2, 1))

    @per_member
    def colour(self, noise: Array) -> Array:
        scale, b, c = self._parts()
        back = linalg.solve_lower(c + _eye(c), b.T, transposed=True)
        return scale * (noise + matmul(matmul(noise, b), back))

    @per_member
    def whiten(self, deviation: Array) -> Array:
        scale, b, c = self._parts()
        half = linalg.solve_lower(c + _eye(c), b.T)
        forth = linalg.solve_lower(c, b.T)
        return deviation / scale - matmul(matmul(deviation / scale, forth.T), half)

    @per_member
    def log_det(self) -> Array:
        scale, _, c = self._parts()
        return jnp.sum(jnp.log(scale)) + jnp.sum(jnp.log(jnp.diagonal(c)))


def _eye(like: Array) -> Array:
    return jnp.eye(like.shape[1], dtype=like.dtype)
