"""What mixtures and hidden Markov models share: components of one family, and data for them."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import host, inputs, labels, padding
from fejax._base.batching import for_all
from fejax._base.inputs import Numbers, PyTree
from fejax._base.numerics import is_traced, namespace
from fejax._base.platform import block_rows, flushed
from fejax._base.records import static
from fejax._base.results import Result, per_member
from fejax._base.stored import by_name
from fejax.latent._engine import charts, probabilities
from fejax.latent._engine.charts import Chart, Held
from fejax.latent._engine.loop import EMProblem, EMStep
from fejax.latent._engine.partly_known import has_gaps, with_spares, wrapped
from fejax.latent._engine.probabilities import Factored
from fejax.latent.families.categorical import Categorical
from fejax.latent.families.family import Family, checked_family

# From this many values of scratch on, a family's shortcut is worth compiling.
_LONG_PASS = 2**20
_MOST_PADDED_COMPONENTS = 32
# Up to this many columns and values, NumPy prepares data sooner than XLA compiles that.
_MOST_HOST_COLUMNS, _MOST_HOST_VALUES = 32, 2**17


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


class LatentModel(Result):
    """A distribution over labels, and a component for each. A subclass declares the fields.

    Attributes:
        columns: The names of the columns that it was fitted to, if they had any.
        classes: The names of the labels that it was fitted to, if they had any.
        fixed: What its fit held fixed: pairs of a name and a flag for each component.
    """

    columns: labels.Labels = static(default=None, repr=False, kw_only=True)
    classes: labels.Labels = static(default=None, repr=False, kw_only=True)
    fixed: tuple = static(default=(), repr=False, kw_only=True)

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
    @per_member
    def num_parameters(self) -> Array:
        """The number of free parameters. Those held fixed, and probabilities of 0, do not count."""
        # NumPy counts, since each operation would compile for each number of components.
        model = host.fetched(self.checked()) if padding.is_direct(self) else self.checked()
        count = model.family._num_free(model.components, model._held_in_family)
        for name, probs in model._learnt_probabilities().items():
            free = ((probs > 0) & ~model._is_held(name)).sum(-1)
            count += (free - (free > 0)).sum()
        return host.placed(count)

    def _learnt_probabilities(self) -> dict[str, Array]:
        """Those `probabilities` that do not follow from the others."""
        return self.probabilities()

    def _is_held(self, name: str) -> np.ndarray:
        return charts.along(np.array(dict(self.fixed).get(name, False)), getattr(self, name))

    @property
    def _held_in_family(self) -> Held:
        return {name: np.array(f) for name, f in self.fixed if name not in self.probabilities()}

    def constrained(self, old: Self) -> Self:
        """The model after a step from ``old``, with whatever is fixed put back."""
        names = [name for name, _ in self.fixed if name in self.probabilities()]
        kept = {
            name: probabilities.kept(getattr(self, name), getattr(old, name), self._is_held(name))
            for name in names
        }
        if held := self._held_in_family:
            kept["components"] = self.family._kept(self.components, old.components, held)
        return self.replace(**kept)

    def chart(self) -> Chart:
        """Coordinates for the free parameters."""
        learnt = self._learnt_probabilities()
        parts = {name: charts.simplex(p, self._is_held(name)) for name, p in learnt.items()}
        parts["components"] = self.family._chart(self.components, self._held_in_family)

        def at(steps: dict[str, PyTree]) -> Any:
            moved = {name: part.at(steps[name]) for name, part in parts.items()}
            return self.replace(**moved, fixed=()).constrained(self).replace(fixed=self.fixed)

        return Chart({name: part.kinds for name, part in parts.items()}, at)

    def reported(self) -> Self:
        """The quantities that get standard errors."""
        return self.replace(components=self.family._reported(self.components), family=None)

    def for_columns(self, data: Any) -> Self:
        """The model with its family's columns in the order of a data frame's."""
        family = checked_family(self.family)
        return (
            self if self.columns else self.replace(family=family._in_column_order(names_of(data)))
        )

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

    def vanishing(self) -> PyTree:
        """The values that rule something out when they are 0."""
        return self.probabilities(), self.family._vanishing(self.components)

    def may_vary(self) -> bool:
        """Whether one of those may be being differentiated."""
        can_vanish = self.family._can_vanish
        return is_traced((self.probabilities(), self.components if can_vanish else ()))

    def factored(self, columns: Array) -> Factored:
        """`loss` in the form that keeps derivatives at zeros."""
        return Factored(*(a.T for a in self.family._factored(self.components, columns.T)))

    def block_rows(self, num_columns: int) -> int:
        """How many rows to take at once."""
        width = self.family.scratch(self.num_components, num_columns)
        if has_gaps(self.family):  # Short blocks, since each pays for its row with the most gaps.
            return block_rows(max(width // 4, min(width, 128)))
        # Matrix products gain more from long blocks than they lose by leaving the cache.
        return block_rows(min(width, max(128, width // 16)))

    def shifted(self, offset: Array | None, sign: int = 1) -> Self:
        """The model of data to which ``sign·offset`` is added."""
        if offset is None:
            return self
        return self.replace(components=self.family.shift(self.components, sign * offset))

    def resized(self, size: int) -> Self:
        """The model on the host, cut to ``size`` components or with spares that nothing reaches."""

        def resize(probs: np.ndarray) -> np.ndarray:
            probs = padding.extended(probs[..., :size], size, 0, -1)
            return with_spares(probs, size) if probs.ndim > 1 else probs

        model = host.fetched(self)
        probs = jax.tree.map(resize, model.probabilities())
        return model.replace(components=with_spares(model.components, size), **probs)

    def with_dtype(self, dtype: Any) -> Self:
        """The model with every leaf an array of one type."""
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self)

    def maximise(self, statistics: Statistics) -> Self:
        """The M-step."""
        raise NotImplementedError

    def _fitted_components(self, statistics: Statistics) -> PyTree:
        """The family's M-step."""
        counts, sums, _ = statistics
        return self.family._fitted(self.components, sums, counts, self._held_in_family)

    def distance(self, old: Self, statistics: Statistics) -> Array:
        """About ``KL(self‖old)`` for one row and its label: the fall that the M-step assures."""
        total = jnp.sum(statistics.counts)
        distance = self.family.distance(self.components, old.components, statistics.counts / total)
        for name, probs in self.probabilities().items():
            shares = jnp.sum(statistics.latent[name], -1) / total
            distance += jnp.sum(shares * probabilities.distance(probs, getattr(old, name)))
        return distance

    def extrapolate(self, old: Self, factor: Array) -> Self:
        """The model beyond this one, as seen from ``old``."""
        components = self.family.extrapolate(self.components, old.components, factor)
        probs = jax.tree.map(
            lambda after, before: probabilities.extrapolate(after, before, factor),
            self.probabilities(),
            old.probabilities(),
        )
        return self.replace(components=components, **probs).constrained(old)

    def is_valid(self) -> Array:
        """The device's side of `checked`."""
        sums = [inputs.is_distribution(p, -1).all() for p in self.probabilities().values()]
        return jnp.stack(sums).all()


