"""Raking: survey weights that match known margins (Deming and Stephan 1940).

It is moment matching with the indicators of all categories as the features, their shares as the
targets and the design weights as the prior. Other penalties and bounds give the calibration
estimators of Deville and Särndal (1992).
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs, kernels, labels, padding
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.numerics import is_traced, weigh
from fejax._base.sharding import on_any_mesh
from fejax._base.solver import Status, report
from fejax.core.penalties import KL, Penalty
from fejax.maxent import diagnosis
from fejax.maxent.dual import Problem, is_probability_bound
from fejax.maxent.features import Tabulated, row_labels
from fejax.maxent.matching import Distribution, as_bounds, pose, solve
from fejax.maxent.weighted_means import FittedData

# How far a rounded amount is from the truth, in units of its last digit. Just under a half, so
# that the solver's own error stays inside.
_REACH = 0.49
# Totals that differ by this share are equal, as far as float32 sums can tell.
_EQUAL = 1e-6
# The last digit is looked for among this many decimal places.
_PLACES = 8
_MOST_CELLS = 512
# Labels become Python objects to be looked up, so they are taken a block at a time.
_CODED_AT_ONCE = 2**16
_NO_ROOM = (
    "The bounds are infeasible: no weights within them sum to the margins' total. weight_bounds "
    "must allow the mean weight, ratio_bounds must allow 1, and each respondent needs some weight "
    "that all bounds allow."
)


class Raking(Distribution):
    """The result of `rake`. Its features are the indicators of every category, in order.

    Attributes:
        total: What the weights sum to: the margins' common total.
    """

    total: Array

    @property
    def weights(self) -> Array:
        """The weights on the margins' scale: population counts, if those were counts."""
        return self.probs * self.total[..., None]


def rake(
    codes: Any,
    margins: Sequence[Any] | Mapping[Any, Any],
    prior: ArrayLike | None = None,
    *,
    log_prior: ArrayLike | None = None,
    penalty: Penalty = KL(),
    slack: ArrayLike | None = None,
    bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    weight_bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    ratio_bounds: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    tol: ArrayLike | None = None,
    max_steps: int = 200,
) -> Raking:
    """The weights closest to the design weights under which each variable has its margin.

    This is `fit` on sparse indicators; see it for the other arguments.

    Args:
        codes: Each respondent's categories: an array of shape ``(n, variables)``, or a data frame
            or a dict of columns.
        margins: One for each column, in a list or by the column's name. A margin holds counts or
            shares: an array indexed by the codes 0, 1, ..., a dict or pandas Series by category,
            or a frame of categories and amounts. Their totals may differ by their rounding.
        prior: The design weights.
        weight_bounds: The least and the greatest of the `Raking.weights`, in the margins' units:
            numbers, one per respondent, or None.
        ratio_bounds: Likewise for each weight over its design weight, once the design weights
            are scaled to the margins' total.

    Example:
        >>> survey = {"sex": ["f", "m", "m", "m"], "urban": [1, 0, 1, 1]}
        >>> print(rake(survey, {"sex": {"f": 50, "m": 50}, "urban": [20, 80]}).weights)
        [50. 20. 15. 15.]
    """
    names, columns = _columns(codes, margins)
    index = row_labels(*columns, prior, log_prior, bounds, weight_bounds, ratio_bounds)
    given = list(margins.values() if isinstance(margins, Mapping) else margins)
    categories, amounts = zip(*map(_as_margin, names, given), strict=True)
    published = _reconciled(amounts)
    _require_one_total(names, published)
    sizes = tuple(map(len, amounts))
    xp: Any = jnp if isinstance(published.total, Array) else np  # JAX would compile the cast.
    total = jax.device_put(xp.asarray(published.total, inputs.float_dtype(*amounts)))
    encode = partial(_encode, dict(zip(names, categories, strict=True)), sizes, total.dtype)
    features = encode(dict(zip(names, columns, strict=True)), index)
    prior = labels.on_rows("prior", prior, index)
    log_prior = labels.on_rows("log_prior", log_prior, index)
    bounds = None if bounds is None else as_bounds("bounds", bounds, features.shape[0], index)
    options: Any = {"log_prior": log_prior, "penalty": penalty, "slack": slack, "tol": tol}
    problem = pose(features, published.shares, prior, bounds=bounds, **options)
    problem = problem.replace(leeway=published.leeway)
    if weight_bounds is not None or ratio_bounds is not None:
        limits = (
            None if pair is None else as_bounds(name, pair, features.shape[0], index)
            for name, pair in {"weight_bounds": weight_bounds, "ratio_bounds": ratio_bounds}.items()
        )
        problem = problem.replace(bounds=_all_bounds(problem, total, *limits))

    def infeasible() -> str:
        groups = np.repeat(np.arange(len(names)), sizes)
        for group, absent in enumerate(np.split(diagnosis.is_absent(problem), np.cumsum(sizes))):
            if absent.any():
                named = [(categories[group] or range(len(absent)))[i] for i in absent.nonzero()[0]]
                return (
                    f"It is infeasible to match margins[{names[group]!r}]: no respondent with a "
                    f"design weight is in {diagnosis.listed([*map(repr, named)])}. Merge each such "
                    "category with another, or pass slack."
                )
        at_fault = [f"margins[{names[i]!r}]" for i in diagnosis.conflict(problem, groups)]
        if not at_fault:
            return diagnosis.NO_ROOM if weight_bounds is ratio_bounds is None else _NO_ROOM
        return (
            f"It is infeasible to match {diagnosis.listed(at_fault)}"
            f"{'' if problem.bounds is None else ' within the bounds'}: some category, or "
            "combination of categories, has too few respondents or too many. Merge categories, or "
            "pass slack."
        )

    def invalid() -> str:
        return f"A code is outside its margin, or {diagnosis.OTHER_ARGUMENTS}"

    result = Raking(**vars(solve("rake", problem, max_steps)), total=total)
    result = report("rake", result, {Status.INFEASIBLE: infeasible, Status.INVALID: invalid})
    # Each margin sums to 1, as the weights do.
    data = FittedData(problem.replace(features=None), features, index, encode, len(sizes))
    return data.attached_to(result)


