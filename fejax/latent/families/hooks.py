"""What EM asks of a family beyond its density, with defaults that suit a user's own."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import standard
from fejax._base.inputs import Numbers, PyTree
from fejax._base.labels import Labels
from fejax._base.numerics import namespace, positive_or_one, without_gradient
from fejax._base.records import Record
from fejax._base.sharding import heaviest_row
from fejax.latent._engine import charts
from fejax.latent._engine.charts import Chart, Held
from fejax.latent._engine.probabilities import LEAST_COUNT, Factored


class FamilyHooks(Record):
    """What the built-in families add for speed, accuracy and input checks. No family needs them."""

    has_location: ClassVar[bool] = False
    """Whether `shift` is implemented, so that float64 data can be centred before it is cut."""

    if TYPE_CHECKING:
        has_marginals: ClassVar[bool]

        def log_prob(self, params: PyTree, data: Array) -> Array: ...

        def statistics(self, params: PyTree, data: Array, responsibilities: Array) -> PyTree: ...

        def maximise(self, params: PyTree, statistics: PyTree, counts: Array) -> PyTree: ...

        def sample(self, key: Array, params: PyTree, labels: Array) -> Array: ...

        def num_parameters(self, params: PyTree) -> int: ...

        def is_valid(self, data: Numbers) -> Any: ...

    def loss(self, params: PyTree, data: Array, observed: Array | None = None) -> Array:
        """``−log_prob`` less `constant`."""
        return -self.log_prob(params, data, *_if_any(observed))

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

    @property
    def _is_built_in(self) -> bool:
        """Whether it is known to hold components on axis 0, and to be unmoved by empty ones."""
        return type(self).__module__.startswith("fejax.")

    @property
    def _suits_numpy(self) -> bool:
        """Whether all that comes before and after the steps of a fit can run in NumPy."""
        return False

    @property
    def _starts_at_random(self) -> bool:
        """For a family that `_suits_numpy`: whether `init` reads its key."""
        return False

    def _start_key(self, key: Array, index: Any, data: Array) -> Array:
        """A key for `init`. On the host a new one would compile, so it is made only if needed."""
        is_needed = namespace(data) is jnp or self._starts_at_random
        return jax.random.fold_in(key, index) if is_needed else key

    @property
    def _can_vanish(self) -> bool:
        """Whether there are any `_vanishing` values."""
        return False

    def _vanishing(self, params: PyTree) -> Array | None:
        """Values that rule some rows out when they are 0, if there are any."""
        return None

    def _factored(self, params: PyTree, data: Array, observed: Array | None = None) -> Factored:
        """`loss` with those zeros as factors, which keeps their derivatives."""
        loss = self._marginal_loss(params, data, observed)
        return Factored(loss, jnp.ones_like(loss))

    def _supports(self, columns: Numbers) -> Any:
        """Whether each cell is valid, with columns on the first axis."""
        return (abs(columns) < np.inf) & self.is_valid(columns)

    def _family_of(self, column: int) -> Any:
        """The family that describes a column."""
        return self

    def _located(self, num_columns: int) -> np.ndarray:
        """The columns that `shift` can move."""
        return np.full(num_columns, self.has_location)

    def _remoteness(self, data: Array, weights: Array) -> Array:
        """How much a sample should favour each row; 1 on average."""
        return standard.remoteness(data, weights)

    def _admissible(self, params: PyTree) -> PyTree:
        """A start in the form that the M-step keeps."""
        return params

    # Missing cells. `observed` is None for complete data, and else `data` has 0 in its gaps.

    def _marginal_loss(self, params: PyTree, data: Array, observed: Array | None) -> Array:
        """The `loss` of the observed cells. Without marginals, a row shows all of them or none."""
        if observed is None or self.has_marginals:
            return self.loss(params, data, *_if_any(observed))
        is_whole = observed.all(1, keepdims=True)
        loss = self.loss(params, without_unused(data.T, is_whole[:, 0]).T)
        return jnp.where(is_whole, loss, jnp.where(observed.any(1, keepdims=True), jnp.nan, 0))

    def _marginal_statistics(
        self, params: PyTree, data: Array, shares: Array, observed: Array | None
    ) -> PyTree:
        """The `statistics`, expected over the gaps."""
        if observed is None or self.has_marginals:
            return self.statistics(params, data, shares, *_if_any(observed))
        sums = self.statistics(params, without_unused(data.T, observed.all(1)).T, shares)
        return jax.tree.map(lambda leaf: jnp.where(observed.any(), leaf, 0), sums)

    def _for_block(self, params: PyTree, data: Array, observed: Array | None) -> Self:
        """The family with what `loss` and `statistics` of this one block would both compute."""
        return self

    def _constants(self, data: Array, observed: Array | None = None) -> Array:
        """The `constant` of each row, or of all of them."""
        constant = namespace(data).asarray(self.constant(data.shape[-1]), data.dtype)
        return constant if observed is None else constant * observed.any(-1)

    def _scratch_with_gaps(self, num_components: int, num_columns: int) -> int:
        """The `scratch` of a row with missing cells."""
        return self.scratch(num_components, num_columns)

    def _require_marginals(self, observed: Any) -> None:
        """Refuse a mask on the host that cuts rows in a way that the family cannot follow."""
        is_readable = isinstance(observed, np.ndarray)
        if is_readable and not self.has_marginals and (observed.any(-1) != observed.all(-1)).any():
            raise ValueError(
                f"mask hides parts of rows, and {type(self).__name__} scores only whole ones. Give "
                "each column a family with `Columns`, or see `Family.has_marginals`."
            )

    # Names and covariates.

    def _with_categories(self, cells: Any, is_used: Any, declared: list) -> Self:
        """The family with the categories in ``cells``; pandas may have ``declared`` a column's."""
        return self

    def _categories(self, num_columns: int) -> list:
        """For each column, what the codes 0, 1, ... stand for, or None if they are no codes."""
        return [None] * num_columns

    def _with_covariates(self, count: int, names: Labels) -> Self:
        """The family for rows that end in ``count`` covariates."""
        if count:
            raise ValueError(
                f"{type(self).__name__} takes no covariates. Pass `family=Regression()`, or put "
                "one in `Columns`."
            )
        return self

    def _covariate_names(self) -> Labels:
        """The columns of the covariates that it was fitted to."""
        return None

    def _sample_given(self, key: Array, params: PyTree, labels: Array, covariates: Array) -> Array:
        """`sample`, with a row of covariates for each label."""
        return self.sample(key, params, labels)

    # Parameters that are held fixed, and those that are free.

    def _parameter_names(self) -> dict[Any, tuple[str, ...]]:
        """What can be held by name, besides whole components, and the fields that each covers."""
        return {}

    def _fitted(self, params: PyTree, statistics: PyTree, counts: Array, held: Held) -> PyTree:
        """The M-step. A component that no row visits keeps its parameters."""
        xp, new = namespace(counts), self._maximise_holding(params, statistics, counts, held)

        def kept(after: Array, before: Array) -> Array:
            is_empty = (counts < LEAST_COUNT).reshape(-1, *[1] * (np.ndim(after) - 1))
            is_empty = is_empty if self._is_built_in else is_empty.any()
            return xp.where(is_empty & ~xp.isfinite(after), before, after)

        new = jax.tree.map(kept, new, params)
        return self._kept(new, params, held) if held else new

    def _maximise_holding(
        self, params: PyTree, statistics: PyTree, counts: Array, held: Held
    ) -> PyTree:
        """An M-step that is right for the parameters that are not held."""
        return self.maximise(params, statistics, counts)

    def _kept(self, new: PyTree, old: PyTree, held: Held) -> PyTree:
        """``new``, with the old value of whatever is held."""
        flags = charts.flags(held)
        return jax.tree.map(lambda a, b: jnp.where(charts.along(flags, a), b, a), new, old)

    def _num_free(self, params: PyTree, held: Held) -> Any:
        """`num_parameters`, less those that are held."""
        is_free = ~charts.flags(held)
        return self.num_parameters(params) * is_free.sum() // is_free.size if is_free.any() else 0

    def _chart(self, params: PyTree, held: Held) -> Chart:
        """Coordinates for standard errors. By default every value is free, which they check."""

        def moved(leaf: Array, step: Array) -> Array:
            return leaf + step * positive_or_one(jnp.abs(leaf).max())

        kinds = jax.tree.map(lambda leaf: charts.kinds(charts.flags(held), leaf), params)
        return Chart(kinds, lambda steps: jax.tree.map(moved, params, steps))

    def _reported(self, params: PyTree) -> PyTree:
        """The quantities that get standard errors."""
        return params


def without_unused(columns: Array, weights: Array, has_gaps: bool = False) -> Array:
    """The data with rows of no weight replaced by one that has some, since 0 × NaN is NaN."""
    xp = namespace(columns, weights)
    stand_in = without_gradient(heaviest_row(columns.T, weights)[:, None])
    is_usable = ~xp.isinf(stand_in) if has_gaps else xp.isfinite(stand_in)
    return xp.where(weights > 0, columns, xp.where(is_usable, stand_in, 0))


def _if_any(observed: Array | None) -> tuple:
    return () if observed is None else (observed,)
