"""Distributions whose entropy or divergence is known.

A task is `(draw, nats)`. `draw(rng, n)` returns a tuple: one sample, or one of `p` and one of `q`.
"""

import numpy as np
from scipy import stats


def columns(family, d):
    return lambda rng, n: family.rvs((n, d), random_state=rng)


def joint(family):
    return lambda rng, n: family.rvs(n, random_state=rng)


def correlated(d, correlation):
    return (1 - correlation) * np.eye(d) + correlation


def entropies():
    def task(draw, nats, mixing=None):
        if mixing is None:
            return lambda rng, n: (draw(rng, n),), float(nats)
        return lambda rng, n: (draw(rng, n) @ mixing,), nats + np.linalg.slogdet(mixing)[1]

    def independent(family, d, mixing=None):
        return task(columns(family, d), d * family.entropy(), mixing)

    def clusters(rng, n):
        return rng.normal(size=(n, 3)) + 12 * np.eye(3)[rng.integers(3, size=n)]

    def banana(rng, n):
        x = rng.normal(size=(n, 3))
        return x + x[:, :1] ** 2 * [0, 1, 0]

    def chain(rng, n):
        return rng.integers(3, size=(n, 3)).cumsum(1)

    normal, student = stats.multivariate_normal(cov=correlated(10, 0.7)), stats.multivariate_t
    skewed = np.random.default_rng(0).normal(size=(10, 10)) / 4 + np.eye(10)
    return {
        "Cauchy, 1": independent(stats.cauchy(), 1),
        "gamma(0.2), 1": independent(stats.gamma(0.2), 1),
        "Poisson, 1": independent(stats.poisson(20), 1),
        "Dirichlet, 3": task(
            lambda rng, n: rng.dirichlet([2] * 4, n)[:, :3], stats.dirichlet([2] * 4).entropy()
        ),
        "clusters, 3": task(clusters, 3 * stats.norm.entropy() + np.log(3)),
        "banana, 3": task(banana, 3 * stats.norm.entropy()),
        "random walk of integers, 3": task(chain, 3 * np.log(3)),
        "Gaussian, 10": task(joint(normal), normal.entropy()),
        "log-normal, 10": task(lambda rng, n: np.exp(joint(normal)(rng, n)), normal.entropy()),
        "uniform, 10": independent(stats.uniform(), 10),
        "mixed Laplace, 10": independent(stats.laplace(), 10, skewed),
        "mixed uniform, 10": independent(stats.uniform(), 10, skewed),
        "Student ν=3, 10": task(
            joint(student(np.zeros(10), df=3)), student(np.zeros(10), df=3).entropy(), skewed
        ),
    }


def divergences():
    def task(draw_p, draw_q, nats):
        return lambda rng, n: (draw_p(rng, n), draw_q(rng, n)), float(nats)

    def independent(p, q, d):
        return task(
            columns(p, d),
            columns(q, d),
            d * (-p.entropy() - p.expect(q.logpdf, lb=p.ppf(1e-12), ub=p.isf(1e-12))),
        )

    def student(scale):
        return stats.multivariate_t(np.zeros(10), scale * np.eye(10), df=4)

    def log_ratio(f):
        point = np.sqrt(10 * f) * np.eye(10)[0]
        return student(1).logpdf(point) - student(3).logpdf(point)

    def corners(agreement):
        def draw(rng, n):
            signs = rng.choice([-1, 1], (n, 2))
            signs[:, 1] = signs[:, 0] * np.where(rng.random(n) < agreement, 1, -1)
            return 4 * signs + rng.normal(size=(n, 2))

        return draw

    def banana(rng, n):
        x = rng.normal(size=(n, 3))
        return x + (x[:, :1] ** 2 - 1) * [0, 0.7, 0]

    p, q = np.arange(1, 11) / 55, np.arange(1, 11)[[3, 9, 0, 5, 7, 1, 8, 2, 6, 4]] / 55
    covariance = correlated(10, 0.5)
    return {
        "Gaussian shift, 1": independent(stats.norm(1), stats.norm(), 1),
        "Cauchy, 1": task(columns(stats.cauchy(2), 1), columns(stats.cauchy(), 1), np.log(2)),
        "nested uniform, 1": independent(stats.uniform(), stats.uniform(0, 2), 1),
        "10 symbols, 1": task(
            lambda rng, n: rng.choice(10, n, p=p),
            lambda rng, n: rng.choice(10, n, p=q),
            stats.entropy(p, q),
        ),
        "equal, 10": independent(stats.laplace(), stats.laplace(), 10),
        "Gaussian shift, 10": independent(stats.norm(0.6), stats.norm(), 10),
        "Gaussian correlation, 10": task(
            joint(stats.multivariate_normal(cov=covariance)),
            columns(stats.norm(), 10),
            -np.linalg.slogdet(covariance)[1] / 2,
        ),
        "exponential, 10": independent(stats.expon(), stats.expon(scale=1.7), 10),
        "Gaussian to Laplace, 10": independent(stats.norm(), stats.laplace(), 10),
        "beta to uniform, 10": independent(stats.beta(2, 2), stats.uniform(), 10),
        "Student ν=4, 10": task(
            joint(student(1)), joint(student(3)), stats.f(10, 4).expect(log_ratio)
        ),
        "four clusters, 2": task(corners(0.9), corners(0.5), stats.entropy([9, 1], [1, 1])),
        "Gaussian to banana, 3": task(columns(stats.norm(), 3), banana, 0.7**2),
        "log-normal correlation, 10": task(
            lambda rng, n: np.exp(stats.multivariate_normal(cov=covariance).rvs(n, rng)),
            columns(stats.lognorm(1), 10),
            -np.linalg.slogdet(covariance)[1] / 2,
        ),
    }
