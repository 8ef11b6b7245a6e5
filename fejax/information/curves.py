"""The information between two columns that lie close to a curve, by local regression.

Ranks cannot resolve noise that is finer than the gaps between rows, but the values themselves can.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from fejax._base.platform import block_rows
from fejax._base.rows import map_batches
from fejax.information.spacings import surprisals

_DEGREE = 3
# Neighbours on each side.
_REACH = 8, 32
# A density could pile up on repeated values, so no more than this share may be.
_MOST_REPEATED = 1e-3


def shortfall(num_rows: int) -> float:
    """What the mean of `terms` loses to the noise of its fits, if the model is right."""
    # A cubic's middle value has 9/4 of the variance of a mean, and the scale is one more parameter.
    return (9 / 4 + 1) / (4 * _reach(num_rows))


def _reach(num_rows: int) -> int:
    return min(max(round(num_rows**0.5 / 3), _REACH[0]), _REACH[1])


def terms(x: Array, y: Array) -> Array:
    """``log q(y | x) − log p(y)`` of each row, where ``q`` is fitted to its neighbours in ``x``.

    The mean is a lower bound on ``I(X; Y)``. It is NaN if ``y`` is not continuous.
    """
    x, y = lax.sort((x, y), num_keys=1)
    reach = _reach(len(x))
    dof = 2 * reach - _DEGREE - 1
    log_constant = math.lgamma((dof + 1) / 2) - math.lgamma(dof / 2) - math.log(math.pi) / 2

    def log_density(rows: Array) -> Array:
        """Student's predictive density, after least squares by Gram-Schmidt."""
        others = jnp.clip(rows - reach, 0, len(x) - 2 * reach - 1) + jnp.arange(2 * reach)[:, None]
        # The row itself comes first. It is predicted, but not fitted.
        window = jnp.vstack([rows, others + (others >= rows)])
        t = x[window] - x[rows]
        t /= jnp.maximum(abs(t).max(0), jnp.finfo(t.dtype).tiny)
        columns = jnp.stack([*(t**power for power in range(_DEGREE + 1)), y[window] - y[rows]])

        def project_out(power: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            columns, inflation = carry
            products = jnp.sum(columns[:, 1:] * columns[power, 1:], 1)
            inverse = jnp.where(products[power] > 1e-8, 1 / products[power], 0)
            residuals = columns - (products * inverse)[:, None] * columns[power]
            return residuals, inflation + columns[power, 0] ** 2 * inverse

        columns, inflation = lax.fori_loop(0, _DEGREE + 1, project_out, (columns, 1 + 0 * t[0]))
        rounding = dof * (jnp.finfo(y.dtype).eps * jnp.maximum(abs(y[window[1]]), 1e-6)) ** 2
        square = (jnp.sum(columns[-1, 1:] ** 2, 0) + rounding) * inflation
        misfit = (dof + 1) * jnp.log1p(columns[-1, 0] ** 2 / square)
        return log_constant - (jnp.log(square) + misfit) / 2

    marginal, is_cell, _ = surprisals(y[:, None])
    conditional = map_batches(log_density, jnp.arange(len(x)), block_rows(8 * reach))
    return jnp.where(is_cell.mean() <= _MOST_REPEATED, conditional + marginal[:, 0], jnp.nan)
