"""Mixtures of any family, fitted by EM at any temperature.

With the loss ``L = −log weights[z] − log p(x | z)``, each row's E-step is ``q = gibbs(L, T)``, and
the M-step minimises ``Σ_rows E_q[L]``. Both lower ``Σ_rows E_q[L] − T·H(q)`` (Neal and Hinton,
1998). A step is ``model.maximise`` of the statistics from ``problem.expect(model)``.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fejax._base import host, inputs, kernels, labels, padding
from fejax._base.blocks import blocked_map, blocked_sum
from fejax._base.inputs import ArrayLike, PyTree
from fejax._base.numerics import is_traced, log_or_minus_inf, namespace, weigh
from fejax._base.platform import materialised, on_cpu
from fejax._base.results import per_member
from fejax._base.sharding import fits_on_any_mesh, is_spread, spread_rows
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.problem import normalised
from fejax.latent import annealing
from fejax.latent._engine import (
    fitting,
    in_numpy,
    loop,
    observed_information,
    partly_known,
    probabilities,
    reading,
    row_queries,
    seeding,
    selection,
)
from fejax.latent._engine.finishing import Fit
from fejax.latent._engine.fitting import FitRequest, OnlineState
from fejax.latent._engine.latent_model import (
    LatentModel,
    ModelProblem,
    Statistics,
    as_row_weights,
    in_support,
    names_of,
    padded_components,
    shows_every_column,
    suits_numpy,
)
from fejax.latent._engine.reading import Known, Table
from fejax.latent._engine.selection import Selection
from fejax.latent.annealing import Annealing
from fejax.latent.families.family import Family
from fejax.latent.families.gaussian import Gaussian
from fejax.latent.families.hooks import without_unused

__all__ = ["Annealing", "Mixture", "anneal", "fit", "init", "select", "step"]

# The most rows × components in a sample, since each start holds such an array.
_LARGEST_SAMPLE = 2**23


class Mixture(LatentModel):
    """``p(x) = Σ_z weights[z]·p(x | z)``.

    Methods that take ``data`` take ``mask``, ``covariates`` and ``labels`` as `fit` does.

    Attributes:
        weights: Probabilities, shape ``(k,)``.
        components: The family's parameters.
        family: A `Family`.

    Example:
        >>> model = Mixture([0.5, 0.5], Gaussian().components([-1.0, 1.0]))
        >>> print(model.responsibilities([0.0, 1.0]))
        [[0.5    0.5   ]
         [0.1192 0.8808]]
    """

    weights: Any
    components: Any
    family: Any = dataclasses.field(default=Gaussian())

    def joint_loss(self, columns: Array) -> tuple[Array, Array | None]:
        """The E-step's loss ``−log p(x, z)``, shape ``(k, rows)``, and its prior."""
        if self.family.is_distortion:
            return self.loss(columns), self.weights
        return self.loss(columns) - log_or_minus_inf(self.weights)[:, None], None

    def maximise(self, statistics: Statistics) -> Self:
        """The M-step: weights in proportion to the counts, and the family's own for the rest."""
        weights = probabilities.maximise(statistics.counts, self.weights)
        components = self._fitted_components(statistics)
        return self.replace(weights=weights, components=components).constrained(self)

    @per_member
    def log_prob(self, data: ArrayLike, **known: Any) -> Array:
        """The log density of each row's observed cells."""
        return self._of_rows(row_queries.log_prob, data, 1.0, known)

    @per_member
    def responsibilities(
        self, data: ArrayLike, temperature: ArrayLike = 1.0, **known: Any
    ) -> Array:
        """The E-step, shape ``(rows, k)``; at ``T = 1``, the posterior of each row's label."""
        return self._of_rows(row_queries.responsibilities, data, temperature, known)

    @per_member
    def labels(self, data: ArrayLike, **known: Any) -> Array:
        """The E-step at ``T = 0``: each row's best component, or −1 if there is none."""
        return self._of_rows(row_queries.best_labels, data, 0.0, known)

    @per_member
    def impute(self, data: ArrayLike, mask: Any = None, **known: Any) -> Any:
        """The data, in its own form, with each missing cell's mean given the rest of its row.

        A category is filled with the most probable. Without ``mask``, NaN marks what is missing.

        Example:
            >>> model = Mixture([1.0], Gaussian().components([[0, 0]], [[[1, 0.5], [0.5, 1]]]))
            >>> print(model.impute([[2.0, np.nan]]))
            [[2. 1.]]
        """
        ordered = self.matched(data)
        known["mask"] = reading.observed_in(ordered) if mask is None else mask
        model, sheet, table = self._read(ordered, Known(**known), "impute")
        shares = self.responsibilities(ordered, **known)
        means = row_queries.imputed(model, table.values, table.origin, shares)
        return reading.like(data, sheet.filled(table, means), names_of(ordered))

    @per_member
    def sample(self, key: Array, num_samples: int, *, covariates: Any = None) -> tuple[Any, Array]:
        """Rows of shape ``(num_samples, columns)``, and the label of each."""
        num_samples, model = inputs.as_count("num_samples", num_samples), self.checked()
        covariates = reading.as_covariates(covariates, num_samples, model.family)
        rows, labels = row_queries.sample(model, inputs.as_key(key), num_samples, covariates)
        return reading.decoded(model.family, rows), labels

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.weights)[:-1]

    def probabilities(self) -> dict[str, Array]:
        return {"weights": self.weights}

    def checked(self, num_columns: int | None = None) -> Self:
        if np.ndim(self.weights) != 1:
            raise ValueError(
                f"weights has shape {np.shape(self.weights)}. Pass one for each component."
            )
        return super().checked(num_columns)

    def _read(
        self, data: Any, known: Known, purpose: str, weights: Any = None
    ) -> tuple[Self, reading.Sheet, Table]:
        """The checked model, and data for it whose columns are already `matched`."""
        model = self.for_columns(data)
        sheet = reading.sheet_of_rows(data, known, model.family, weights)
        model = model.checked(sheet.cells.shape[1])
        table = sheet.read(model.family, model.num_components, self.classes, purpose=purpose)
        return model.replace(family=table.family), sheet, table

    def _of_rows(self, fn: Callable[..., Array], data: Any, temperature: Any, known: dict) -> Array:
        model, _, table = self._read(self.matched(data), Known(**known), "query")
        temperature = inputs.as_scalar("temperature", temperature)
        may_vary = model.may_vary() and not model.family.is_distortion
        size = padding.rows_for(*table.values.shape, table.values, model, temperature)
        if not size:
            return row_queries.in_blocks(
                fn, may_vary, model, table.values, table.origin, temperature
            )
        (rows, d), k = table.values.shape, model.num_components
        slots = padded_components(model.family, k, (d, size))
        padded = model.resized(slots) if slots > k else model, padding.extended(table.values, size)
        answer = row_queries.in_blocks(fn, False, *padded, table.origin, temperature)
        return row_queries.trimmed(answer, rows, k)


