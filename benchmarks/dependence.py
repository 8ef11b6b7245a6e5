"""Pairs of variables whose mutual information is known.

A task is `(draw, nats)`, where `draw(rng, n)` returns `x` and `y`.
"""

from functools import partial

import numpy as np
from scipy import special, stats


def gaussian_information(correlation):
    return -np.log1p(-(correlation**2)) / 2


def sparse(rng, n, d, correlation=0.8, pairs=2):
    x, y = rng.normal(size=(2, n, d))
    y[:, :pairs] = correlation * x[:, :pairs] + np.sqrt(1 - correlation**2) * y[:, :pairs]
    return x, y


def dense(rng, n, d):
    return (rng.normal(size=(2, n, d)) + rng.normal(size=(n, 1))) / np.sqrt(2)


def student(rng, n, d, dof):
    return rng.normal(size=(2, n, d)) / np.sqrt(rng.chisquare(dof, (n, 1)) / dof)


def student_information(d, dof):
    def f(k):
        return special.gammaln(k / 2) - k / 2 * special.digamma(k / 2)

    return f(dof) + f(dof + 2 * d) - 2 * f(dof + d)


def additive(rng, n, width):
    x = rng.random(n)
    return x, x + rng.uniform(-width, width, n)


def mapped(task, of_x, of_y=None):
    draw, nats = task

    def draw_mapped(rng, n):
        x, y = draw(rng, n)
        return of_x(x), (of_y or of_x)(y)

    return draw_mapped, nats


def half_cube(v):
    return v * np.sqrt(abs(v))


def spiral(v, first):
    turned = (v[:, first] + 1j * v[:, first + 1]) * np.exp(1j * np.mean(v**2, 1))
    return np.column_stack([v[:, :first], turned.real, turned.imag, v[:, first + 2 :]])


def bimodal(v, weight, left, right):
    grid = np.linspace(left - 6, right + 6, 20_001)
    cdf = weight * special.ndtr(grid - left) + (1 - weight) * special.ndtr(grid - right)
    return np.interp(special.ndtr(v), cdf, grid)


def swiss_roll(v):
    t = 1.5 * np.pi * (1 + 2 * v)
    return np.hstack([t * np.cos(t), t * np.sin(t)]) / 21


def beyond_normal():
    """The 40 tasks of Czyż et al. 2023."""
    normal = partial(sparse, d=1, correlation=0.75), gaussian_information(0.75)
    uniform = mapped(normal, special.ndtr)
    tasks = {
        "normal": normal,
        "normal, Φ": uniform,
        "normal, half-cube": mapped(normal, half_cube),
        "normal, wiggly": mapped(
            normal,
            lambda x: (
                x + 0.4 * np.sin(x) + 0.2 * np.sin(1.7 * x + 1) + 0.03 * np.sin(3.3 * x - 2.5)
            ),
            lambda y: (
                y
                - 0.4 * np.sin(0.4 * y)
                + 0.17 * np.sin(1.3 * y + 3.5)
                + 0.02 * np.sin(4.3 * y - 2.5)
            ),
        ),
        "normal, bimodal": mapped(
            normal, lambda x: bimodal(x, 0.3, 0, 5), lambda y: bimodal(y, 0.5, -1, 3)
        ),
        "Swiss roll": mapped(uniform, swiss_roll, np.asarray),
        "additive 0.1": (partial(additive, width=0.1), 0.1 - np.log(0.2)),
        "additive 0.75": (partial(additive, width=0.75), 1 / 3),
    }
    for d in (2, 3, 5, 25, 50):
        tasks[f"dense {d}"] = partial(dense, d=d), np.log(d + 1) - np.log(2 * d + 1) / 2
    spirals = partial(spiral, first=0), partial(spiral, first=1)
    for d in (2, 3, 5, 25):
        task = tasks[f"sparse {d}"] = partial(sparse, d=d), 2 * gaussian_information(0.8)
        if d > 2:
            tasks[f"sparse {d}, Φ"] = mapped(task, special.ndtr)
            tasks[f"sparse {d}, half-cube"] = mapped(task, half_cube)
            tasks[f"sparse {d}, spiral"] = mapped(task, *spirals)
            tasks[f"sparse {d}, Φ, spiral"] = mapped(mapped(task, special.ndtr), *spirals)
    for d, dof in [(1, 1), (2, 1), (2, 2), (3, 2), (3, 3), (5, 2), (5, 3)]:
        tasks[f"Student {d}, ν={dof}"] = partial(student, d=d, dof=dof), student_information(d, dof)
    for d, dof in [(1, 1), (2, 1), (3, 2), (5, 2)]:
        tasks[f"Student {d}, ν={dof}, asinh"] = mapped(tasks[f"Student {d}, ν={dof}"], np.arcsinh)
    return tasks


