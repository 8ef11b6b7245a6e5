"""Raking: survey weights that match known margins."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import inputs
from fejax._base.inputs import ArrayLike, Numbers
from fejax._base.solver import Status, report
from fejax.core.penalties import KL
from fejax.core.penalty import Penalty
from fejax.maxent import diagnosis
from fejax.maxent.distribution import Distribution
from fejax.maxent.features import SparseFeatures
from fejax.maxent.fitting import solve
from fejax.maxent.problem import pose


class Raking(Distribution):
    """The result of `rake`. Its features are the indicators of every category, in order.

    Attributes:
        total: What each margin sums to.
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
    tol: ArrayLike | None = None,
    max_steps: int = 200,
) -> Raking:
    """The weights closest to the design weights under which each variable has its margin.

    This is `fit` on sparse indicators; see it for the other arguments.

    Args:
        codes: Each respondent's categories: an array of shape ``(n, variables)``, or a data frame
            or a dict of columns.
        margins: One for each column, in a list or by the column's name. A margin holds counts or
            shares, all with the same total: an array indexed by the codes 0, 1, ..., or a dict or
            pandas Series by category.
        prior: The design weights.

    Example:
        >>> survey = {"sex": ["f", "m", "m", "m"], "urban": [1, 0, 1, 1]}
        >>> print(rake(survey, {"sex": {"f": 50, "m": 50}, "urban": [20, 80]}).weights)
        [50. 20. 15. 15.]
    """
    names, columns = _columns(codes, margins)
    given = list(margins.values() if isinstance(margins, Mapping) else margins)
    coded, amounts = zip(*map(_coded, names, columns, given), strict=True)
    if len({np.shape(column) for column in coded}) > 1 or np.ndim(coded[0]) != 1:
        shapes = dict(zip(names, map(np.shape, coded), strict=True))
        raise ValueError(f"codes has columns of shapes {shapes}. Pass one code per respondent.")
    _require_one_total(names, amounts)
    features, targets, total = _indicators(coded, amounts)
    problem = pose(
        features,
        targets,
        prior,
        log_prior=log_prior,
        penalty=penalty,
        slack=slack,
        bounds=bounds,
        tol=tol,
    )

    def infeasible() -> str:
        groups = np.repeat(np.arange(len(names)), list(map(len, amounts)))
        at_fault = [f"margins[{names[i]!r}]" for i in diagnosis.conflict(problem, groups)]
        if not at_fault:
            return diagnosis.NO_ROOM
        return (
            f"It is infeasible to match {diagnosis.listed(at_fault)}"
            f"{'' if bounds is None else ' within the bounds'}: some category, or combination of "
            "categories, that is needed has too few respondents. Merge categories, or pass slack."
        )

    def invalid() -> str:
        return f"A code is outside its margin, or {diagnosis.OTHER_ARGUMENTS}"

    result = Raking(**vars(solve(problem, max_steps)), total=total)
    return report("rake", result, {Status.INFEASIBLE: infeasible, Status.INVALID: invalid})


def _columns(codes: Any, margins: Any) -> tuple[list[Any], list[Any]]:
    """The name and the codes of each margin's variable."""
    if hasattr(codes, "columns") or isinstance(codes, Mapping):
        table = {name: codes[name] for name in codes}
    else:
        codes = codes if isinstance(codes, Array) else np.asarray(codes)
        table = dict(enumerate(codes.T if codes.ndim > 1 else [codes]))
    names = list(margins) if isinstance(margins, Mapping) else list(table)
    if not names or len(names) != len(margins) or not table.keys() >= set(names):
        found = list(margins) if isinstance(margins, Mapping) else f"{len(margins)} variables"
        raise ValueError(
            f"margins is for {found}, but codes has the columns {list(table)[:20]}. Pass a list or "
            "dict of margins, one for each column."
        )
    return names, [table[name] for name in names]


def _coded(name: Any, column: Any, margin: Any) -> tuple[Numbers, Numbers]:
    """A column as positions in its margin, and the margin's amounts."""
    if hasattr(margin, "keys"):
        labels = list(margin.keys())
        position = {label: float(i) for i, label in enumerate(labels)}
        try:
            column = [position[label] for label in np.asarray(column, object).tolist()]
        except KeyError as error:
            raise ValueError(
                f"codes[{name!r}] holds {error}, but margins[{name!r}] has only {labels}. Add that "
                "category, or recode those rows."
            ) from None
        margin = [margin[label] for label in labels]
    margin = inputs.as_non_negative(f"margins[{name!r}]", margin)
    if np.ndim(margin) != 1:
        raise ValueError(f"margins[{name!r}] has shape {np.shape(margin)}. Pass one per category.")
    column = inputs.as_array(f"codes[{name!r}]", column)
    advice = f"is not a code from 0 to {len(margin) - 1}. Recode it, or pass the margin as a dict."
    inputs.require(f"codes[{name!r}]", column, lambda c: _is_code(c, len(margin)), advice)
    return column, margin


def _is_code(codes: Any, num_categories: Any) -> Any:
    return (codes >= 0) & (codes < num_categories) & (codes.round() == codes)


def _require_one_total(names: Sequence[Any], margins: Sequence[Numbers]) -> None:
    pairs = zip(names, margins, strict=True)
    totals = {name: float(margin.sum()) for name, margin in pairs if inputs.on_host(margin)}
    if totals and not 0 < max(totals.values()) <= min(totals.values()) * (1 + 1e-6) < np.inf:
        raise ValueError(
            f"margins have the totals {totals}, which is infeasible: they must be positive and "
            "equal. Correct them, or divide each margin by its sum."
        )


@jax.jit
def _indicators(
    columns: Sequence[Array], margins: Sequence[Array]
) -> tuple[SparseFeatures, Array, Array]:
    sizes, num_states = [len(margin) for margin in margins], len(columns[0])
    codes = jnp.stack([column.astype(float) for column in columns], -1)
    targets = jnp.concatenate(margins).astype(inputs.float_dtype(*margins))
    total = targets[: sizes[0]].sum()
    features = SparseFeatures(
        inputs.nan_unless(_is_code(codes, np.array(sizes)), targets.dtype).ravel(),
        rows=jnp.repeat(jnp.arange(num_states), len(sizes)),
        columns=(
            jnp.clip(codes, 0, np.array(sizes) - 1).astype(int) + np.cumsum([0, *sizes[:-1]])
        ).ravel(),
        size=(num_states, sum(sizes)),
    )
    return features, targets / total, total
