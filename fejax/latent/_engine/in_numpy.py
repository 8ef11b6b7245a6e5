"""EM steps of a Gaussian mixture in NumPy, for data on which a fit ends before a kernel compiles.

Python's time goes by the operation, so all starts step together, as one long list of components.
"""

from functools import cached_property, reduce
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from fejax._base import host, standard
from fejax._base.records import static
from fejax.latent._engine import probabilities
from fejax.latent._engine.loop import EMProblem, EMStep
from fejax.latent.families.components import GaussianComponents, eye, times
from fejax.latent.families.gaussian import Gaussian

# In multiply-adds: a step of about 10 ms, and what a softmax costs for each value.
_MOST_WORK, _SOFTMAX_WORK = 2**26, 40
# These bound the memory of the products. Fewer components count as this many.
_MOST_COLUMNS, _FEWEST_COMPONENTS = 64, 8
# Up to this many of its own widths from the centre, a component loses only float64's spare digits.
_FARTHEST = 1e4
# Values in a block, which stays in the cache. Longer arrays would get fresh pages at every step.
_BLOCK, _SHORTEST_BLOCK = 2**16, 256


def suits(family: Any, shape: tuple[int, ...], k: int) -> bool:
    """Whether components are Gaussians with learnt covariances, and a step on data is short."""
    num_rows, num_columns = shape
    is_plain = type(family) is Gaussian and not family.is_distortion
    row_work = (num_columns + 1) * (num_columns + 2) // 2 + _SOFTMAX_WORK
    work = num_rows * row_work * max(k, _FEWEST_COMPONENTS)
    return is_plain and num_columns <= _MOST_COLUMNS and work <= _MOST_WORK


class _Listed(GaussianComponents):
    """The components of every start. A step asks for their scales three times."""

    @cached_property
    def scales(self) -> Array:
        return super().scales


class _ListedFamily(Gaussian):
    """Their family, in which tied covariances are shared only by each ``k`` neighbours."""

    k: int = static(default=1, kw_only=True)

    def _pooled(self, matrices: Array, counts: Array) -> Array:
        starts = matrices.reshape(-1, self.k, *matrices.shape[1:]), counts.reshape(-1, self.k)
        return host.each(super()._pooled, *starts)[:, 0].repeat(self.k, 0)


class StackedProblem(EMProblem):
    """A mixture's problem at a finite ``T > 0``, whose parameters have a first axis of starts.

    With ``u = (1, x − centre)``, a component's whitened deviation is ``z = A·u``. So ``‖z‖²`` and
    the moments of ``z`` are linear in the products ``u_i·u_j``, which are kept in float64.

    Attributes:
        products: One row for each ``i ≤ j``.
        pairs: The ``i`` and the ``j`` of each.
    """

    family: Gaussian
    columns: np.ndarray
    weights: np.ndarray
    centre: np.ndarray
    products: np.ndarray
    pairs: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, problem: Any, k: int) -> Self:
        """A problem of ``k`` components, without its rows of no weight."""
        is_used = problem.weights > 0
        columns, weights = problem.columns.compress(is_used, 1), problem.weights[is_used]
        centre = standard.middle_row(columns.T).astype(float)
        u = np.vstack([np.ones(len(weights)), columns - centre[:, None]])
        products = np.concatenate([u[i] * u[i:] for i in range(len(u))])
        family = _ListedFamily(**vars(problem.family), k=k)
        shared = problem.temperature, problem.total, problem.is_valid, family
        pairs = np.triu_indices(len(u))
        return cls(*shared, columns, weights.astype(float), centre, products, pairs)

    def step(self, params: Any) -> EMStep:
        shape = params.weights.shape
        old = _Listed(*(a.reshape(-1, *a.shape[2:]) for a in jax.tree.leaves(params.components)))
        free_energy, counts, moments = self._expect(old, params.weights)
        new = self.family._fitted(old, moments, counts, {})
        weights = probabilities.maximise(counts.reshape(shape), params.weights)
        distance = self.family.distance(new, old, weights)
        distance += probabilities.distance(weights, params.weights)
        leaves = (a.reshape(*shape, *a.shape[1:]) for a in jax.tree.leaves(new))
        update = params.replace(weights=weights, components=GaussianComponents(*leaves))
        return EMStep(free_energy, update, distance)

    def _expect(self, components: Any, weights: np.ndarray) -> tuple[Any, Any, tuple]:
        """Each start's free energy, and each component's count and `GaussianComponents.moments`."""
        maps, is_far = self._maps(components)
        far = host.rows(components, is_far) if is_far.any() else None
        i, j = self.pairs
        coefficients = (maps.mT @ maps)[:, i, j] * np.where(i == j, 1, 2)
        least = self.family._least_loss(components) - np.log(weights).ravel()

        def block(rows: slice) -> tuple:
            data, products = self.columns[:, rows].T, self.products[:, rows]
            scores = (coefficients @ products).astype(data.dtype)
            if far is not None:
                scores[is_far] = (far.whiten(data) ** 2).sum(1)
            scores += 2 * least[:, None]
            scores *= -0.5 / self.temperature
            q, log_partition = host.softmax(scores.reshape(*weights.shape, -1), 1)
            shares = (q * self.weights[rows]).reshape(len(maps), -1)
            exact = () if far is None else far.moments(data, shares[is_far])
            free_energy = -self.temperature * (log_partition @ self.weights[rows])
            return free_energy, shares @ products.T, *exact

        length = max(_BLOCK // len(maps), _SHORTEST_BLOCK)
        blocks = (block(slice(at, at + length)) for at in range(0, len(self.weights), length))
        free_energy, sums, *exact = (reduce(np.add, terms) for terms in zip(*blocks, strict=True))
        square = np.empty((len(maps), *maps.shape[-1:] * 2))
        square[:, i, j] = square[:, j, i] = sums
        mixed = maps @ square
        first = mixed[..., 0]
        second = mixed @ maps.mT if self.family._is_matrix else (mixed * maps).sum(-1)
        if exact:
            first[is_far], second[is_far] = exact
        results = free_energy, sums[:, 0], (first, second)
        return jax.tree.map(lambda a: a.astype(weights.dtype), results)

    def _maps(self, components: Any) -> tuple[np.ndarray, Array]:
        """Each ``A``, and which components are so far away that they must go row by row."""
        whitening = components.whitening.astype(float)
        whitening = whitening if self.family._is_matrix else whitening[..., None] * eye(whitening)
        offsets = (components.means - self.centre) + components.remainder
        is_far = times(abs(whitening), abs(offsets)).max(1) > _FARTHEST
        return np.concatenate([-times(whitening, offsets)[..., None], whitening], -1), is_far

    def extrapolate(self, new: Any, old: Any, factor: Array) -> Any:
        # Transposed, so that each start meets its own factor.
        after, before = jax.tree.map(np.transpose, (new.components, old.components))
        components = jax.tree.map(np.transpose, self.family.extrapolate(after, before, factor))
        weights = probabilities.extrapolate(new.weights, old.weights, factor[:, None])
        return new.replace(weights=weights, components=components)