def noisy(signal, noise):
    """The information in `signal + noise·N(0, 1)`, for equally likely signals, by quadrature."""
    edges = np.arange(signal.min() - 8 * noise, signal.max() + 8 * noise, noise / 50)
    kernel = stats.norm.pdf(np.arange(-400, 401) / 50)
    masses = np.convolve(np.histogram(signal, edges)[0], kernel, "same")
    return stats.entropy(masses) - np.log(50) - stats.norm.entropy()


def other_families():
    """Dependence of kinds that those 40 tasks lack."""
    levels = (np.arange(1_000_000) + 0.5) / 1_000_000
    quantiles = special.ndtri(levels)
    coarse = special.ndtri((np.arange(3000) + 0.5) / 3000)

    def sine(rng, n):
        x = rng.random(n)
        return x, np.sin(8 * np.pi * x) + 0.25 * rng.normal(size=n)

    def fine_sine(rng, n):
        x = rng.random(n)
        return x, np.sin(6 * np.pi * x) + 2e-5 * rng.normal(size=n)

    def phase(rng, n):
        x = rng.uniform(0, 2 * np.pi, n)
        return x, (3 * x + rng.vonmises(0, 8, n)) % (2 * np.pi)

    def volatility(rng, n):
        x = rng.normal(size=n)
        return x, np.exp(x) * rng.normal(size=n)

    def product(rng, n):
        x = rng.normal(size=(n, 5))
        return x, np.column_stack([x[:, 0] * x[:, 1], np.zeros((n, 4))]) + 0.5 * rng.normal(
            size=(n, 5)
        )

    def parabola(rng, n):
        x = rng.normal(size=(n, 5))
        return x, np.column_stack([x[:, 2] ** 2, np.zeros((n, 4))]) + 0.3 * rng.normal(size=(n, 5))

    def symbols(rng, n):
        x = rng.integers(12, size=n)
        return x, np.where(rng.random(n) < 0.7, 5 * x % 12, rng.integers(12, size=n))

    def classes(rng, n):
        x = rng.integers(5, size=n)
        return x, 2 * x % 5 + rng.uniform(0, 2, n)

    def counts(rng, n):
        x = rng.exponential(size=n)
        return x, rng.poisson(5 * x)

    def warped_then_mixed(rng, n):
        mixing = np.array([[1, 0.6, -0.3], [0.4, 1, 0.5], [-0.5, 0.2, 1]])
        return [np.sinh(v) @ mixing for v in sparse(rng, n, 3)]

    def mixed_then_warped(rng, n, d, nats):
        x, y = sparse(rng, n, d, np.sqrt(-np.expm1(-2 * nats / d)), d)
        mixing = rng.normal(size=(2, d, d)) / np.sqrt(d) / 2 + np.eye(d)
        return (x @ mixing[0]) ** 3, np.exp(y @ mixing[1])

    # log|y| is x plus log|noise|, and the sign of y is independent of both.
    grid = np.arange(-30, 12, 0.01)
    log_noise = np.exp(grid - np.exp(2 * grid) / 2)
    blurred = np.convolve(log_noise, stats.norm.pdf(np.arange(-8, 8, 0.01)))
    rates, ks = -5 * np.log(levels[50::100]), np.arange(200)[:, None]
    count_entropy = special.entr(stats.poisson.pmf(ks, rates)).sum(0).mean()
    return {
        "sine": (sine, noisy(np.sin(2 * np.pi * levels), 0.25)),
        "wrapped phase": (phase, np.log(2 * np.pi) - stats.vonmises(8).entropy()),
        "multiplicative noise": (volatility, stats.entropy(blurred) - stats.entropy(log_noise)),
        "product of 2 columns in 5": (product, noisy(np.outer(coarse, coarse), 0.5)),
        "parabola of 1 column in 5": (parabola, noisy(quantiles**2, 0.3)),
        "12 symbols": (symbols, np.log(12) - stats.entropy([0.725] + [0.025] * 11)),
        "class and measurement": (classes, np.log(5) - 0.8 * np.log(2)),
        "Poisson counts": (counts, stats.geom(1 / 6).entropy() - count_entropy),
        "warped, then mixed": (warped_then_mixed, 2 * gaussian_information(0.8)),
        "mixed, then warped, 10 nats": (partial(mixed_then_warped, d=5, nats=10), 10.0),
        "one column, 8 nats": (partial(mixed_then_warped, d=1, nats=8), 8.0),
        "independent": (partial(sparse, d=5, pairs=0), 0.0),
        # The entropy of y is nearly that of the arcsine distribution.
        "sine, 10 nats": (fine_sine, np.log(np.pi / 2) - stats.norm(scale=2e-5).entropy()),
    }
