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

from fejax._base import inputs, kernels, labels, standard
from fejax._base.blocks import blocked_map, blocked_sum
from fejax._base.inputs import ArrayLike, Numbers, PyTree
from fejax._base.numerics import log_or_minus_inf, weigh
from fejax._base.platform import materialised
from fejax._base.results import per_member
from fejax._base.sharding import fits_on_any_mesh, on_any_mesh, spread_rows
from fejax._base.solver import is_traced
from fejax.core.free_energy import gibbs, min_free_energy
from fejax.core.problem import normalised
from fejax.latent import annealing
from fejax.latent._engine import fitting, loop, probabilities, search
from fejax.latent._engine.finishing import Fit
from fejax.latent._engine.fitting import FitRequest, OnlineState
from fejax.latent._engine.latent_model import (
    LatentModel,
    ModelProblem,
    Statistics,
    as_row_weights,
    centred,
    in_support,
    without_unused,
)
from fejax.latent._engine.probabilities import Factored, Paths
from fejax.latent.annealing import Annealing
from fejax.latent.families.family import Family
from fejax.latent.families.gaussian import Gaussian

__all__ = ["Annealing", "Mixture", "anneal", "fit", "init", "step"]

# The most rows × components in a sample, since each start holds such an array.
_LARGEST_SAMPLE = 2**23


