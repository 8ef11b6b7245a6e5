"""A mixture of Student t distributions that follows the particles, and shapes their moves.

One step of EM at each stage keeps up with the cloud. Each component gives the moves a local frame,
so modes and the parts of a funnel may differ in width as much as they like.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from fejax._base import linalg
from fejax._base.numerics import einsum, positive_or_one
from fejax._base.records import Record

_MOST_COMPONENTS = 8
# The particles that a component needs for each parameter, and the most parameters that it relates.
_PARTICLES_PER_PARAMETER, _LARGEST_FULL = 16, 256


class Proposal(Record):
    """The mixture. Points are columns.

    Attributes:
        log_weights: Shape ``(components,)``.
        means: Shape ``(components, d, 1)``.
        roots: Lower triangular roots of the scale matrices; columns, if those are diagonal.
        inverses: Their inverses.
    """

    log_weights: Array
    means: Array
    roots: Array
    inverses: Array

    @classmethod
    def around(cls, points: Array) -> Self:
        """Equal components, with the median and the spread of each row's finite values."""
        size, count = points.shape
        components = min(max(count // (_PARTICLES_PER_PARAMETER * size), 2), _MOST_COMPONENTS)
        some = jnp.where(jnp.isfinite(points), points, jnp.nan)[:, :128]
        low, middle, high = jnp.nan_to_num(jnp.nanquantile(some, jnp.array([0.2, 0.5, 0.8]), 1))
        spread = positive_or_one(high - low).astype(points.dtype)[:, None] / 2
        unit = jnp.eye(size, dtype=points.dtype) if size <= _LARGEST_FULL else 1
        mean = middle.astype(points.dtype)[:, None]
        parts = jnp.zeros((), points.dtype), mean, unit * spread, unit / spread
        return cls(*(jnp.broadcast_to(a, (components, *a.shape)) for a in parts))

    @property
    def size(self) -> int:
        return self.means.shape[-2]

    @property
    def freedom(self) -> int:
        """An even number that grows with ``d``, as the shell where a Gaussian lies grows thin."""
        return 2 * min(max(self.size // 2, 3), 64)

    @property
    def is_diagonal(self) -> bool:
        return self.roots.shape[-1] == 1

    def _times(self, matrices: Array, columns: Array) -> Array:
        if self.is_diagonal:
            return matrices * columns
        return einsum(f"kij,{'kjn' if columns.ndim == 3 else 'jn'}->kin", matrices, columns)

    def colour(self, is_chosen: Array, noise: Array) -> Array:
        """Each column times the root of its own component."""
        return jnp.sum(jnp.where(is_chosen[:, None], self._times(self.roots, noise), 0), 0)

    def whiten(self, is_chosen: Array, points: Array) -> Array:
        """Each point in the frame of its own component."""
        whitened = self._times(self.inverses, points - self.means)
        return jnp.sum(jnp.where(is_chosen[:, None], whitened, 0), 0)

    def draws(self, is_chosen: Array, noise: Array, uniforms: Array) -> Array:
        """Points from standard normal columns and ``freedom/2`` rows of uniform numbers."""
        # The sign goes inside, since JAX 0.12.2 miscompiles sqrt(-mean) on a CPU.
        stretch = jax.lax.rsqrt(jnp.mean(-jnp.log(uniforms), 0))
        means = jnp.sum(jnp.where(is_chosen[:, None], self.means, 0), 0)
        return means + self.colour(is_chosen, noise * stretch)

    def log_scales(self) -> Array:
        """The logarithms of the roots' diagonals."""
        return jnp.log(self.roots[..., 0] if self.is_diagonal else self.roots.diagonal(0, 1, 2))

    def including(self, component: Self, log_joint: Array) -> Self:
        """The mixture with this component in place of the least useful, given `log_joint`."""
        spare = _least_useful(jax.nn.softmax(log_joint, 0))
        return jax.tree.map(lambda old, new: old.at[spare].set(new[0]), self, component)

    def log_joint(self, points: Array) -> Array:
        """The log weight plus the log density of each component, at each point."""
        return self._log_joint(jnp.sum(self._times(self.inverses, points - self.means) ** 2, 1))

    def _log_joint(self, distances: Array) -> Array:
        size, freedom = self.size, self.freedom
        constant = math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2)
        constant -= size / 2 * math.log(freedom * math.pi)
        peaks = jax.nn.log_softmax(self.log_weights) + constant - self.log_scales().sum(1)
        return peaks[:, None] - (freedom + size) / 2 * jnp.log(1 + distances / freedom)

    def refitted(self, points: Array, is_counted: Array, row: Array) -> Self:
        """One step of EM, in which the least useful component takes half of the heaviest.

        The halves lie on either side of its mean along ``row``.
        """
        points = jnp.where(is_counted, points, self.means[0])
        # In each component's old frame, the new scale matrix is close to the identity.
        whitened = jnp.clip(self._times(self.inverses, points - self.means), -1e8, 1e8)
        distances = jnp.sum(whitened**2, 1)
        log_joint = self._log_joint(distances)
        index = jnp.arange(len(log_joint))
        is_spare = index == _least_useful(jax.nn.softmax(log_joint, 0) * is_counted)
        shares = jax.nn.softmax(jnp.where(is_spare[:, None], -jnp.inf, log_joint), 0) * is_counted
        heaviest = jnp.argmax(shares.sum(1))
        is_above = points[row] > self.means[heaviest, row]
        old, shares, whitened, distances = jax.tree.map(
            lambda a: a[jnp.where(is_spare, heaviest, index)], (self, shares, whitened, distances)
        )
        shares *= jnp.where(is_spare[:, None], is_above, (index != heaviest)[:, None] | ~is_above)
        return old._maximised(shares, whitened, distances)

    def _maximised(self, shares: Array, whitened: Array, distances: Array) -> Self:
        """The M-step. A few imagined points keep the old shape where there are few real ones."""
        size = self.size
        weights = shares * (self.freedom + size) / (self.freedom + distances)
        weights = (weights / (weights.sum(1, keepdims=True) + 1e-20))[:, None]
        shift = jnp.sum(weights * whitened, 2, keepdims=True)
        centred, counts = whitened - shift, shares.sum(1)[:, None, None]
        variances = jnp.sum(weights * centred**2, 2, keepdims=True)
        trust = counts / (counts + 2 + (0 if self.is_diagonal else 2 * size))
        volume = (counts * variances.mean(1, keepdims=True) + 1) / (counts + 1)
        means = self.means + self._times(self.roots, shift)
        if self.is_diagonal:
            roots = self.roots * jnp.sqrt(trust * variances + (1 - trust) * volume)
            inverses = 1 / roots
        else:
            identity = jnp.broadcast_to(jnp.eye(size, dtype=shift.dtype), self.roots.shape)
            scatter = einsum("kin,kjn->kij", weights * centred, centred)
            change = linalg.cholesky(trust * scatter + (1 - trust) * volume * identity)
            roots = self._times(self.roots, change)
            inverses = linalg.solve_lower(roots, identity)
        return type(self)(jnp.log(counts.ravel() + 0.5), means, roots, inverses)


def _least_useful(shares: Array) -> Array:
    """The component whose loss, with its weight given to the others, costs the least likelihood."""
    return jnp.argmin(-jnp.log(jnp.maximum(1 - shares, 1e-6)).sum(1) - shares.sum(1))