def _encode(
    categories: dict[Any, Any], sizes: tuple[int, ...], dtype: Any, codes: Any, index: Any
) -> Tabulated:
    """The indicators of respondents' codes, for margins with these categories and sizes."""
    names, columns = _columns(codes, categories)
    coded = [
        _coded(name, labels.on_rows(f"codes[{name!r}]", column, index), categories[name], size)
        for name, column, size in zip(names, columns, sizes, strict=True)
    ]
    if len({np.shape(column) for column in coded}) > 1 or np.ndim(coded[0]) != 1:
        shapes = dict(zip(names, map(np.shape, coded), strict=True))
        raise ValueError(f"codes has columns of shapes {shapes}. Pass one code per respondent.")
    if padding.is_direct(coded) and padding.applies(len(coded[0])):
        return _indicators(np, [*map(np.asarray, coded)], sizes, dtype)
    return _indicators_on_device(coded, sizes, dtype)


def _columns(codes: Any, margins: Any) -> tuple[list[Any], list[Any]]:
    """The name and the codes of each margin's variable."""
    if hasattr(codes, "columns") or isinstance(codes, Mapping):
        table = {name: codes[name] for name in getattr(codes, "columns", codes)}
    else:
        codes = codes if isinstance(codes, Array) else np.asarray(codes)
        # Unlike iteration, indexing leaves the rows on their devices.
        table = {i: codes[:, i] for i in range(codes.shape[1])} if codes.ndim > 1 else {0: codes}
    names = list(margins) if isinstance(margins, Mapping) else list(table)
    if not names or len(names) != len(margins) or not table.keys() >= set(names):
        found = list(margins) if isinstance(margins, Mapping) else f"{len(margins)} variables"
        raise ValueError(
            f"margins is for {found}, but codes has the columns {list(table)[:20]}. Pass a list or "
            "dict of margins, one for each column."
        )
    return names, [table[name] for name in names]


def _as_margin(name: Any, margin: Any) -> tuple[list[Any] | None, Numbers]:
    """A margin's categories, if they are not 0, 1, ..., and its amounts."""
    categories = None
    if len(getattr(margin, "columns", ())) == 2:
        categories, margin = (margin[column].to_list() for column in margin.columns)
    elif hasattr(margin, "keys"):
        categories = list(margin.keys())
        margin = [amount for _, amount in margin.items()]
    margin = inputs.as_non_negative(f"margins[{name!r}]", margin)
    has_repeats = categories is not None and len(set(categories)) < len(categories)
    if np.ndim(margin) != 1 or not len(margin) or has_repeats:
        raise ValueError(
            f"margins[{name!r}] has shape {np.shape(margin)}. Pass one amount for each category, "
            "and each category once."
        )
    return categories, margin


