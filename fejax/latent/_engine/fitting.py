"""The ``fit``, ``init`` and ``step`` of mixtures and hidden Markov models, once posed.

The last two are online EM (Cappé and Moulines, 2009): the M-step is taken on a running average of
the batches' statistics.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host, inputs, kernels
from fejax._base.inputs import ArrayLike
from fejax._base.labels import Labels
from fejax._base.numerics import is_traced
from fejax._base.results import Result
from fejax._base.solver import Status, has_answer, report
from fejax.latent._engine import partly_known, probabilities, search
from fejax.latent._engine.finishing import Fit, nan_unless
from fejax.latent._engine.latent_model import (
    LatentModel,
    ModelProblem,
    Statistics,
    names_of,
    padded_components,
    with_active,
)
from fejax.latent.families.family import Family, checked_family
from fejax.latent.families.gaussian import Gaussian
from fejax.latent.families.regression import Regression

# Rates fall as this power of the step. Any in (½, 1] converges, and lower ones forget faster.
_DECAY = 0.6


class CollapseWarning(UserWarning):
    """A component has no spread in some direction, so its density is set by a floor."""


class OnlineState(Result):
    """The state of online EM.

    Attributes:
        params: The model so far.
        statistics: The running average.
        temperature: ``T``. Replace it between steps to anneal.
        free_energy: The last batch's free energy per row, before the model learnt from it.
        num_steps: The number of batches since the first.
    """

    params: Any
    statistics: Statistics
    temperature: Array
    free_energy: Array
    num_steps: Array


class FitRequest(NamedTuple):
    """A call's arguments, checked.

    Attributes:
        name: The function that was called, for messages.
        problem: The data, less ``origin``, with the family and the temperature.
        origin: What was taken from float64 data before it was cut to float32, or None.
        k: The number of components.
        start: The user's model to start from, or None.
        columns: The names of the data's columns.
        classes: The names of its labels.
        num_rows: The problem's rows, before any padding.
        is_padded: Whether the data is small and the call direct, so that one kernel should serve.
    """

    name: str
    problem: ModelProblem
    origin: Any
    k: int
    start: Any
    columns: Labels
    classes: Labels
    num_rows: int
    is_padded: bool


def fit(key: Array, request: FitRequest, num_starts: int, max_steps: int, tol: ArrayLike) -> Fit:
    """EM to convergence."""
    return reported(request, searched(key, request, num_starts, max_steps, tol))


def searched(
    key: Array, request: FitRequest, num_starts: int, max_steps: int, tol: Any, least: int = 0
) -> Fit:
    """The fit, whose arrays may be on the host. It is padded to at ``least`` so many components."""
    name, problem, origin, k, start, *_ = request
    num_starts = inputs.as_count("num_starts", num_starts)
    max_steps, tol = inputs.as_count("max_steps", max_steps, 0), inputs.as_scalar("tol", tol)
    family, slots = problem.family, k
    is_direct = not is_traced((key, problem, start, tol))
    shares_kernel = is_direct and (least or request.is_padded) and not problem.steps_suit_numpy(k)
    if has_spares := shares_kernel and problem.takes_spares():
        slots = max(k, least)
        if request.is_padded:
            slots = padded_components(family, slots, problem.columns.shape)
        problem = problem.replace(family=with_active(family, k))
    if start is None:
        sizes = search.Search(request.num_rows, k, slots, num_starts, max_steps)
        fit = search.from_best(name, key, problem, origin, sizes, tol)
    else:
        start = start.resized(slots) if has_spares else start
        fit = search.from_start(name, problem, start, origin, max_steps, tol)
    if not has_spares:
        return fit
    fit = host.fetched(fit)
    collapsed = None if fit.collapsed is None else fit.collapsed[:k]
    return fit.replace(params=fit.params.resized(k).replace(family=family), collapsed=collapsed)


def init(key: Array, request: FitRequest, num_starts: int) -> OnlineState:
    """The state after the first batch, which starts the average and, if need be, the model."""
    _, problem, origin, _, start, *_ = request
    steps = search.SCREENING_STEPS if start is None else 0
    rough = searched(key, request, num_starts, steps, search.SCREENING_TOL)
    # The start is not meant to have converged.
    _report(request, rough.replace(status=rough.status * ~has_answer(rough.status)))
    params = rough.params if start is None else _as_given(start, problem, rough.status)
    return named(request, _first_state(problem, params, origin))


def step(state: OnlineState, problem: ModelProblem, origin: Any, rate: Any) -> OnlineState:
    """One batch, whose share of the running average is ``rate``."""
    if rate is not None:
        rate = inputs.as_scalar("rate", rate)
        inputs.require("rate", rate, lambda r: 0 < r <= 1, "is not allowed. Pass one in (0, 1].")
    return _step(state, problem, origin, rate)


@kernels.jit
def _step(state: OnlineState, problem: ModelProblem, origin: Any, rate: Any) -> OnlineState:
    old = state.params
    free_energy, batch = _expect(problem, old, origin)
    rate = (state.num_steps + 2.0) ** -_DECAY if rate is None else rate
    rate = nan_unless((rate > 0) & (rate <= 1), jnp.asarray(rate, free_energy.dtype))
    average = jax.tree.map(lambda a, b: (1 - rate) * a + rate * b, state.statistics, batch)
    new = old.maximise(average)
    family = old.family.recentre(average.family, average.counts, old.components, new.components)
    # The M-step keeps a 0 at 0, and lifts anything above it to a floor, so it has no slope there.
    new = new.replace(**probabilities.unknown_at_zeros(_fields(new), old.vanishing()))
    statistics = average._replace(family=family)
    return OnlineState(new, statistics, state.temperature, free_energy, state.num_steps + 1)


def _fields(model: LatentModel) -> dict[str, Any]:
    return {"components": model.components, **model.probabilities()}


def _expect(problem: ModelProblem, params: Any, origin: Array | None) -> tuple[Array, Statistics]:
    centred = params.shifted(origin, -1).replace(family=problem.family)
    free_energy, statistics = problem.differentiable(centred).expect(centred)
    # Totals, so that a short batch counts for less.
    totals = jax.tree.map(lambda mean: problem.total * mean, statistics)
    results = nan_unless(problem.is_valid, (free_energy + problem.constant(), totals))
    return probabilities.unknown_at_zeros(results, params.vanishing())


@kernels.jit
def _as_given(start: Any, problem: ModelProblem, status: Array) -> Any:
    """The user's start, with its own derivatives and the family that the fit prepared."""
    start = problem.whole(start.with_dtype(problem.columns.dtype))
    return nan_unless(has_answer(status), start)


