"""The penalties' textbook formulas in float64 NumPy, solved by bisection."""

from dataclasses import dataclass

import numpy as np
from scipy.special import rel_entr, xlogy

import fejax


class Hellinger(fejax.Penalty):
    """A penalty as a user would write it."""

    def divergence(self, q, prior):
        return 2 * (q**0.5 - prior**0.5) ** 2

    def weight(self, score, prior):
        return prior / (1 - score / 2) ** 2


@dataclass
class Reference:
    penalty: fejax.Penalty
    weight: callable
    divergence: callable
    without_prior: callable = None

    def total(self, q, prior=None):
        if prior is None and self.without_prior:
            return self.without_prior(q).sum()
        return self.divergence(q, normalise(prior, len(q))).sum()

    def gibbs(self, loss, temperature=1.0, prior=None):
        loss = np.asarray(loss, float)
        score, p = (loss.min() - loss) / temperature, normalise(prior, len(loss))
        lower, upper = -1e9, 1e9
        with np.errstate(all="ignore"):
            for _ in range(100):
                tau = (lower + upper) / 2
                lower, upper = (
                    (lower, tau) if self.weight(score - tau, p).sum() < 1 else (tau, upper)
                )
        return normalise(self.weight(score - upper, p), len(loss))

    def minimum(self, loss, temperature=1.0, prior=None):
        q = self.gibbs(loss, temperature, prior)
        return q[q > 0] @ np.asarray(loss, float)[q > 0] + temperature * self.total(q, prior)


def normalise(weights, size):
    weights = np.ones(size) if weights is None else np.asarray(weights, float)
    return weights / weights.sum()


def tsallis(alpha):
    order = alpha - 1

    def potential(q):
        return (q**alpha - q) / (alpha * order)

    def slope(p):
        return (alpha * p**order - 1) / (alpha * order)

    return Reference(
        fejax.Tsallis(alpha),
        lambda s, p: np.maximum(p**order + order * s, 0) ** (1 / order),
        lambda q, p: potential(q) - potential(p) - slope(p) * (q - p),
        potential,
    )


REFERENCES = {
    "kl": Reference(fejax.KL(), lambda s, p: p * np.exp(s), rel_entr, lambda q: xlogy(q, q)),
    "euclidean": Reference(
        fejax.Euclidean(),
        lambda s, p: np.maximum(p + s, 0),
        lambda q, p: (q - p) ** 2 / 2,
        lambda q: q**2 / 2,
    ),
    "chi_square": Reference(
        fejax.ChiSquare(), lambda s, p: p * np.maximum(1 + s, 0), lambda q, p: (q - p) ** 2 / p / 2
    ),
    "tsallis_0.5": tsallis(0.5),
    "tsallis_1.5": tsallis(1.5),
    "tsallis_3": tsallis(3.0),
    "hellinger": Reference(
        Hellinger(),
        lambda s, p: p / np.maximum(1 - s / 2, 0) ** 2,
        lambda q, p: 2 * (np.sqrt(q) - np.sqrt(p)) ** 2,
    ),
}


def central_difference(fn, x, step=1e-5):
    """The Jacobian, with the input's axis last."""
    x = np.asarray(x, float)
    columns = [(fn(x + step * e) - fn(x - step * e)) / (2 * step) for e in np.eye(len(x))]
    return np.stack(columns, -1)