def _require_one_total(names: Sequence[Any], margins: "Margins") -> None:
    if not is_traced(margins.agree) and not margins.agree:
        totals = np.asarray(jax.lax.stop_gradient(margins.totals)).tolist()
        raise ValueError(
            f"margins have the totals {dict(zip(names, totals, strict=True))}, which is "
            "infeasible: they must be positive, and equal to within their rounding. Correct them, "
            "or divide each margin by its sum."
        )


def _coded(name: Any, column: Any, categories: list[Any] | None, size: int) -> Any:
    """A column as positions in its margin."""
    if categories is not None:
        return _positions(name, column, categories)
    column = inputs.as_array(f"codes[{name!r}]", column)
    advice = f"is not a code from 0 to {size - 1}. Recode it, or pass the margin as a dict."
    inputs.require(f"codes[{name!r}]", column, lambda c: _is_code(c, size), advice)
    return np.asarray(column, np.int32) if inputs.on_host(column) else column


def _positions(name: Any, column: Any, categories: list[Any]) -> np.ndarray:
    rows, positions = getattr(column, "iloc", column), np.empty(len(column), np.int32)
    for start in range(0, len(column), _CODED_AT_ONCE):
        block = slice(start, start + _CODED_AT_ONCE)
        try:
            positions[block] = labels.positions(rows[block], categories)
        except KeyError as error:
            raise ValueError(
                f"codes[{name!r}] holds {error}, but margins[{name!r}] has only "
                f"{inputs.listed(categories)}. Add that category, or recode those rows."
            ) from None
    return positions


def _is_code(codes: Any, num_categories: Any) -> Any:
    return (codes >= 0) & (codes < num_categories) & (codes.round() == codes)


@partial(kernels.jit, static_argnums=(1, 2))
@on_any_mesh
def _indicators_on_device(codes: Sequence[Array], sizes: tuple[int, ...], dtype: Any) -> Tabulated:
    return _indicators(jnp, codes, sizes, dtype)


def _indicators(xp: Any, codes: Sequence[Numbers], sizes: tuple[int, ...], dtype: Any) -> Tabulated:
    """The indicators of all categories, with neighbouring variables crossed in small tables."""
    num_states, first_columns = len(codes[0]), np.cumsum([0, *sizes])
    most_cells = min(_MOST_CELLS, padding.size(num_states))
    tables: list[list[int]] = [[0]]
    for variable in range(1, len(sizes)):
        if math.prod(sizes[i] for i in [*tables[-1], variable]) > most_cells:
            tables.append([])
        tables[-1].append(variable)

    codes = [column.astype(int) if column.dtype == bool else column for column in codes]
    cells, rows, columns, num_cells = [], [], [], 0
    for table in tables:
        shape, own = [sizes[i] for i in table], [codes[i].astype(jnp.int32) for i in table]
        cells.append(num_cells + xp.ravel_multi_index(own, shape, mode="clip").astype(np.int32))
        for variable, categories in zip(table, np.indices(shape), strict=True):
            rows.append(num_cells + np.arange(categories.size))
            columns.append(first_columns[variable] + categories.ravel())
        num_cells += math.prod(shape)
    are_codes = xp.array([_is_code(*pair).all() for pair in zip(codes, sizes, strict=True)])
    return Tabulated(
        xp.full(sum(map(len, rows)), xp.where(are_codes.all(), 1, np.nan), dtype),
        rows=np.concatenate(rows),
        columns=np.concatenate(columns),
        size=(num_states, sum(sizes)),
        cells=tuple(cells),
        num_cells=num_cells,
    )