class Mixture(LatentModel):
    """``p(x) = Σ_z weights[z]·p(x | z)``.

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
        return self.replace(weights=weights, components=self._fitted_components(statistics))

    @per_member
    def log_prob(self, data: ArrayLike) -> Array:
        """The log density of each row."""
        return self._of_rows(_log_prob, data, 1.0)

    @per_member
    def responsibilities(self, data: ArrayLike, temperature: ArrayLike = 1.0) -> Array:
        """The E-step, shape ``(rows, k)``; at ``T = 1``, the posterior of each row's label."""
        return self._of_rows(_responsibilities, data, temperature)

    @per_member
    def labels(self, data: ArrayLike) -> Array:
        """The E-step at ``T = 0``: each row's best component, or −1 if there is none."""
        return self._of_rows(_labels, data, 0.0)

    @per_member
    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Rows of shape ``(num_samples, columns)``, and the label of each."""
        num_samples = inputs.as_count("num_samples", num_samples)
        return _sample(self.checked(), inputs.as_key(key), num_samples)

    @property
    def sweep_shape(self) -> tuple[int, ...]:
        return np.shape(self.weights)[:-1]

    def probabilities(self) -> dict[str, Array]:
        return {"weights": self.weights}

    @property
    @per_member
    def num_parameters(self) -> Array:
        model = self.checked()
        return jnp.sum(model.weights > 0) - 1 + model.family.num_parameters(model.components)

    def checked(self, num_columns: int | None = None) -> Self:
        if np.ndim(self.weights) != 1:
            raise ValueError(
                f"weights has shape {np.shape(self.weights)}. Pass one for each component."
            )
        return super().checked(num_columns)

    def _of_rows(self, fn: Callable[..., Array], data: ArrayLike, temperature: ArrayLike) -> Array:
        data = inputs.as_columns("data", self.matched(data))
        model = self.checked(data.shape[1])
        temperature = inputs.as_scalar("temperature", temperature)
        may_vary = model.may_vary() and not model.family.is_distortion
        return _in_blocks(fn, may_vary, model, *centred(model.family, data), temperature)


class MixtureProblem(ModelProblem):
    """Independent rows: ``columns`` is ``(d, rows)``.

    Attributes:
        given: The columns with the rows of no weight still in place, if weights are traced.
    """

    given: Array | None = None

    def expect(self, model: Mixture) -> tuple[Array, Statistics]:
        def e_step(model: Mixture, columns: Array, weights: Array) -> tuple[Array, Array, Any]:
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
        size = max(2048, min(k * max(128, 4 * len(self.columns)), _LARGEST_SAMPLE // k))
        return size if len(self.weights) > 2 * size else len(self.weights)

    def sample(self, key: Array, k: int) -> Self:
        size = self.sample_size(k)
        if size == len(self.weights):
            return self
        # Half of the draws favour distant rows, so that a small, remote cluster is not missed.
        boost = 1 + standard.remoteness(self.columns.T, self.weights)
        rows = search.stratified(key, self.weights * boost, size)
        return self.replace(
            columns=self.columns[:, rows], weights=normalised(1 / boost[rows], 0)[0], given=None
        )

    def starts(self, key: Array, k: int, num_starts: int, indices: Array) -> Mixture:
        seeded = search.seeded(
            key, self.family, self.columns.T, self.weights, k, num_starts, indices
        )
        return jax.vmap(partial(self.equal_mixture, k))(seeded)

    def equal_mixture(self, k: int, components: PyTree) -> Mixture:
        """These components with equal weights."""
        return Mixture(jnp.full(k, 1 / k, self.weights.dtype), components, self.family)


@fits_on_any_mesh
def fit(
    key: Array,
    data: ArrayLike,
    num_components: int,
    temperature: ArrayLike = 1.0,
    *,
    family: Family | None = None,
    weights: ArrayLike | None = None,
    init: Mixture | None = None,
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
        init: The start, in place of ``num_starts`` starts from k-means++.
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
    request = _request("mixture.fit", data, num_components, temperature, family, weights, init)
    return fitting.fit(key, request, num_starts, max_steps, tol)


@fits_on_any_mesh
def anneal(
    key: Array,
    data: ArrayLike,
    num_components: int,
    temperatures: ArrayLike,
    *,
    family: Family | None = None,
    weights: ArrayLike | None = None,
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
    request = _request("mixture.anneal", data, num_components, 1.0, family, weights, None)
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
    init: Mixture | None = None,
    num_starts: int = 10,
) -> OnlineState:
    """The state of online EM from a first batch, with the arguments of `fit`.

    Without ``init`` the model is a rough fit to that batch, which should show every cluster.
    """
    key = inputs.as_key(key)
    request = _request("mixture.init", data, num_components, temperature, family, weights, init)
    return fitting.init(key, request, num_starts)


@fits_on_any_mesh
def step(
    state: OnlineState,
    data: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    rate: ArrayLike | None = None,
) -> OnlineState:
    """One step of online EM.

    Args:
        state: From `init` or an earlier step.
        data: A batch of rows.
        weights: How many times each row counts.
        rate: The batch's share of the running statistics. The default, ``(steps + 2)^−0.6``,
            converges; a constant follows drifting data; 1 is a step of plain EM.
    """
    data, weights = _as_rows(state.params.matched(data), weights)
    family = state.params.checked(data.shape[1]).family
    return fitting.step(state, *_problem(family, data, weights, state.temperature, None), rate)


def _as_rows(data: ArrayLike, weights: Any) -> tuple[Numbers, Any]:
    weights = labels.on_rows("weights", weights, labels.rows_of(data))
    return inputs.as_columns("data", data), weights


def _request(
    name: str, data: Any, k: int, temperature: Any, family: Any, weights: Any, init: Any
) -> FitRequest:
    data, family, columns = fitting.matched(data, family, init)
    (data, weights), k = _as_rows(data, weights), inputs.as_count("num_components", k)
    family, start = fitting.family_and_start(family, init, Mixture, k, data)
    return FitRequest(name, *_problem(family, data, weights, temperature, k), k, start, columns)


def _problem(
    family: Family, data: Numbers, weights: ArrayLike, temperature: ArrayLike, k: int | None
) -> tuple[MixtureProblem, Numbers | None]:
    """The problem, and the origin taken from the data. A later batch has no ``k``."""
    weights, unit = as_row_weights(weights, len(data))
    num_rows = np.count_nonzero(weights) if inputs.on_host(weights) else len(data)
    if k is not None and k > num_rows:
        raise ValueError(
            f"num_components = {k} is more than the {num_rows} rows that count in "
            f"data of shape {data.shape}. Fit fewer, or put one example in each row."
        )
    data, origin = centred(family, data, weights)
    temperature = inputs.as_scalar("temperature", temperature)
    settings = k is not None, is_traced(weights)
    return _prepared(family, data, weights, unit, temperature, *settings), origin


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
    dtype = inputs.float_dtype(data)
    columns, temperature = data.T.astype(dtype), jnp.asarray(temperature, dtype)
    weights = jnp.ones(len(data), dtype) if given is None else given.astype(dtype)
    total = jnp.asarray(len(data) if given is None else weights.sum() * unit, dtype)
    # XLA would spend seconds folding sums of constants.
    columns, weights = materialised((columns, spread_rows(weights, data)))
    weights, has_weights = normalised(weights, 0)
    is_valid = jnp.all(in_support(family, columns) | (weights == 0)) & has_weights[0]
    kept = columns if may_vary else None
    columns = columns if given is None else without_unused(columns, weights)
    family = family.prepare(columns.T, weights) if is_first else family
    family = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), family)
    return MixtureProblem(
        temperature, total, is_valid & (temperature >= 0), family, columns, weights, kept
    )


@partial(kernels.jit, static_argnames=("fn", "may_vary"))
@on_any_mesh
def _in_blocks(
    fn: Callable[..., Array], may_vary: bool, model: Mixture, data: Array, origin: Any, t: Array
) -> Array:
    """``fn`` of each block of rows, at the temperature ``t``."""
    dtype = inputs.float_dtype(data, model.weights)
    # XLA would spend seconds folding constant data, and in JAX 0.7 folds its check wrongly.
    data, model = materialised(data), model.with_dtype(dtype).shifted(origin, -1)

    def block(columns: Array) -> Array:
        def restore(value: Array, part: int) -> Array:
            change, args = partial(_through_zeros, part), (model, columns, t)
            return (
                probabilities.restored(value, change, model.vanishing(), *args)
                if may_vary
                else value
            )

        loss, prior = model.joint_loss(columns)
        loss *= inputs.nan_unless(in_support(model.family, columns) & model.is_valid(), dtype)[None]
        return fn(loss, t, prior, model.family.constant(len(columns)), restore)

    return blocked_map(block, data.T.astype(dtype), model.block_rows(data.shape[1])).T


def _log_prob(loss: Array, _: Array, prior: Any, constant: Any, restore: Callable) -> Array:
    return restore(-min_free_energy(loss, 1.0, prior, axis=0) - constant, 0)


def _responsibilities(loss: Array, t: Array, prior: Any, _: Any, restore: Callable) -> Array:
    return restore(gibbs(loss, t, prior, axis=0), 1)


def _labels(loss: Array, t: Array, prior: Any, *_: Any) -> Array:
    q = gibbs(loss, t, prior, axis=0)
    return jnp.where(q.max(0) > 0, q.argmax(0), -1)


def _through_zeros(part: int, model: Mixture, columns: Array, temperature: Array) -> Array:
    """What zeros add to the log density (part 0) or to ``q`` (1): a row is a chain of one step."""
    joint = model.factored(columns).times(Factored.of(model.weights[:, None]))
    edges = Factored(*(a[None] for a in joint)).tempered(temperature.astype(columns.dtype))
    return Paths.start(columns[:1]).extended(edges).changes()[part]


@partial(kernels.jit, static_argnames="num_samples")
def _sample(model: Mixture, key: Array, num_samples: int) -> tuple[Array, Array]:
    label_key, data_key = jax.random.split(key)
    labels = jax.random.choice(label_key, model.num_components, (num_samples,), p=model.weights)
    return model.family.sample(data_key, model.components, labels), labels
