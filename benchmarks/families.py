"""Tables whose information is known, as tasks like those of `dependence`.

The models were chosen on `for_design`. `for_report` was written afterwards, and chose nothing.
"""

import numpy as np
from scipy import special, stats

from benchmarks.dependence import gaussian_information, noisy

DRAWS = 400_000


def normal(d):
    return lambda rng, n: rng.normal(size=(n, d))


def uniform(d):
    return lambda rng, n: rng.uniform(-1, 1, (n, d))


def symbols(count, d=1):
    return lambda rng, n: rng.integers(count, size=(n, d))


def joined(*inputs):
    return lambda rng, n: np.hstack([draw(rng, n) for draw in inputs])


def effect(codes, seed=0):
    """A fixed standard normal number for each label."""
    return np.random.default_rng(seed).normal(size=10_000)[codes.astype(int)]


def many(inputs):
    return inputs(np.random.default_rng(0), DRAWS).T


def regression(inputs, mean, noise):
    """`y` is `mean` of the list of columns, plus Gaussian noise."""

    def draw(rng, n):
        x = inputs(rng, n)
        return x, mean(x.T) + noise * rng.normal(size=n)

    return draw, noisy(mean(many(inputs)), noise)


def classes(inputs, logits):
    """`y` is a class. `logits` gives a list, to which a 0 is added for the last class."""

    def chances(x):
        return special.softmax(np.vstack([*logits(x), np.zeros(x.shape[1])]), 0)

    def draw(rng, n):
        x = inputs(rng, n)
        return x, (rng.random(n) > chances(x.T).cumsum(0)).sum(0)

    p = chances(many(inputs))
    return draw, stats.entropy(p.mean(1)) - stats.entropy(p).mean()


def counts(inputs, rate):
    """`y` is a Poisson count."""

    def draw(rng, n):
        x = inputs(rng, n)
        return x, rng.poisson(rate(x.T))

    rates = np.sort(rate(many(inputs)))[50::100]
    p = stats.poisson.pmf(np.arange(2 * rates.max() + 30)[:, None], rates)
    return draw, stats.entropy(p.mean(1)) - stats.entropy(p).mean()


def scales(inputs, log_scale):
    """`y` is Gaussian noise whose scale depends on `x`."""

    def draw(rng, n):
        x = inputs(rng, n)
        return x, np.exp(log_scale(x.T)) * rng.normal(size=n)

    # log|y| is the log scale plus log|noise|.
    grid = np.arange(-30, 4, 0.01)
    log_noise = np.exp(grid - np.exp(2 * grid) / 2)
    shifts = np.histogram(log_scale(many(inputs)), np.arange(-12, 12, 0.01))[0]
    return draw, stats.entropy(np.convolve(log_noise, shifts)) - stats.entropy(log_noise)


def channel(count, kept):
    """A label is passed on under another name, or else replaced at random."""

    def draw(rng, n):
        x = rng.integers(count, size=n)
        y = np.where(rng.random(n) < kept, x, rng.integers(count, size=n))
        return x, rng.permutation(count)[y]

    return draw, np.log(count) - stats.entropy(np.eye(count)[0] * kept + (1 - kept) / count)


def copula(correlation):
    draw, _ = regression(normal(1), lambda x: correlation * x[0], np.sqrt(1 - correlation**2))
    return draw, gaussian_information(correlation)


def at_once(*tasks):
    """Independent relations side by side, whose information adds."""

    def draw(rng, n):
        return [np.column_stack(side) for side in zip(*(d(rng, n) for d, _ in tasks), strict=True)]

    return draw, sum(nats for _, nats in tasks)


def swapped(task):
    return lambda rng, n: task[0](rng, n)[::-1], task[1]


def for_design():
    """Twenty families, of shapes 1 + 1, 3 + 3 and 8 + 1."""
    sine = regression(uniform(1), lambda x: np.sin(5 * x[0]), 0.15)
    vee = regression(normal(1), lambda x: abs(x[0]), 0.15)
    cubic = regression(uniform(1), lambda x: 4 * x[0] ** 3 - 3 * x[0], 0.2)
    volatile = scales(normal(1), lambda x: 0.7 * x[0])
    nothing = copula(0.0)
    mixed = joined(symbols(40), symbols(6, 2), normal(5))
    return {
        "sawtooth": regression(uniform(1), lambda x: 2 * x[0] % 1, 0.1),
        "damped wave": regression(uniform(1), lambda x: np.exp(-x[0]) * np.cos(7 * x[0]), 0.02),
        "300 labels, measurement": regression(symbols(300), lambda x: effect(x[0]), 0.7),
        "labels set the scale": scales(symbols(25), lambda x: 0.8 * effect(x[0])),
        "class in bands": classes(normal(1), lambda x: [4 * np.sin(3 * x[0])]),
        "seasonal counts": counts(uniform(1), lambda x: 6 + 5 * np.sin(6 * x[0])),
        "two sharp relations": at_once(sine, vee, nothing),
        "three sharp relations": at_once(sine, vee, cubic),
        "sharp, linear and scale": at_once(cubic, copula(0.9), volatile),
        "labels and a curve": at_once(channel(8, 0.7), vee, nothing),
        "three shared scales": at_once(volatile, volatile, volatile),
        "three noisy channels": at_once(channel(5, 0.6), channel(10, 0.5), channel(20, 0.5)),
        "parity of 3 bits in 8": classes(symbols(2, 8), lambda x: [5 * (x[:3].sum(0) % 2) - 2.5]),
        "signs of 2 columns in 8": classes(normal(8), lambda x: [3 * np.sign(x[1] * x[4])]),
        "product of 3 columns in 8": regression(uniform(8), lambda x: 5 * x[0] * x[3] * x[6], 0.4),
        "distance in 3 columns of 8": regression(normal(8), lambda x: np.hypot.reduce(x[:3]), 0.3),
        "Friedman's function": regression(
            uniform(8), lambda x: 2 * np.sin(np.pi * x[0] * x[1]) + 2 * x[2] ** 2 + x[3], 0.5
        ),
        "labels plus measurements": regression(
            mixed, lambda x: effect(x[0]) + effect(x[1], 1) + x[3], 0.6
        ),
        "a slope for each label": regression(mixed, lambda x: effect(x[1], 2) * x[4], 0.5),
        "four classes of a mixed table": classes(
            mixed, lambda x: [2 * effect(x[0]), 2 * x[3], x[4] ** 2 - 1]
        ),
    }


