"""The protocol that mixtures and hidden Markov models ask of their components."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, standard
from fejax._base.inputs import ArrayLike, Numbers, PyTree
from fejax._base.numerics import matmul, positive_or_one
from fejax.latent._engine.probabilities import Factored
from fejax.latent.families.hooks import FamilyHooks

# The share of each row that a start spreads over all components, so that none rules a row out.
_START_BLUR = 0.05


class Family(FamilyHooks):
    """A kind of component. A subclass needs `log_prob`, `statistics` and `maximise`.

    ``params`` is any pytree that describes all ``k`` components at once, and ``data`` is a block
    of shape ``(rows, columns)``, in which rows of no weight may be padding.
    A subclass is a frozen dataclass whose fields are traced.

    Example:
        >>> class Exponential(Family):
        ...     def log_prob(self, rates, data):
        ...         return jnp.log(rates) - data * rates
        ...
        ...     def statistics(self, rates, data, responsibilities):
        ...         return data[:, 0] @ responsibilities
        ...
        ...     def maximise(self, rates, statistics, counts):
        ...         return counts / statistics
    """

    support: ClassVar[str] = "finite numbers"
    """What `is_valid` accepts, for error messages."""

    has_marginals: ClassVar[bool] = False
    """Whether `log_prob` and `statistics` take a last argument ``observed`` when cells are missing.

    It has the shape of ``data``, which is 0 in the gaps. They then give the density of the observed
    cells, and the expected statistics. Without it, a row's cells may only be missing all together.
    """

    def log_prob(self, params: PyTree, data: Array) -> Array:
        """The log density of each row under each component, shape ``(rows, k)``."""
        raise NotImplementedError(f"{type(self).__name__} needs a `log_prob` method.")

    def statistics(self, params: PyTree, data: Array, responsibilities: Array) -> PyTree:
        """Sufficient statistics, summed over the rows with weights of shape ``(rows, k)``."""
        raise NotImplementedError(f"{type(self).__name__} needs a `statistics` method.")

    def maximise(self, params: PyTree, statistics: PyTree, counts: Array) -> PyTree:
        """The M-step. ``counts`` is the summed responsibility of each component."""
        raise NotImplementedError(f"{type(self).__name__} needs a `maximise` method.")

    def sample(self, key: Array, params: PyTree, labels: Array) -> Array:
        """One row from the component of each label, shape ``(len(labels), columns)``."""
        raise NotImplementedError(f"{type(self).__name__} needs a `sample` method to draw from.")

    def init(self, key: Array, data: Array, responsibilities: Array) -> PyTree:
        """Parameters from a clustering. By default an M-step, with None for ``params``."""
        shared, weights = shared_evenly(responsibilities), responsibilities.sum(1)
        # Even a small share of an outlier would drag every component away.
        is_near = (standard.standardised(data, weights) ** 2).max(1) * weights <= 1
        blurred = responsibilities + _START_BLUR * is_near[:, None] * (shared - responsibilities)
        return self.maximise(None, self.statistics(None, data, blurred), blurred.sum(0))

    def impute(
        self, params: PyTree, data: Array, responsibilities: Array, observed: Array
    ) -> Array:
        """Each cell's mean given the row's observed ones, averaged over the components."""
        raise NotImplementedError(f"{type(self).__name__} needs an `impute` method to fill cells.")

    def num_parameters(self, params: PyTree) -> int:
        """The number of free parameters, without which there is no BIC or AIC."""
        raise NotImplementedError(
            f"{type(self).__name__} needs a `num_parameters` method for BIC and AIC, since its "
            "arrays do not show which of their values are free."
        )

    def is_valid(self, data: Numbers) -> Any:
        """Which finite entries of a NumPy or JAX array lie in the support."""
        return True

    def distance(self, new: PyTree, old: PyTree, shares: Array) -> Array:
        """The size of a step, ideally ``Σ shares·KL(new‖old)``. EM stops when it is below tol."""
        return relative_change(new, old)

    def extrapolate(self, new: PyTree, old: PyTree, factor: Array) -> PyTree:
        """Valid parameters near ``new + factor·(new − old)``, which give slow fits momentum."""
        return new

    def recentre(self, statistics: PyTree, counts: Array, old: PyTree, new: PyTree) -> PyTree:
        """Statistics that were taken about ``old``, as if about ``new``. Online EM needs it."""
        return statistics


class TableFamily(Family):
    """Parameters have components on axis 0, and independent columns on axis 1."""

    has_marginals: ClassVar[bool] = True

    def statistics(
        self, params: Array, data: Array, responsibilities: Array, observed: Array | None = None
    ) -> Array:
        sums = matmul(responsibilities.T, data)
        if observed is None:
            return sums
        return sums + params * matmul(responsibilities.T, (~observed).astype(data.dtype))

    def impute(self, params: Array, data: Array, responsibilities: Array, observed: Array) -> Array:
        return matmul(responsibilities, params)

    def num_parameters(self, params: Array) -> int:
        return params.size

    def _factors(self, params: Array, data: Array) -> Factored:
        """The likelihood of each cell, shape ``(rows, columns, k)``."""
        raise NotImplementedError

    def _factored(self, params: Array, data: Array, observed: Array | None = None) -> Factored:
        factors = self._factors(params, data)
        return (factors if observed is None else factors.where(observed[..., None])).product(1)

    @property
    def _suits_numpy(self) -> bool:
        return self._is_built_in

    @property
    def _can_vanish(self) -> bool:
        return True

    @property
    def _is_maximum_likelihood(self) -> Any:
        return True

    def _columns_in(self, params: Array) -> int:
        return params.shape[1]

    def _vanishing(self, params: Array) -> Array:
        return params


def checked_family(family: Any) -> Family:
    """The family, unless it is not one."""
    if not isinstance(family, Family):
        raise ValueError(f"family = {family!r} is not a Family. Pass one such as `Gaussian()`.")
    return family


def shared_evenly(responsibilities: Array) -> Array:
    """Each row's weight, divided among the components that are not empty."""
    is_used = responsibilities.any(0).astype(responsibilities.dtype)
    return responsibilities.sum(1, keepdims=True) * (is_used / is_used.sum())


def only(observed: Array | None, cells: Array) -> Array:
    """``cells``, with 0 for those that are missing."""
    return cells if observed is None else jnp.where(observed, cells, 0)


def as_table(name: str, params: ArrayLike, ndim: int, num_columns: int | None) -> Numbers:
    """Parameters with components on axis 0 and columns on axis 1, which one column may omit."""
    table = inputs.as_array(name, params)
    if np.ndim(table) == ndim - 1:
        table = table[:, None]
    if np.ndim(table) != ndim:
        raise ValueError(
            f"{name} has shape {np.shape(params)}. Put components on axis 0 and columns on axis 1."
        )
    if num_columns is not None and num_columns != table.shape[1]:
        raise ValueError(columns_differ(num_columns, table.shape[1]))
    return table


def columns_differ(in_data: int, in_model: int) -> str:
    """The message for data of the wrong width."""
    return (
        f"data has {in_data} columns, but the model's components have {in_model}. Pass data of "
        f"shape (rows, {in_model}), even for one row."
    )


def relative_change(new: PyTree, old: PyTree) -> Array:
    """The squared change of each leaf over its squared size, summed."""

    def change(after: Array, before: Array) -> Array:
        size = positive_or_one(jnp.max(jnp.abs(before), where=jnp.isfinite(before), initial=0))
        return jnp.sum(jnp.where(after == before, 0, (after - before) / size) ** 2)

    return jnp.asarray(sum(jax.tree.leaves(jax.tree.map(change, new, old))))
