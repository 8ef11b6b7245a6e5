import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import fejax
from fejax.latent import em

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=300) + np.where(RNG.random(300) < 0.3, -2, 2)
START = {"means": [-0.5, 0.5], "weights": [0.5, 0.5]}


def log_joint(params, y):
    return jnp.log(params["weights"]) + jax.scipy.stats.norm.logpdf(y, params["means"])


def m_step(params, y, q):
    return {"means": (q * y[:, None]).sum(0) / q.sum(0), "weights": q.sum(0) / q.sum()}


def optimum(temperature, weights=1):
    def free_energy(x):
        joint = np.log([x[2], 1 - x[2]]) + stats.norm.logpdf(DATA[:, None], x[:2])
        return -temperature * np.sum(weights * special.logsumexp(joint / temperature, 1))

    return optimize.minimize(free_energy, [-2, 2, 0.3], method="Nelder-Mead", tol=1e-9)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_a_closed_form_m_step_minimises_the_free_energy(temperature):
    weights = np.arange(300) % 3
    fit = em.fit(log_joint, START, DATA, temperature, m_step=m_step, weights=weights)
    best = optimum(temperature, weights)
    assert_allclose([*fit.params["means"], fit.params["weights"][0]], best.x, atol=1e-3)
    assert_allclose(fit.free_energy, best.fun, rtol=1e-6)
    with pytest.raises(NotImplementedError, match="no BIC"):
        _ = fit.aic


@pytest.mark.slow
@pytest.mark.parametrize("for_means", [optax.adam(0.1), optax.sgd(30.0)], ids=["adam", "too_fast"])
def test_a_gradient_m_step_descends_to_the_same_optimum(for_means):
    transforms = {"means": for_means, "weights": fejax.exponentiated_gradient(1.0)}
    optimizer = optax.partition(transforms, {name: name for name in START})
    fit, best = em.fit(log_joint, START, DATA, optimizer=optimizer), optimum(1.0)
    assert_allclose(fit.free_energy, best.fun, rtol=2e-6)
    assert_allclose(fit.params["weights"], [best.x[2], 1 - best.x[2]], atol=2e-3)
    assert np.diff(fit.history).max() < 1e-6 * fit.free_energy


def test_public_steps_follow_the_fit():
    state, fit = em.init(START), em.fit(log_joint, START, DATA, m_step=m_step)
    for expected in fit.history[:3]:
        state = em.step(state, log_joint, DATA, m_step=m_step)
        assert_allclose(300 * state.free_energy, expected, rtol=1e-6)


def test_a_changed_global_is_seen_and_does_not_compile_again(compilations):
    def shifted(params, y):
        return log_joint(params, y - offset)

    offset = np.zeros(1)
    first = em.fit(shifted, START, DATA, m_step=m_step).free_energy
    offset, before = np.ones(1), compilations()
    second = em.fit(shifted, START, DATA, m_step=m_step).free_energy
    assert compilations() == before
    assert second > first + 50


def test_moving_the_data_moves_the_means_as_much():
    def means(offset):
        return em.fit(log_joint, START, DATA + offset, m_step=m_step).params["means"]

    assert_allclose(jax.jacfwd(means)(0.0), [1, 1], rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "data", "options", "message"),
    [
        (log_joint, DATA, {}, "exactly one of"),
        (log_joint, [1.0, np.nan], {"m_step": m_step}, "not finite"),
        (lambda *a: log_joint(*a).sum(), DATA, {"m_step": m_step}, "each latent state"),
        (log_joint, DATA, {"m_step": lambda *a: m_step(*a)["means"]}, "m_step returns"),
        (log_joint, (DATA, DATA[1:]), {"m_step": m_step}, "same rows"),
        (lambda *a: log_joint(*a) * jnp.nan, DATA, {"m_step": m_step}, "met NaN"),
    ],
)
def test_bad_input_is_named(function, data, options, message):
    with pytest.raises(ValueError, match=message):
        em.fit(function, START, data, **options)


def test_data_weights_and_args_are_matched_by_label():
    x, weights = pd.Series(DATA), pd.Series(np.arange(300.0))
    y, offsets = 2 * x + np.sin(weights), np.cos(weights)

    def log_joint(slope, row, _):
        return -((row[1] - slope[None] * row[0]) ** 2)

    def m_step(slope, data, q, offsets):
        return q[:, 0] @ (data[0] * (data[1] - offsets)) / (q[:, 0] @ data[0] ** 2)

    late, light, moved = (
        a.sample(frac=1, random_state=i) for i, a in enumerate((y, weights, offsets))
    )
    fit = em.fit(log_joint, 0.0, (x, late), m_step=m_step, weights=light, args=(moved,))
    assert_allclose(fit.params, weights @ (x * (y - offsets)) / (weights @ x**2), rtol=1e-5)


def test_a_parameter_that_the_m_step_holds_fixed_does_not_spoil_derivatives():
    def holding(params, y, q):
        return m_step(params, y, q) | {"weights": params["weights"]}

    def means(offset):
        return em.fit(log_joint, START, DATA + offset, m_step=holding).params["means"].sum()

    assert_allclose(jax.grad(means)(0.0), 2, rtol=1e-4)