@kernels.jit
def _first_state(problem: ModelProblem, params: Any, origin: Array | None) -> OnlineState:
    free_energy, statistics = _expect(problem, params, origin)
    return OnlineState(params, statistics, problem.temperature, free_energy, jnp.int32(0))


def matched(data: Any, family: Any, init: Any, covariates: Any) -> tuple[Any, Family]:
    """The data to fit, in the order of the start's columns, and the family in that order."""
    if isinstance(init, LatentModel):
        data, family = init.matched(data), init.family if family is None else family
    if family is None:
        family = Gaussian() if covariates is None else Regression()
    return data, checked_family(family)._in_column_order(names_of(data))


def checked_start(init: Any, kind: type[LatentModel], family: Family, k: int, d: int) -> Any:
    """The user's start, if any, checked against the family and the data."""
    if init is None:
        return None
    if not isinstance(init, kind):
        raise ValueError(f"init is a {type(init).__name__}. Pass a {kind.__name__}, or None.")
    init = init.replace(family=family).checked(d)
    if init.num_components != k:
        raise ValueError(f"init has {init.num_components} components, but {k} were asked for.")
    return init


def as_fixed(fixed: Any, family: Family, k: int, own: tuple[str, ...], given: Any) -> tuple:
    """`LatentModel.fixed`. ``own`` names the probabilities; ``given(name)``, if it has a start."""
    names, pairs = [*own, "components", *family._parameter_names()], []
    if not isinstance(fixed, Mapping):
        is_one = not isinstance(fixed, (list, tuple, set)) or fixed in names
        fixed = dict.fromkeys([fixed] if is_one else fixed, True)
    for name, value in fixed.items():
        flags = np.asarray(value)
        if name not in names:
            raise ValueError(f"fixed names {name!r}. Pass some of {inputs.listed(names)}.")
        shapes = (), (k,), (k, k) if name == "transitions" else ()
        if flags.dtype != bool or flags.shape not in shapes:
            raise ValueError(
                f"fixed[{name!r}] must be True, or {k} booleans. The values come from `init`."
            )
        if not given(name):
            raise ValueError(f"fixed holds {name!r} at its start. Pass that start as `init`.")
        flags = np.broadcast_to(flags, flags.shape or k).tolist()
        pairs.append((name, tuple(tuple(f) if isinstance(f, list) else f for f in flags)))
    return tuple(pairs)


def reported(request: FitRequest, fit: Any) -> Any:
    """The fit with its columns named, after any error or warning outside ``jit`` and ``vmap``."""
    _report(request, fit)
    _warn_of_collapse(request.name, fit)
    return named(request, fit if is_traced(fit) else host.placed(fit))


def _report(request: FitRequest, fit: Fit) -> None:
    name, family = request.name, partly_known.plain(request.problem.family)
    message = (
        f"{name} was given values that are not valid, or a start under which the data is "
        f"impossible. {type(family).__name__} takes {family.support}, with no NaN or infinity "
        "unless `mask=` hides it; weights and the temperature must not be negative, and every "
        "column needs a row that counts."
    )
    report(name, fit, {Status.INVALID: lambda: message})


def named(request: FitRequest, result: Any) -> Any:
    """A fit or a state with the user's own family, and the names of its columns and labels."""
    is_wrapped = isinstance(request.problem.family, partly_known.PartlyKnown)
    result = partly_known.plain(result) if is_wrapped else result
    if not (request.columns or request.classes):
        return result
    params = result.params.replace(columns=request.columns, classes=request.classes)
    return result.replace(params=params)


def _warn_of_collapse(name: str, fit: Fit) -> None:
    if fit.collapsed is None or is_traced(fit.collapsed):
        return
    collapsed = np.asarray(fit.collapsed)
    if collapsed.any():
        components, columns = (
            inputs.listed(np.flatnonzero(collapsed.any(axis)).tolist()) for axis in (1, 0)
        )
        is_wide = fit.num_rows <= collapsed.shape[1]
        hint = " The data has no more rows than columns: is it transposed?" if is_wide else ""
        inputs.warn(
            f"{name}: components {components} collapsed in columns {columns}, where their rows are "
            "constant or follow from other columns, so a floor sets the likelihood. Drop such "
            f"columns, fit fewer components, or pass `Gaussian(ridge=...)`.{hint}",
            CollapseWarning,
        )
