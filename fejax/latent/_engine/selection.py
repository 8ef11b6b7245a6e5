"""Choosing the number of components by the least ``BIC = m·log n − 2·log L`` (Schwarz, 1978).

In a direct call every candidate is padded to the largest, so that one compiled fit serves them all.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fejax._base import host, inputs
from fejax._base.numerics import is_traced
from fejax._base.records import static
from fejax._base.results import Result
from fejax._base.solver import has_answer
from fejax.latent._engine import fitting, partly_known
from fejax.latent._engine.finishing import Fit
from fejax.latent._engine.fitting import FitRequest

_SHOWN = "log_likelihood", "num_parameters", "aic", "bic", "converged"


class Selection(Result):
    """Fits of several sizes. It prints as a table, and each array has a value for each candidate.

    Attributes:
        candidates: The numbers of components or states.
        fits: A `Fit` for each.
        log_likelihood: Their totals.
        num_parameters: Their numbers of free parameters.
        aic: Akaike's criterion.
        bic: Both are infinite for a fit that collapsed in more columns than another did, since a
            floor sets its likelihood.
        converged: Whether each fit met its tolerance.
    """

    candidates: tuple[int, ...] = static()
    fits: tuple[Fit, ...]
    log_likelihood: Array
    num_parameters: Array
    aic: Array
    bic: Array
    converged: Array

    @property
    def best(self) -> Fit:
        """The fit of least BIC."""
        if self.sweep_shape or is_traced(self.bic):
            raise ValueError(
                "best has a shape that depends on the data. Return the whole selection from `jit` "
                "or `vmap`, and then take `selection.best` or `selection[i].best`."
            )
        return self.fits[np.argmin(np.nan_to_num(np.asarray(self.bic), nan=np.inf))]

    @property
    def table(self) -> dict[str, np.ndarray]:
        """The columns of the table, as `pandas.DataFrame` takes them."""
        columns = {name: np.asarray(getattr(self, name)) for name in _SHOWN}
        return {"size": np.array(self.candidates)} | columns

    def __repr__(self) -> str:
        if not isinstance(self.bic, Array) or is_traced(self.bic) or self.sweep_shape:
            return super().__repr__()
        columns = [
            [name, *(f"{x:.2f}" if isinstance(x, float) else str(x) for x in values.tolist())]
            for name, values in self.table.items()
        ]
        padded = [[text.rjust(max(map(len, column))) for text in column] for column in columns]
        marks = ["", *("  best" * (fit is self.best) for fit in self.fits)]
        return "\n".join("  ".join(row) + mark for *row, mark in zip(*padded, marks, strict=True))


def as_candidates(candidates: Any) -> tuple[int, ...]:
    """Sizes, as Python integers."""
    sizes = np.asarray(list(candidates)).tolist() if np.iterable(candidates) else None
    if not sizes:
        raise ValueError(f"candidates = {candidates!r} is not allowed. Pass `range(1, 7)`, say.")
    return tuple(inputs.as_count(f"candidates[{i}]", size) for i, size in enumerate(sizes))


def select(
    key: Array,
    request: FitRequest,
    candidates: tuple[int, ...],
    num_starts: int,
    max_steps: int,
    tol: Any,
) -> Selection:
    """`mixture.select` and `hmm.select`, once posed for the largest candidate."""
    requests = (request._replace(k=size) for size in candidates)
    fits = [fitting.searched(key, each, num_starts, max_steps, tol, request.k) for each in requests]
    fits = partly_known.plain(fits if is_traced(fits) else jax.device_get(fits))
    xp: Any = jnp if is_traced(fits) else np
    counts = xp.stack([fit.params.num_parameters for fit in fits])
    values, rows = xp.stack([fit.log_likelihood for fit in fits]), fits[0].num_rows
    faults = xp.stack([0 if f.collapsed is None else f.collapsed.any(0).sum() for f in fits])
    deviance = xp.where(faults > faults.min(), np.inf, -2 * values)
    aic, bic = ((deviance + cost * counts).astype(values.dtype) for cost in (2, xp.log(rows)))
    converged = xp.stack([fit.converged for fit in fits])
    named = tuple(fitting.named(request, fit) for fit in fits)
    result = Selection(candidates, named, values, counts, aic, bic, converged)
    if xp is jnp:
        return result
    # A candidate that is too large often stops short, which the table shows without a warning.
    fitting.reported(request, next((f for f in fits if not has_answer(f.status)), result.best))
    return host.placed(result)
