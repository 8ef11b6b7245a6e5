"""The formulas in float64, and the inverse in mpmath."""

import mpmath
import numpy as np
from scipy.special import rel_entr


def precise_inverse(risk, budget, lower=False):
    """The ends of a bracket, 2⁻¹¹⁰ wide, around the inverse."""
    with mpmath.workprec(450):
        r, budget = mpmath.mpf(float(risk)), mpmath.mpf(float(budget))
        inside, outside = r, mpmath.mpf(0 if lower else 1)
        for _ in range(110 if inside != outside else 0):
            p = (inside + outside) / 2
            kl = sum(a * mpmath.log(a / b) for a, b in [(r, p), (1 - r, 1 - p)] if a)
            inside, outside = (p, outside) if kl <= budget else (inside, p)
        return inside, outside


def inverse(risk, budget, lower=False):
    risk, budget = np.broadcast_arrays(np.float64(risk), np.float64(budget))
    inside, outside = risk, np.full_like(risk, 0 if lower else 1)
    for _ in range(60):
        p = (inside + outside) / 2
        holds = rel_entr(risk, p) + rel_entr(1 - risk, 1 - p) <= budget
        inside, outside = np.where(holds, p, inside), np.where(holds, outside, p)
    return inside


def bounds(r, kl, n, delta, beta, grid_size=1):
    c = kl + np.log(2 * np.sqrt(n) / delta)
    fixed, rate = kl + np.log(grid_size / delta), beta / n
    return {
        "hoeffding": r + fixed / beta + beta / (8 * n),
        "catoni": np.expm1(-(beta * r + fixed) / n) / np.expm1(-rate),
        "lambda": np.where(rate < 2, r / (1 - rate / 2) + c / (beta * (1 - rate / 2)), np.inf),
        "mcallester": r + np.sqrt(c / (2 * n)),
        "quadratic": (np.sqrt(r + c / (2 * n)) + np.sqrt(c / (2 * n))) ** 2,
        "kl": inverse(r, c / n),
        "tandem": 4 * inverse(r, (kl + c) / n),
        "holdout": inverse(r, np.log(1 / delta) / n),
    }
