"""Gaussian families in coordinates that any optimiser can move freely."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import linalg
from fejax._base.inputs import PyTree
from fejax._base.numerics import matmul, namespace
from fejax._base.records import Record
from fejax._base.streams import nth_key
from fejax.core.gaussian import (
    LARGEST_DENSE,
    DiagonalGaussian,
    FullGaussian,
    Gaussian,
    LowRankGaussian,
)

# Past this many parameters a full covariance, which costs d³ a step, is no longer the default.
LARGEST_FULL_BY_DEFAULT = 256
_DEFAULT_RANK = 8


class Diagonal(Record):
    """``mean + exp(log_scale)·ε``. The other families add ``mixing``, which here is None."""

    mean: Array
    log_scale: Array
    mixing: Any

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Older pickles hold an array of no columns, which Orbax cannot save.
        is_empty = getattr(fields["mixing"], "size", None) == 0
        vars(self).update(fields, mixing=None if is_empty else fields["mixing"])

    @property
    def columns(self) -> int:
        return 0 if self.mixing is None else self.mixing.shape[1]

    @property
    def noise_size(self) -> int:
        return self.mean.size

    def gaussian(self) -> Gaussian:
        return DiagonalGaussian(self.mean, jnp.exp(self.log_scale))

    # These five follow from the Gaussian. `Full` can also give them on the `host`.
    def colour(self, noise: Array) -> Array:
        return self.gaussian().colour(noise)

    def whiten(self, deviations: Array) -> Array:
        return self.gaussian().whiten(deviations)

    def stddev(self) -> Array:
        return self.gaussian().flat_stddev()

    def log_det(self) -> Array:
        return self.gaussian().log_det()

    def pull_back(self, gradients: Array) -> Array:
        """Rows of gradients in the deviations, as gradients in the noise that `colour` takes."""
        return jax.linear_transpose(self.colour, gradients)(gradients)[0]

    def deviations(self, noise: Array) -> Array:
        """Draws, less the mean, from rows of `noise_size` standard normals."""
        return self.colour(noise)

    def precondition(self, gradient: Self) -> Self:
        """The gradient times an approximate inverse of the Fisher information."""
        mean = self._times_covariance(gradient.mean[:, None])[:, 0]
        mixing = jax.tree.map(self._times_covariance, gradient.mixing)
        return self.replace(mean=mean, log_scale=gradient.log_scale / 2, mixing=mixing)

    def aligned(self, other: Self) -> Self:
        """The same Gaussian, in the coordinates nearest to ``other``'s, for averaging."""
        return self

    def _times_covariance(self, columns: Array) -> Array:
        return jnp.exp(2 * self.log_scale)[:, None] * columns


class LowRank(Diagonal):
    """``mean + exp(log_scale)·ε + mixing·η``."""

    @property
    def noise_size(self) -> int:
        return sum(self.mixing.shape)

    def gaussian(self) -> Gaussian:
        return LowRankGaussian(self.mean, jnp.exp(self.log_scale), self.mixing)

    def deviations(self, noise: Array) -> Array:
        shared, own = jnp.split(noise, [self.columns], -1)
        return jnp.exp(self.log_scale) * own + matmul(shared, self.mixing.T)

    def aligned(self, other: Self) -> Self:
        variances = jnp.exp(2 * self.log_scale) + jnp.sum(self.mixing**2, 1)
        overlap = matmul(self.mixing.T / variances, other.mixing)
        left, _, right = linalg.svd(overlap)
        return self.replace(mixing=matmul(self.mixing, matmul(left, right)))

    def _times_covariance(self, columns: Array) -> Array:
        shared = matmul(self.mixing, matmul(self.mixing.T, columns))
        return super()._times_covariance(columns) + shared


