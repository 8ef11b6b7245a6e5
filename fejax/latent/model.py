"""What mixtures and hidden Markov models share: components of one family, and data for them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, labels, standard
from fejax._base.inputs import Numbers, PyTree
from fejax._base.platform import block_rows
from fejax._base.records import static
from fejax._base.results import Result
from fejax._base.sharding import heaviest_row
from fejax._base.solver import is_traced
from fejax._base.stored import by_name
from fejax.latent import simplex
from fejax.latent.discrete import Categorical
from fejax.latent.family import Family
from fejax.latent.zeros import Factored


@by_name
class Statistics(NamedTuple):
    """What an E-step passes to the M-step.

    Attributes:
        counts: The summed responsibility of each component.
        family: The family's statistics.
        latent: Counts for each of the model's `probabilities`.
    """

    counts: Array
    family: PyTree
    latent: dict[str, Array]


class Model(Result):
    """A distribution over labels, and a component for each. A subclass declares the fields.

    Attributes:
        columns: The names of the columns that it was fitted to, if they had any.
    """

    columns: labels.Labels = static(default=None, repr=False, kw_only=True)

    if TYPE_CHECKING:

        @property
        def components(self) -> Any: ...

        @property
        def family(self) -> Any: ...

    def probabilities(self) -> dict[str, Array]:
        """The fields that are distributions over the labels."""
        raise NotImplementedError

    @property
    def num_components(self) -> int:
        """``k``."""
        return np.shape(next(iter(self.probabilities().values())))[-1]

    @property
    def num_parameters(self) -> Array:
        """The number of free parameters. Probabilities that are held at 0 do not count."""
        raise NotImplementedError

    def checked(self, num_columns: int | None = None) -> Self:
        """The model with its fields converted, and checked if they are on the host."""
        probs = {name: as_probs(name, value) for name, value in self.probabilities().items()}
        family = checked_family(self.family)
        states = labels.rows_of(next(iter(self.probabilities().values())))
        components = labels.on_rows("components", self.components, states)
        components = family.as_params(components, num_columns)
        family = family.checked(np.zeros((1, num_columns))) if num_columns else family
        return self.replace(components=components, family=family, **probs)

    def matched(self, data: Any) -> Any:
        """New data with its columns in the order of the model's, if both have names."""
        # A table of categories has those in its columns, and a table of rates has the data's.
        table = None if isinstance(self.family, Categorical) else self.components
        columns = self.columns or labels.columns_of(table)
        if columns is None:
            return data
        is_row = labels.of(data) is not None and np.ndim(data) == 1 and len(columns) > 1
        return in_order("data", data.to_frame().T if is_row else data, columns)

    def loss(self, columns: Array) -> Array:
        """The family's loss, with rows on the last axis of both: ``(d, rows)`` to ``(k, rows)``."""
        loss = self.family.loss(self.components, columns.T)
        if loss.shape != (columns.shape[1], self.num_components):
            raise ValueError(
                f"log_prob returns shape {loss.shape} for {columns.shape[1]} rows and "
                f"{self.num_components} components. It must return (rows, components)."
            )
        return loss.T

    def may_vary(self) -> bool:
        """Whether a probability that can be 0 may be being differentiated."""
        can_vanish = type(self.family).has_zeros is not Family.has_zeros
        return is_traced((self.probabilities(), self.components if can_vanish else ()))

    def has_zeros(self) -> Array:
        """Whether any probability is 0."""
        found = [jnp.any(probs == 0) for probs in self.probabilities().values()]
        return jnp.stack(jax.tree.leaves([found, self.family.has_zeros(self.components)])).any()

    def factored(self, columns: Array) -> Factored:
        """`loss` in the form that keeps derivatives at zeros."""
        return Factored(*(a.T for a in self.family.factored(self.components, columns.T)))

    def block_rows(self, num_columns: int) -> int:
        """How many rows to take at once."""
        width = self.family.scratch(self.num_components, num_columns)
        # Matrix products gain more from long blocks than they lose by leaving the cache.
        return block_rows(min(width, max(128, width // 16)))

    def shifted(self, offset: Array | None) -> Self:
        """The model of data to which ``offset`` is added."""
        if offset is None:
            return self
        return self.replace(components=self.family.shift(self.components, offset))

    def with_dtype(self, dtype: Any) -> Self:
        """The model with every leaf an array of one type."""
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self)

    def maximise(self, statistics: Statistics) -> Self:
        """The M-step."""
        counts = statistics.counts
        fitted = self.family.maximise(self.components, statistics.family, counts)
        has_empty = jnp.any(counts < simplex.LEAST_COUNT)
        # A component that no row visits divides 0 by 0, and keeps its parameters.
        components = jax.tree.map(
            lambda new, old: jnp.where(has_empty & ~jnp.isfinite(new), old, new),
            fitted,
            self.components,
        )
        probs = jax.tree.map(simplex.maximise, statistics.latent, self.probabilities())
        return self.replace(components=components, **probs)

    def distance(self, old: Self, statistics: Statistics) -> Array:
        """About ``KL(self‖old)`` for one row and its label: the fall that the M-step assures."""
        total = jnp.sum(statistics.counts)
        distance = self.family.distance(self.components, old.components, statistics.counts / total)
        for name, probs in self.probabilities().items():
            shares = jnp.sum(statistics.latent[name], -1) / total
            distance += jnp.sum(shares * simplex.distance(probs, getattr(old, name)))
        return distance

    def extrapolate(self, old: Self, factor: Array) -> Self:
        """The model beyond this one, as seen from ``old``."""
        components = self.family.extrapolate(self.components, old.components, factor)
        probs = jax.tree.map(
            lambda after, before: simplex.extrapolate(after, before, factor),
            self.probabilities(),
            old.probabilities(),
        )
        return self.replace(components=components, **probs)

    def is_valid(self) -> Array:
        """The device's side of `checked`."""
        sums = [inputs.is_distribution(p, -1).all() for p in self.probabilities().values()]
        return jnp.stack(sums).all()


def in_order(name: str, data: Any, columns: labels.Labels) -> Any:
    """A data frame, or each of a list of them, with its columns in this order."""
    if isinstance(data, (list, tuple)) and data and hasattr(data[0], "shape"):
        return [in_order(name, item, columns) for item in data] if np.ndim(data[0]) else data
    return labels.in_order(name, data, columns) if labels.columns_of(data) else data


def names_of(data: Any) -> labels.Labels:
    """The columns of a data frame, or of the first in a list."""
    is_list = isinstance(data, (list, tuple)) and data and getattr(data[0], "shape", ())
    return next(filter(None, map(labels.columns_of, data if is_list else [data])), None)


def matched(data: Any, family: Any, init: Any) -> tuple[Any, Any, labels.Labels]:
    """The data to fit, in the order of the start's columns; the family in that order; the names."""
    data = init.matched(data) if isinstance(init, Model) else data
    columns = names_of(data)
    return data, family.in_column_order(columns) if isinstance(family, Family) else family, columns


def named(result: Any, columns: labels.Labels) -> Any:
    """A fit or a state whose model knows the names of its columns."""
    if columns is None:
        return result
    return result.replace(params=result.params.replace(columns=columns))


def as_probs(name: str, value: Any) -> Numbers:
    """Probabilities along the last axis. On the host, rounded ones are made to sum to 1."""
    probs = inputs.as_distribution(name, value)
    if not inputs.on_host(probs):
        return probs
    total = probs.sum(-1, keepdims=True)
    inputs.require(f"{name}.sum(-1)", total[..., 0], lambda t: t > 0, "is not 1.")
    return probs / total


def checked_family(family: Any) -> Family:
    """The family, unless it is not one."""
    if not isinstance(family, Family):
        raise ValueError(f"family = {family!r} is not a Family. Pass one such as `Gaussian()`.")
    return family


def as_row_weights(weights: Any, num_rows: int) -> tuple[Numbers, float]:
    """Weights in the range of float32, and the unit that they are in."""
    if weights is None:
        return None, 1.0
    weights = inputs.as_array("weights", weights)
    if np.shape(weights) != (num_rows,):
        raise ValueError(
            f"weights has shape {np.shape(weights)}, but data has {num_rows} rows. Pass one each."
        )
    scaled = inputs.as_weights("weights", weights)
    return scaled, float(weights.max()) if inputs.on_host(weights) else 1.0


def centred(
    family: Family, data: Numbers, counts: Any = None, require: Callable[..., None] = inputs.require
) -> tuple[Numbers, Numbers | None]:
    """Checked data, less an origin if float32 would lose its content. Only rows that count do."""
    if not inputs.on_host(data):
        return data, None
    is_known = not isinstance(counts, jax.core.Tracer)
    is_used = True if counts is None or not is_known else np.asarray(counts)[..., None] > 0
    if is_known:
        advice = f"is not allowed. {type(family).__name__} takes {family.support}."
        with np.errstate(invalid="ignore"):
            require(
                "data",
                data,
                lambda x: np.isfinite(x) & family.is_valid(x) | ~np.bool(is_used),
                advice,
            )
    if not (family.has_location and inputs.is_narrowed(data)):
        return data, None
    # Column by column, since NumPy reduces a narrow array along its long axis slowly.
    columns = np.moveaxis(np.where(is_used & np.isfinite(data), data, np.nan), -1, 0)
    columns = np.ascontiguousarray(columns).reshape(data.shape[-1], -1)
    with np.errstate(over="ignore"):
        origin = standard.origins(columns)
        return (data - origin).astype(np.float32), origin


def in_support(family: Family, columns: Array) -> Array:
    """Whether each row is valid, with rows on the last axis."""
    return jnp.all(jnp.isfinite(columns) & family.is_valid(columns), 0)


def without_unused(columns: Array, weights: Array) -> Array:
    """The data with rows of no weight replaced by one that has some, since 0 × NaN is NaN."""
    stand_in = jax.lax.stop_gradient(heaviest_row(columns.T, weights)[:, None])
    return jnp.where(weights > 0, columns, jnp.where(jnp.isfinite(stand_in), stand_in, 0))
