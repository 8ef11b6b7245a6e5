"""Published margins, whose rounding leaves their totals unequal."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fejax._base import inputs, kernels
from fejax._base.derivatives import with_derivatives_of
from fejax._base.inputs import Numbers

# How far a rounded amount is from the truth, in units of its last digit. Just under a half, so
# that the solver's own error stays inside.
_REACH = 0.49
# Totals that differ by this share are equal, as far as float32 sums can tell.
_EQUAL = 1e-6
# The last digit is looked for among this many decimal places.
_PLACES = 8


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


def reconciled(margins: Sequence[Numbers]) -> Margins:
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