class ModelProblem(EMProblem):
    """Fitting a `LatentModel` to data.

    Attributes:
        family: The family, prepared for this data.
        columns: The data, with its columns on the first axis.
        weights: The weight of each row. They sum to 1.
        fixed: As in `LatentModel`.
    """

    family: Any
    columns: Array
    weights: Array
    fixed: tuple = static(default=(), kw_only=True)

    most_components: ClassVar[int] = 1024
    """The most for which starts are searched for."""

    def suits_numpy(self, k: int = 1) -> bool:
        is_small = suits_numpy(self.family, len(self.columns), self.columns.size * k)
        return is_small or self.steps_suit_numpy(k)

    def steps_suit_numpy(self, k: int) -> bool:
        """Whether a fit of ``k`` components compiles nothing."""
        return False

    def takes_spares(self) -> bool:
        """Whether the model may be padded with components that no row reaches."""
        return self.family._is_built_in and not self.fixed

    def step(self, params: LatentModel) -> EMStep:
        model = self.whole(params)
        free_energy, statistics = self.expect(model)
        update = model.maximise(statistics)
        return EMStep(free_energy, self.bare(update), update.distance(model, statistics))

    def expect(self, model: Any) -> tuple[Array, Statistics]:
        """The E-step: the free energy and the statistics, per row."""
        raise NotImplementedError

    def bare(self, params: LatentModel) -> LatentModel:
        return params.replace(family=None)

    def whole(self, params: LatentModel) -> Any:
        return params.replace(family=self.family, fixed=self.fixed)

    def admissible(self, params: LatentModel) -> Any:
        model = self.whole(params)
        return model.replace(components=self.family._admissible(model.components))

    def extrapolate(self, new: LatentModel, old: LatentModel, factor: Array) -> LatentModel:
        return self.bare(self.whole(new).extrapolate(old, factor))

    def is_stationary(self) -> Any:
        return not self.fixed and self.family._is_maximum_likelihood

    def constant(self) -> Any:
        constants = self.family._constants(namespace(self.columns).moveaxis(self.columns, 0, -1))
        return (constants * self.weights).sum() if constants.ndim else constants

    def collapsed(self, params: LatentModel) -> Array | None:
        return self.family.collapsed(params.components)

    def by_shortcut(self, model: LatentModel, fn: Callable[[Any], Any]) -> Any:
        """``fn(model)``, with the family's shortcut where that is accurate and worth compiling."""
        work = self.weights.size * model.family.scratch(model.num_components, len(self.columns))
        shortcut = model.family.shortcut(model.components) if work > _LONG_PASS else None
        if shortcut is None:
            return fn(model)
        fast = model.replace(family=shortcut[1])
        return lax.cond(for_all(shortcut[0]), lambda: fn(fast), lambda: fn(model))

    def row_work(self, k: int) -> int:
        """About how many values a step computes for each row."""
        return self.family.scratch(k, len(self.columns))

    def work(self, params: LatentModel) -> int:
        k, d = params.num_components, len(self.columns)
        return self.weights.size * self.row_work(k) + self.family._parameter_size(k, d)

    def sample_size(self, k: int) -> int:
        """The number of rows that a `sample` needs."""
        raise NotImplementedError

    def sample(self, seed: Array, size: int) -> Self:
        """A problem of ``size`` rows that stands for this one."""
        raise NotImplementedError

    def starts(self, key: Array, k: int, num_starts: int, indices: Array) -> Any:
        """Stacked models to start from: those at ``indices`` among ``num_starts``."""
        raise NotImplementedError

    def resume(self, model: Any) -> Any:
        """A start for this problem, from a fit to its `sample`."""
        return model

    def draft_size(self, k: int) -> int | None:
        """The number of components in a `draft`, if starts need one."""
        return None

    def redrafted(self, key: Array, params: Any, size: int, indices: Array) -> Any:
        """Stacked starts for the `draft`, from a fit to this problem."""
        raise NotImplementedError

    def draft(self) -> Self:
        """A freer problem, whose fits show where to start this one."""
        raise NotImplementedError

    def from_drafts(
        self, key: Array, sample: Self, drafts: Any, k: int, indices: Array
    ) -> tuple[Self, Any]:
        """This problem on the rows of its draft's ``sample``, and a start from each fit to that."""
        raise NotImplementedError