class MixtureProblem(ModelProblem):
    """Independent rows: ``columns`` is ``(d, rows)``.

    Attributes:
        given: The columns with the rows of no weight still in place, if weights are traced.
    """

    given: Array | None = None

    def expect(self, model: Mixture) -> tuple[Array, Statistics]:
        def e_step(model: Mixture, columns: Array, weights: Array) -> tuple[Array, Array, Any]:
            model = model.replace(family=model.family._for_block(model.components, columns.T, None))
            loss, prior = model.joint_loss(columns)
            q = gibbs(loss, self.temperature, prior, axis=0)
            free_energy, shares = loop.minimum_at(q, loss, self.temperature, prior), q * weights
            statistics = model.family.statistics(model.components, columns.T, shares.T)
            return weigh(weights, free_energy).sum(), shares.sum(1), statistics

        free_energy, counts, statistics = self.by_shortcut(model, partial(self._sum, e_step))
        return free_energy, Statistics(counts, statistics, {"weights": counts})

    def free_energy(self, params: Mixture, temperature: Any) -> Array:
        def block(model: Mixture, columns: Array, weights: Array) -> Array:
            loss, prior = model.joint_loss(columns)
            return weigh(weights, min_free_energy(loss, temperature, prior, axis=0)).sum()

        return self._sum(block, self.whole(params))

    def _sum(self, block: Callable[..., Any], model: Mixture) -> Any:
        rows = model.block_rows(len(self.columns))
        return blocked_sum(partial(block, model), self.columns, self.weights, rows=rows, axis=-1)

    def packed(self, params: Mixture) -> Self:
        # A block costs what its row with the most gaps does, so like goes with like.
        rows = self.whole(params).block_rows(len(self.columns))
        is_long = len(self.weights) > rows and on_cpu() and not is_spread(self.columns)
        if not (is_long and partly_known.has_gaps(self.family)):
            return self
        order = jnp.argsort(jnp.isnan(self.columns).sum(0, jnp.int16))
        return self.replace(columns=self.columns[:, order], weights=self.weights[order])

    def steps_suit_numpy(self, k: int) -> bool:
        is_own = isinstance(self.columns, np.ndarray) and self.columns.dtype == np.float32
        is_plain = is_own and not self.fixed and self.is_valid and 0 < self.temperature < np.inf
        return bool(is_plain) and in_numpy.suits(self.family, self.columns.T.shape, k)

    def stacked(self, params: Mixture) -> loop.EMProblem | None:
        k = params.num_components
        is_suited = self.steps_suit_numpy(k)
        return in_numpy.StackedProblem.of(host.fetched(self), k) if is_suited else None

    def differentiable(self, params: Mixture) -> Self:
        if self.given is None:
            return self
        model = lax.stop_gradient(self.whole(params))

        def is_usable(columns: Array) -> Array:
            is_near = jnp.abs(model.loss(columns).min(0)) < jnp.finfo(columns.dtype).max ** 0.5
            return in_support(self.family, columns) & is_near

        rows = model.block_rows(len(self.columns))
        is_kept = blocked_map(is_usable, lax.stop_gradient(self.given), rows)
        return self.replace(columns=jnp.where(is_kept[None], self.given, self.columns), given=None)

    def sample_size(self, k: int) -> int:
        return max(2048, min(k * max(128, 4 * len(self.columns)), _LARGEST_SAMPLE // k))

    def sample(self, seed: Array, size: int) -> Self:
        # Half of the draws favour distant rows, so that a small, remote cluster is not missed.
        boost = 1 + self.family._remoteness(self.columns.T, self.weights)
        rows = seeding.stratified(seed, self.weights * boost, size)
        weights = 1 / boost[rows]
        return self.replace(
            columns=self.columns.take(rows, 1), weights=weights / weights.sum(), given=None
        )

    def starts(self, key: Array, k: int, num_starts: int, indices: Array) -> Mixture:
        seeded = seeding.seeded(key, self.family, self.columns, self.weights, k, indices)
        return host.each(lambda components: self.bare(self.equal_mixture(k, components)), seeded)

    def equal_mixture(self, k: int, components: PyTree) -> Mixture:
        """These components with equal weights."""
        return Mixture(
            partly_known.evenly(self.family, k, self.weights.dtype), components, self.family
        )


@fits_on_any_mesh
def fit(
    key: Array,
    data: ArrayLike,
    num_components: int,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    weights: ArrayLike | None = None,
    mask: Any = None,
    covariates: Any = None,
    labels: Any = None,
    init: Mixture | None = None,
    fixed: Any = (),
    num_starts: int = 10,
    max_steps: int = 1000,
    tol: ArrayLike = 1e-9,
) -> Fit:
    """Minimise ``Σ_rows min_q E_q[−log p(x, z)] − T·H(q)`` over a `Mixture`, by EM.

    Args:
        key: A PRNG key, for the starts.
        data: Shape ``(rows, columns)``, or ``(rows,)`` for one column.
        num_components: ``k``.
        temperature: 1 is EM, 0 is hard EM, and higher ones merge components.
        family: The kind of component. The default is that of ``init``, or else `Gaussian()`.
        weights: How many times each row counts.
        mask: True for each observed cell, or row. The others may hold anything.
        covariates: Shape ``(rows, covariates)``, for `Regression`, which is then the default.
        labels: Each row's component where it is known, and else −1 or NaN; or names.
        init: The start, in place of ``num_starts`` starts from k-means++.
        fixed: The names of what keeps its value in ``init``: "weights", "components", or parts of
            them such as "means". A dict gives each name a flag for each component.
        num_starts: How many starts to run side by side. On large data they are compared on a
            sample, and only the best goes on to all the rows.
        max_steps: The step limit.
        tol: The fit ends when a step moves the model by less than this, in nats per row. With 0
            it takes exactly ``max_steps`` steps of plain EM.

    Example:
        >>> import jax
        >>> result = fit(jax.random.key(0), [0.0, 0.5, 1.0, 9.0, 10.0, 11.0], 2)
        >>> print(result.params.components.means[:, 0].sort())
        [ 0.5 10. ]
    """
    key = inputs.as_key(key)
    given = data, weights, Known(mask, covariates, labels)
    request = _request("mixture.fit", given, num_components, temperature, family, init, fixed)
    return fitting.fit(key, request, num_starts, max_steps, tol)


@fits_on_any_mesh
def select(
    key: Array,
    data: ArrayLike,
    candidates: Any,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    weights: ArrayLike | None = None,
    mask: Any = None,
    covariates: Any = None,
    labels: Any = None,
    num_starts: int = 10,
    max_steps: int = 1000,
    tol: ArrayLike = 1e-9,
) -> Selection:
    """`fit` each number of components in ``candidates``, sharing any kernel, and compare by BIC.

    Example:
        >>> data = np.random.default_rng(0).normal(size=300) + np.repeat([0, 8], 150)
        >>> select(jax.random.key(0), data, range(1, 4)).best.params.num_components
        2
    """
    key, sizes = inputs.as_key(key), selection.as_candidates(candidates)
    given = data, weights, Known(mask, covariates, labels)
    request = _request("mixture.select", given, max(sizes), temperature, family)
    return selection.select(key, request, sizes, num_starts, max_steps, tol)


@fits_on_any_mesh
def anneal(
    key: Array,
    data: ArrayLike,
    num_components: int,
    temperatures: ArrayLike,
    *,
    family: Family | None = None,
    weights: ArrayLike | None = None,
    mask: Any = None,
    covariates: Any = None,
    labels: Any = None,
    max_steps: int = 1000,
    tol: ArrayLike = 1e-9,
) -> Annealing:
    """Fit a mixture at each of ``temperatures`` in turn, starting with its components merged.

    The other arguments are those of `fit`; ``max_steps`` holds for each temperature.

    Example:
        >>> from fejax.latent import Gaussian
        >>> data, family = [-2.0, -2.0, 2.0, 2.0], Gaussian("fixed")  # They split below T = 4.
        >>> result = anneal(jax.random.key(0), data, 2, [5.0, 3.0, 0.0], family=family)
        >>> print(abs(result.path.params.components.means[:, 0, 0]).round(2))
        [0.   1.55 2.  ]
    """
    key = inputs.as_key(key)
    given = data, weights, Known(mask, covariates, labels)
    request = _request("mixture.anneal", given, num_components, 1.0, family)
    return annealing.anneal(key, request, temperatures, max_steps, tol)


@fits_on_any_mesh
def init(
    key: Array,
    data: ArrayLike,
    num_components: int,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    weights: ArrayLike | None = None,
    mask: Any = None,
    covariates: Any = None,
    labels: Any = None,
    init: Mixture | None = None,
    fixed: Any = (),
    num_starts: int = 10,
) -> OnlineState:
    """The state of online EM from a first batch, with the arguments of `fit`.

    Without ``init`` the model is a rough fit to that batch, which should show every cluster.
    """
    key = inputs.as_key(key)
    given = data, weights, Known(mask, covariates, labels)
    request = _request("mixture.init", given, num_components, temperature, family, init, fixed)
    return fitting.init(key, request, num_starts)


@fits_on_any_mesh
def step(
    state: OnlineState,
    data: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mask: Any = None,
    covariates: Any = None,
    labels: Any = None,
    rate: ArrayLike | None = None,
) -> OnlineState:
    """One step of online EM.

    Args:
        state: From `init` or an earlier step.
        data: A batch of rows.
        weights: How many times each row counts.
        mask: As in `fit`.
        covariates: Likewise.
        labels: Likewise.
        rate: The batch's share of the running statistics. The default, ``(steps + 2)^−0.6``,
            converges; a constant follows drifting data; 1 is a step of plain EM.
    """
    known = {"mask": mask, "covariates": covariates, "labels": labels}
    problem, origin = _batch(state.params, data, weights, state.temperature, **known)
    return fitting.step(state, problem, origin, rate)


@observed_information.problem_for.register
def _batch(
    model: Mixture, data: Any, weights: Any = None, temperature: Any = 1.0, **known: Any
) -> tuple[MixtureProblem, Any]:
    """The problem of further rows for a model, and the origin taken from them."""
    data = model.matched(data)
    weights = labels.on_rows("weights", weights, labels.rows_of(data))
    *_, table = model._read(data, Known(**known), "step", weights)
    return _problem(table, weights, temperature, None)[0], table.origin


def _request(
    name: str,
    given: tuple,
    k: int,
    temperature: Any,
    family: Any,
    init: Any = None,
    fixed: Any = (),
) -> FitRequest:
    (data, weights, known), k = given, inputs.as_count("num_components", k)
    data, family = fitting.matched(data, family, init, known.covariates)
    weights = labels.on_rows("weights", weights, labels.rows_of(data))
    sheet = reading.sheet_of_rows(data, known, family, weights)
    start = fitting.checked_start(init, Mixture, family, k, sheet.cells.shape[1])
    table = sheet.read(family, k, purpose="fit")
    fixed = fitting.as_fixed(fixed, family, k, ("weights",), lambda _: init is not None)
    problem, is_padded = _problem(table, weights, temperature, k)
    names, sizes = (names_of(data), table.classes), (len(table.values), is_padded)
    return FitRequest(name, problem.replace(fixed=fixed), table.origin, k, start, *names, *sizes)


def _problem(
    table: Table, weights: Any, temperature: Any, k: int | None
) -> tuple[MixtureProblem, bool]:
    """The problem, and whether it is padded. A later batch has no ``k``."""
    data, counts, may_vary = table.values, table.counts, is_traced(weights)
    weights, unit = as_row_weights(weights, len(data))
    if counts is not None and not (isinstance(counts, np.ndarray) and counts.all()):
        weights = counts * (1.0 if weights is None else weights)
    is_checked = weights is None or inputs.on_host(weights)
    num_rows = np.count_nonzero(weights) if inputs.on_host(weights) else len(data)
    if k is not None and k > num_rows:
        raise ValueError(
            f"num_components = {k} is more than the {num_rows} rows that count in "
            f"data of shape {data.shape}. Fit fewer, or put one example in each row."
        )
    temperature = inputs.as_scalar("temperature", temperature)
    size, family = padding.rows_for(*data.shape, data, weights), table.family
    if size:
        data = padding.extended(data, size)
        weights = padding.extended(
            np.ones(len(table.values)) if weights is None else weights, size, 0
        )
    is_small = bool(size) and suits_numpy(family, data.shape[1], data.size)
    is_at_hand = bool(size) or (inputs.on_host(data) and on_cpu())
    has_numpy_steps = k is not None and is_at_hand and in_numpy.suits(family, data.shape, k)
    # Weights from a device have not been checked.
    is_cheap = k is not None and is_checked and (is_small or has_numpy_steps)
    args = family, data, weights, unit, temperature, k is not None, may_vary
    return host.run(_prepared, is_cheap, *args), bool(size)


@partial(kernels.jit, static_argnames=("is_first", "may_vary"))
def _prepared(
    family: Family,
    data: Array,
    given: Any,
    unit: float,
    temperature: Array,
    is_first: bool,
    may_vary: bool,
) -> MixtureProblem:
    xp, dtype = namespace(data), inputs.float_dtype(data)
    columns, temperature = xp.asarray(data.T.copy(), dtype), xp.asarray(temperature, dtype)
    weights = xp.ones(len(data), dtype) if given is None else given.astype(dtype)
    total = xp.asarray(len(data) if given is None else weights.sum() * unit, dtype)
    if xp is np:
        weights, is_valid = weights / weights.sum(), xp.asarray(True)
    else:
        # XLA would spend seconds folding sums of constants.
        columns, weights = materialised((columns, spread_rows(weights, data)))
        weights, (is_valid,) = normalised(weights, 0)
    is_valid = is_valid & xp.all(in_support(family, columns) | (weights == 0))
    kept = columns if may_vary else None
    is_valid &= not is_first or shows_every_column(family, columns, weights)
    if given is not None:
        columns = without_unused(columns, weights, partly_known.has_gaps(family))
    family = family.prepare(columns.T, weights) if is_first else family
    family = jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), family)
    return MixtureProblem(
        temperature, total, is_valid & (temperature >= 0), family, columns, weights, kept
    )