@kernels.jit
@on_any_mesh
def _all_bounds(problem: Problem, total: Array, weights: Any, ratios: Any) -> tuple:
    """The bounds on the probabilities that all three kinds leave."""
    lower, upper = problem.bounds or (0.0, jnp.inf)
    is_valid = is_probability_bound(upper) & (lower <= upper)
    design = jnp.ones(problem.features.shape[0]) if problem.weights is None else problem.weights
    for ends, unit in [(weights, 1 / total), (ratios, design / design.sum())]:
        if ends is not None:
            low, high = (weigh(unit, jnp.asarray(end, total.dtype)) for end in ends)
            is_valid &= (ends[0] >= 0) & (ends[0] <= ends[1])
            # No upper end means none, also where a design weight is zero.
            high = jnp.where(ends[1] == jnp.inf, 1, jnp.minimum(high, 1))
            lower, upper = jnp.maximum(lower, low), jnp.minimum(upper, high)
    # Kinds that contradict each other leave no room, unless the respondent is removed.
    return jnp.where(lower > upper, 2, lower) * inputs.nan_unless(is_valid, total.dtype), upper


class Margins(NamedTuple):
    """All categories' shares of one total.

    Attributes:
        shares: They sum to 1 in each margin, if the totals agree.
        leeway: How far below and above each share its published rounding reaches.
        total: The common total.
        totals: Each margin's own.
        agree: Whether rounding explains their differences.
    """

    shares: Numbers
    leeway: tuple[Numbers, Numbers]
    total: Numbers
    totals: Numbers
    agree: Numbers


def _reconciled(margins: Sequence[Numbers]) -> Margins:
    """Bring the margins to one total, moving no amount by more than its rounding."""
    if not all(map(inputs.on_host, margins)):
        return _on_device(margins)
    with np.errstate(all="ignore"):
        return _reconcile(np, margins)


def _reconcile(xp: Any, given: Sequence[Numbers]) -> Margins:
    dtype = np.float64 if xp is np else inputs.float_dtype(*given)
    margins = [margin.astype(dtype) for margin in given]
    totals = xp.stack([margin.sum() for margin in margins])
    counts = xp.stack([(margin > 0).sum() for margin in margins]).astype(dtype)
    reach = _REACH * xp.stack([_last_digit(xp, margin) for margin in given]).astype(dtype)

    def common(reach: Numbers) -> Numbers:
        room = xp.maximum(counts * reach, _EQUAL * totals)
        return xp.stack([xp.max(totals - room), xp.min(totals + room)])

    # A margin may end in zeros by chance, so the finest rounding of them all is tried first.
    finest = common(reach.min())
    least, most = xp.where(finest[0] <= finest[1], finest, common(reach))
    agree = (least <= most) & (totals.min() > 0)

    total = xp.clip(totals.mean(), least, most)
    are_equal = totals.max() <= totals.min() * (1 + _EQUAL)
    for whole in (xp.round(total), 1, 100):
        total = xp.where((least <= whole) & (whole <= most), whole, total)
    total = xp.where(are_equal | ~agree, totals.mean(), total)
    if xp is jnp:
        # The choice within the rounding is a constant offset.
        total = with_derivatives_of(jnp.mean, total, totals)

    # Each category takes an equal part, since in proportion a large one would leave its rounding.
    moves = xp.where(agree, xp.clip((total - totals) / counts, -reach, reach), 0)
    own = xp.where(agree, totals + counts * moves, total)
    parts = [
        xp.stack([margin + move * (margin > 0), *((r + s * move) * (margin > 0) for s in (1, -1))])
        / scale
        for margin, move, r, scale in zip(margins, moves, reach * agree, own, strict=True)
    ]
    shares, below, above = xp.hstack(parts)
    return Margins(shares, (below, above), total, totals, agree)


_on_device = kernels.jit(partial(_reconcile, jnp))


def _last_digit(xp: Any, margin: Numbers) -> Numbers:
    """The greatest power of ten that divides every amount, or 0.

    Round numbers are mostly exact, so it is at most a hundredth for shares, and for counts a
    whole unit or a thousandth of their total.
    """
    is_floating = jnp.issubdtype(margin.dtype, jnp.floating)
    eps = jnp.finfo(margin.dtype if is_floating else inputs.float_dtype(margin)).eps
    margin = margin.astype(np.float64) if xp is np else jax.lax.stop_gradient(1.0 * margin)
    total = margin.sum()
    coarsest = xp.where(total < 2, total / 50, xp.maximum(total / 900, 1))
    digits = 10.0 ** (xp.floor(xp.log10(coarsest)) - xp.arange(_PLACES))
    multiples = margin[None] / digits[:, None]
    is_whole = abs(multiples - xp.round(multiples)) <= 4 * float(eps) * abs(multiples)
    return xp.max(xp.where(is_whole.all(1), digits, 0))
