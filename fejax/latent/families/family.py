"""The protocol that mixtures and hidden Markov models ask of their components."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, standard
from fejax._base.inputs import ArrayLike, Numbers, PyTree
from fejax._base.labels import Labels
from fejax._base.numerics import matmul, positive_or_one
from fejax._base.records import Record
from fejax.latent._engine.probabilities import Factored

# The share of each row that a start spreads over all components, so that none rules a row out.
_START_BLUR = 0.05


class FamilyHooks(Record):
    """What the built-in families add for speed, accuracy and input checks. No family needs them."""

    has_location: ClassVar[bool] = False
    """Whether `shift` is implemented, so that float64 data can be centred before it is cut."""

    if TYPE_CHECKING:

        def log_prob(self, params: PyTree, data: Array) -> Array: ...

    def loss(self, params: PyTree, data: Array) -> Array:
        """``−log_prob`` less `constant`."""
        return -self.log_prob(params, data)

    def constant(self, num_columns: int) -> Any:
        """A term of ``−log_prob`` that no parameter changes, and that would swamp the rest."""
        return 0.0

    @property
    def is_distortion(self) -> bool:
        """Whether a mixture's weights are the E-step's prior, and not part of its loss."""
        return False

    def checked(self, data: Numbers) -> Self:
        """The family for this data, after checks on the host."""
        return self

    def as_params(self, params: PyTree, num_columns: int | None) -> PyTree:
        """A user's parameters, converted and checked on the host."""
        return params

    def prepare(self, data: Array, weights: Array) -> Self:
        """The family with whatever it derives from the data. The weights sum to 1."""
        return self

    def features(self, data: Array, weights: Array) -> Array:
        """The coordinates in which starts are clustered."""
        return standard.standardised(data, weights)

    def shift(self, params: PyTree, offset: Array) -> PyTree:
        """The parameters for data to which ``offset`` is added."""
        return params

    def collapsed(self, params: PyTree) -> Array | None:
        """Where a component has no spread in a column, shape ``(k, columns)``, if it can."""
        return None

    def shortcut(self, params: PyTree) -> tuple[Array, Self] | None:
        """``(is_accurate, family)``: a cheaper way to score rows, and whether it may be used."""
        return None

    def scratch(self, num_components: int, num_columns: int) -> int:
        """How many values of scratch a row needs."""
        return num_components * num_columns

    def _parameter_size(self, num_components: int, num_columns: int) -> int:
        """About how many values the parameters hold."""
        return num_components * num_columns

    def _columns_in(self, params: PyTree) -> int | None:
        """How many columns the parameters describe, if they say."""
        return None

    def _in_column_order(self, columns: Labels) -> Self:
        """The family with any settings for each column in the order of a data frame's."""
        return self

    @property
    def _is_maximum_likelihood(self) -> Any:
        """Whether `maximise` is known to give the maximum likelihood, with no prior or penalty."""
        return False

    def _vanishing(self, params: PyTree) -> Array | None:
        """Values that rule some rows out when they are 0, if there are any."""
        return None

    def _factored(self, params: PyTree, data: Array) -> Factored:
        """`loss` with those zeros as factors, which keeps their derivatives."""
        loss = self.loss(params, data)
        return Factored(loss, jnp.ones_like(loss))


class Family(FamilyHooks):
    """A kind of component. A subclass needs `log_prob`, `statistics` and `maximise`.

    ``params`` is any pytree that describes all ``k`` components at once, and ``data`` is a block
    of shape ``(rows, columns)``. A subclass is a frozen dataclass whose fields are traced.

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
        shared = jnp.mean(responsibilities, 1, keepdims=True)
        weights = responsibilities.sum(1)
        # Even a small share of an outlier would drag every component away.
        is_near = jnp.max(standard.standardised(data, weights) ** 2, 1) * weights <= 1
        blurred = responsibilities + _START_BLUR * is_near[:, None] * (shared - responsibilities)
        return self.maximise(None, self.statistics(None, data, blurred), blurred.sum(0))

    def num_parameters(self, params: PyTree) -> int:
        """The number of free parameters, for BIC and AIC."""
        return sum(jnp.size(leaf) for leaf in jax.tree.leaves(params))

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

    def statistics(self, params: Array, data: Array, responsibilities: Array) -> Array:
        return matmul(responsibilities.T, data)

    @property
    def _is_maximum_likelihood(self) -> Any:
        return True

    def _columns_in(self, params: Array) -> int:
        return params.shape[1]

    def _vanishing(self, params: Array) -> Array:
        return params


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