def for_report():
    """Twenty more, of the same shapes."""
    step = regression(uniform(1), lambda x: np.floor(3 * x[0]), 0.35)
    bump = regression(normal(1), lambda x: np.exp(-(x[0] ** 2)), 0.06)
    chirp = regression(uniform(1), lambda x: np.sin(3 * (x[0] + 1) ** 2), 0.25)
    visits = counts(normal(1), lambda x: np.exp(1 + 0.7 * x[0]))
    shops = regression(symbols(30), lambda x: effect(x[0], 3), 0.6)
    nothing = copula(0.0)
    table = joined(symbols(120), symbols(3), symbols(12), uniform(2), normal(3))
    return {
        "chirp": chirp,
        "square root, fine noise": regression(uniform(1), lambda x: np.sqrt(abs(x[0])), 0.005),
        "two branches": swapped(regression(normal(1), lambda x: np.cosh(x[0] / 2), 0.03)),
        "500 labels, three classes": classes(
            symbols(500), lambda x: [1.5 * effect(x[0], 4), 1.5 * effect(x[0], 5)]
        ),
        "150 labels, counts": counts(symbols(150), lambda x: np.exp(1.5 + effect(x[0], 6) / 2)),
        "noisy channel of 40 labels": channel(40, 0.4),
        "rare class": classes(normal(1), lambda x: [2 * x[0] - 5]),
        "steps and a bump": at_once(step, bump, nothing),
        "steps, a bump and a chirp": at_once(step, bump, chirp),
        "labels, counts and a line": at_once(shops, visits, copula(0.7)),
        "two channels and noise": at_once(channel(4, 0.8), channel(15, 0.6), nothing),
        "three counts": at_once(visits, swapped(visits), visits),
        "three weak relations": at_once(
            copula(0.2), scales(uniform(1), lambda x: x[0] / 3), copula(-0.3)
        ),
        "sum of 2 digits in 8, modulo 3": classes(
            symbols(3, 8), lambda x: [3.0 * ((x[2] + x[5]) % 3 == k) - 1 for k in (0, 1)]
        ),
        "checkerboard in 2 columns of 8": classes(
            uniform(8), lambda x: [5 * np.sin(np.pi * x[0]) * np.sin(np.pi * x[7])]
        ),
        "largest of 3 columns in 8": regression(normal(8), lambda x: x[2:5].max(0), 0.3),
        "a gap sets the scale, 2 in 8": scales(uniform(8), lambda x: 1.5 * abs(x[1] - x[6])),
        "a label picks the column": regression(
            table, lambda x: np.choose(x[1].astype(int), x[5:8]), 0.5
        ),
        "counts from a mixed table": counts(
            table, lambda x: np.exp(1 + effect(x[0], 7) / 2 + effect(x[2], 8) / 3 + x[3] / 2)
        ),
        "nothing in a mixed table": regression(table, lambda x: 0 * x[0], 1.0),
    }


def mixed_table(rng, n):
    """Fifty columns, a Gaussian target, and each column's information about it."""
    y, columns, nats = rng.normal(size=n), [], []
    levels = special.ndtri((np.arange(DRAWS) + 0.5) / DRAWS)

    def add(task):
        columns.append(task[0](rng, n)[1])
        nats.append(task[1])

    def target(_, size):
        return (y if size == n else levels)[:, None]

    for strength in (0.3, 0.6, 1.0, 2.0):
        for shape in (lambda v: v, np.abs, np.tanh, lambda v: np.sin(2 * v)):
            add(regression(target, lambda x, shape=shape: shape(x[0]), 1 / strength))
        add(scales(target, lambda x, s=strength: s / 2 * x[0]))
        add(counts(target, lambda x, s=strength: 3 * s * np.exp(x[0] / 2)))
        for count in (2, 5, 20):
            slopes = strength * effect(np.arange(count - 1), count)
            add(classes(target, lambda x, slopes=slopes: np.outer(slopes, x[0])))
    columns += [*rng.normal(size=(6, n)), *rng.exponential(size=(2, n)), *rng.poisson(3, (2, n))]
    columns += [rng.integers(count, size=n) for count in (2, 5, 20, 200)]
    return np.column_stack(columns), y, np.pad(nats, (0, 14))
