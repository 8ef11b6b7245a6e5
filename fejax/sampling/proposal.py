"""A mixture of Student t distributions that follows the particles, and shapes their moves.

One step of EM at each stage keeps up with the cloud. Each component gives the moves a local frame,
so modes and the parts of a funnel may differ in width as much as they like.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host
from fejax._base.numerics import einsum, matmul, namespace, positive_or_one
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
        xp = namespace(points)
        size, count = points.shape
        components = min(max(count // (_PARTICLES_PER_PARAMETER * size), 2), _MOST_COMPONENTS)
        is_finite = xp.isfinite(points[:, :128])
        ordered = xp.sort(xp.where(is_finite, points[:, :128], np.inf))
        places = is_finite.sum(1, keepdims=True) * np.array([2, 5, 8]) // 10
        quantiles = xp.take_along_axis(ordered, places, 1)
        low, middle, high = xp.where(xp.isinf(quantiles), 0, quantiles).T
        spread = positive_or_one(high - low)[:, None] / 2
        unit = xp.eye(size, dtype=points.dtype) if size <= _LARGEST_FULL else 1
        parts = xp.zeros((), points.dtype), middle[:, None], unit * spread, unit / spread
        return cls(*(xp.broadcast_to(a, (components, *a.shape)) for a in parts))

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
        if namespace(matrices, columns) is np:
            return matrices @ columns
        return einsum(f"kij,{'kjn' if columns.ndim == 3 else 'jn'}->kin", matrices, columns)

    def colour(self, is_chosen: Array, noise: Array) -> Array:
        """Each column times the root of its own component."""
        xp = namespace(noise)
        return xp.sum(xp.where(is_chosen[:, None], self._times(self.roots, noise), 0), 0)

    def pull_back(self, gradients: Array) -> Array:
        """For one component: gradients in the points, as gradients in the noise."""
        return self._times(self.roots if self.is_diagonal else self.roots.mT, gradients)[0]

    def whiten(self, is_chosen: Array, points: Array) -> Array:
        """Each point in the frame of its own component."""
        whitened = self._times(self.inverses, points - self.means)
        return jnp.sum(jnp.where(is_chosen[:, None], whitened, 0), 0)

    def draws(self, is_chosen: Array, noise: Array, uniforms: Array) -> Array:
        """Points from standard normal columns and ``freedom/2`` rows of uniform numbers."""
        xp = namespace(noise)
        # The sign goes inside, since JAX 0.12.2 miscompiles sqrt(-mean) on a CPU.
        stretch = xp.mean(-xp.log(uniforms), 0) ** -0.5
        means = xp.sum(xp.where(is_chosen[:, None], self.means, 0), 0)
        return means + self.colour(is_chosen, noise * stretch)

    def log_scales(self) -> Array:
        """The logarithms of the roots' diagonals."""
        xp = namespace(self.roots)
        return xp.log(self.roots[..., 0] if self.is_diagonal else self.roots.diagonal(0, 1, 2))

    def including(self, component: Self, log_joint: Array) -> Self:
        """The mixture with this component in place of the least useful, given `log_joint`."""
        spare = _least_useful(jax.nn.softmax(log_joint, 0))
        return jax.tree.map(lambda old, new: old.at[spare].set(new[0]), self, component)

    def log_joint(self, points: Array) -> Array:
        """The log weight plus the log density of each component, at each point."""
        return self._log_joint((self._times(self.inverses, points - self.means) ** 2).sum(1))

    def _log_joint(self, distances: Array) -> Array:
        xp = namespace(distances)
        size, freedom = self.size, self.freedom
        constant = math.lgamma((freedom + size) / 2) - math.lgamma(freedom / 2)
        constant -= size / 2 * math.log(freedom * math.pi)
        log_weights = self.log_weights - host.softmax(self.log_weights)[1]
        peaks = log_weights + constant - self.log_scales().sum(1)
        return peaks[:, None] - (freedom + size) / 2 * xp.log(1 + distances / freedom)

    def refitted(self, points: Array, is_counted: Array, row: Array) -> Self:
        """One step of EM, in which the least useful component takes half of the heaviest.

        The halves lie on either side of its mean along ``row``.
        """
        xp = namespace(points)
        points = xp.where(is_counted, points, self.means[0])
        # In each component's old frame, the new scale matrix is close to the identity.
        whitened = xp.clip(self._times(self.inverses, points - self.means), -1e8, 1e8)
        distances = xp.sum(whitened**2, 1)
        log_joint = self._log_joint(distances)
        index = xp.arange(len(log_joint))
        is_spare = index == _least_useful(host.softmax(log_joint)[0] * is_counted)
        shares = host.softmax(xp.where(is_spare[:, None], -np.inf, log_joint))[0] * is_counted
        heaviest = xp.argmax(shares.sum(1))
        is_above = points[row] > self.means[heaviest, row]
        old, shares, whitened, distances = jax.tree.map(
            lambda a: a[xp.where(is_spare, heaviest, index)], (self, shares, whitened, distances)
        )
        shares *= xp.where(is_spare[:, None], is_above, (index != heaviest)[:, None] | ~is_above)
        return old._maximised(shares, whitened, distances)

    def _maximised(self, shares: Array, whitened: Array, distances: Array) -> Self:
        """The M-step. A few imagined points keep the old shape where there are few real ones."""
        xp = namespace(shares)
        size = self.size
        weights = shares * (self.freedom + size) / (self.freedom + distances)
        weights = (weights / (weights.sum(1, keepdims=True) + 1e-20))[:, None]
        shift = xp.sum(weights * whitened, 2, keepdims=True)
        centred, counts = whitened - shift, shares.sum(1)[:, None, None]
        variances = xp.sum(weights * centred**2, 2, keepdims=True)
        trust = counts / (counts + 2 + (0 if self.is_diagonal else 2 * size))
        volume = (counts * variances.mean(1, keepdims=True) + 1) / (counts + 1)
        means = self.means + self._times(self.roots, shift)
        if self.is_diagonal:
            roots = self.roots * xp.sqrt(trust * variances + (1 - trust) * volume)
            inverses = 1 / roots
        else:
            identity = xp.broadcast_to(xp.eye(size, dtype=shift.dtype), self.roots.shape)
            scatter = matmul(weights * centred, centred.mT)
            change = host.factored("cholesky", trust * scatter + (1 - trust) * volume * identity)
            roots = self._times(self.roots, change)
            inverses = host.inverse_lower(roots)
        return type(self)(xp.log(counts.ravel() + 0.5), means, roots, inverses)


def _least_useful(shares: Array) -> Array:
    """The component whose loss, with its weight given to the others, costs the least likelihood."""
    xp = namespace(shares)
    return xp.argmin(-xp.log(xp.maximum(1 - shares, 1e-6)).sum(1) - shares.sum(1))