class Full(Diagonal):
    """``mean + (I + mixing)·exp(log_scale)·ε``, where only ``mixing`` below the diagonal counts."""

    @classmethod
    def of(cls, q: FullGaussian) -> Self:
        xp, scale = namespace(q), q.scale_tril.diagonal()
        return cls(q.mean, xp.log(scale), xp.tril(q.scale_tril / scale, -1))

    def gaussian(self) -> FullGaussian:
        return FullGaussian(self.mean, self._factor())

    def _factor(self) -> Array:
        xp = namespace(self.mixing, self.log_scale)
        index, scales = xp.arange(self.mean.size), xp.exp(self.log_scale)
        diagonal = xp.where(index[:, None] == index, scales, 0)
        return xp.where(index[:, None] > index, self.mixing * scales, diagonal)

    def colour(self, noise: Array) -> Array:
        return matmul(noise, self._factor().T)

    def pull_back(self, gradients: Array) -> Array:
        return matmul(gradients, self._factor())

    def whiten(self, deviations: Array) -> Array:
        if namespace((self, deviations)) is jnp:
            return super().whiten(deviations)
        rows: Any = np.array(deviations)
        for i in range(self.mean.size):
            rows[:, i] -= rows[:, :i] @ self.mixing[i, :i]
        return rows / np.exp(self.log_scale)

    def stddev(self) -> Array:
        return namespace(self).linalg.norm(self._factor(), axis=1)

    def log_det(self) -> Array:
        return self.log_scale.sum()

    def precondition(self, gradient: Self) -> Self:
        tril = self.gaussian().scale_tril
        mixing = matmul(tril, jnp.tril(matmul(tril.T, gradient.mixing), -1))
        return self.replace(
            mean=matmul(tril, matmul(gradient.mean, tril)),
            log_scale=gradient.log_scale / 2,
            mixing=mixing * jnp.exp(-2 * self.log_scale),
        )


_FAMILIES = {"full": Full, "diagonal": Diagonal, "low_rank": LowRank}


def choose(family: str | None, rank: int | None, size: int) -> tuple[type[Diagonal], int]:
    """The class of the family that a user named, and how many columns its ``mixing`` has."""
    if family is None:
        is_small = size <= LARGEST_FULL_BY_DEFAULT
        family = "low_rank" if rank is not None else "full" if is_small else "diagonal"
    if family not in _FAMILIES:
        raise ValueError(f"family = {family!r} is not known. Pass one of {list(_FAMILIES)}.")
    if family == "full" and size > LARGEST_DENSE:
        raise ValueError(
            f'family = "full" takes at most {LARGEST_DENSE} parameters, but there are {size}. '
            'Pass "low_rank" or "diagonal".'
        )
    if rank is not None and (family != "low_rank" or rank not in range(1, size + 1)):
        raise ValueError(f'rank = {rank} needs family = "low_rank" and a value from 1 to {size}.')
    columns = {"full": size, "diagonal": 0, "low_rank": rank or min(_DEFAULT_RANK, size)}
    return _FAMILIES[family], int(columns[family])


def around(seed: Array, family: type[Diagonal], columns: int, mean: Array, scale: Any) -> Diagonal:
    """A member with nearly independent coordinates."""
    xp = namespace((seed, mean))
    scale = xp.broadcast_to(xp.asarray(scale, mean.dtype), mean.shape)
    mixing = xp.zeros((mean.size, columns), mean.dtype) if columns else None
    if family is LowRank:
        # A factor of zero is a saddle point, which no gradient leaves.
        noise = jax.random.normal(nth_key(seed, 0), (mean.size, columns), mean.dtype)
        mixing = noise * scale[:, None] / mean.size**0.5
    return family(mean, xp.log(scale), mixing)


def structured(q: Gaussian, unravel: Callable[[Array], PyTree]) -> Gaussian:
    """A Gaussian over a flat vector, as one over the parameters' pytree."""
    return q.replace(**{k: unravel(v) for k, v in vars(q).items() if k in ("mean", "scale")})


def matched_noise(key: Array, q: Diagonal, num_pairs: int) -> Array:
    """Normal noise and its mirror image, adjusted so that its second moments are exact.

    Cross moments are exact too where there are enough rows; otherwise those of the shared factors.
    """
    is_small = q.noise_size <= 2 * num_pairs or isinstance(q, Full)
    num_exact = q.noise_size if is_small else q.columns
    rows = max(2 * num_pairs, num_exact) if is_small else num_pairs + num_exact
    noise = jax.random.normal(key, (rows, q.noise_size), q.mean.dtype)
    if num_exact:
        basis, r = linalg.qr(noise[:, :num_exact])
        rest = noise[:, num_exact:] - matmul(basis, matmul(basis.T, noise[:, num_exact:]))
        noise = jnp.concatenate([basis * jnp.where(jnp.diagonal(r) < 0, -1, 1), rest], 1)
    noise /= jnp.sqrt(jnp.mean(noise**2, 0))
    return jnp.concatenate([noise, -noise])