def suits_numpy(family: Any, num_columns: int, num_values: int) -> bool:
    """Whether one-off work on this many values is best done on the host."""
    is_small = num_columns <= _MOST_HOST_COLUMNS and num_values <= _MOST_HOST_VALUES
    return is_small and family._suits_numpy


def padded_components(family: Any, k: int, columns: tuple[int, ...]) -> int:
    """How many components stand for ``k``, for padded rows ``(d, rows)`` or a chain's steps."""
    # Spares cost least in a mixture of a simple family on complete rows, and most in a chain.
    least = 2 if len(columns) > 2 else 8 if family._suits_numpy and not has_gaps(family) else 4
    width = math.prod(columns[1:]) * family.scratch(1, columns[0])
    size = padding.size(k, width, least=least, most=_MOST_PADDED_COMPONENTS)
    return size if family._is_built_in else k


def with_active(family: Any, k: int) -> Any:
    """The family for a padded model, of which the first ``k`` components are in use."""
    return wrapped(family).replace(num_active=np.array(k, np.int32))


def in_order(name: str, data: Any, columns: labels.Labels) -> Any:
    """A data frame, or each of a list of them, with its columns in this order."""
    if isinstance(data, (list, tuple)) and data and hasattr(data[0], "shape"):
        return [in_order(name, item, columns) for item in data] if np.ndim(data[0]) else data
    return labels.in_order(name, data, columns) if labels.columns_of(data) else data


def names_of(data: Any) -> labels.Labels:
    """The columns of a data frame, or of the first in a list."""
    is_list = isinstance(data, (list, tuple)) and data and getattr(data[0], "shape", ())
    return next(filter(None, map(labels.columns_of, data if is_list else [data])), None)


def as_probs(name: str, value: Any) -> Numbers:
    """Probabilities along the last axis. On the host, rounded ones are made to sum to 1."""
    probs = inputs.as_distribution(name, value)
    if not inputs.on_host(probs):
        return flushed(probs) if is_traced(probs) else probs
    total = probs.sum(-1, keepdims=True)
    inputs.require(f"{name}.sum(-1)", total[..., 0], lambda t: t > 0, "is not 1.")
    return probs / total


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


def in_support(family: Family, columns: Array) -> Array:
    """Whether each row is valid, with rows on the last axis."""
    return family._supports(columns).all(0)


def shows_every_column(family: Any, columns: Array, weights: Array) -> Any:
    """Whether each column has an observed cell in a row that counts."""
    return ((columns == columns) & (weights > 0)).any(1).all() if has_gaps(family) else True
