"""Derivatives at zeros are those of the polynomial that sums over paths; the rest, differences."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from fejax.latent import HMM, Bernoulli, Categorical, Gaussian, Mixture, Poisson, em, hmm, mixture

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
DATA = RNG.normal(size=60) + np.repeat([-1.5, 1.5], 30)
START = Mixture([0.5, 0.5], Gaussian().components([-1.0, 1.0]))
ONWARD = np.array([[0.7, 0.3, 0], [0, 0.6, 0.4], [0, 0, 1]])


def differences(fn, x, h=1e-4):
    return np.stack([(fn(x + d) - fn(x - d)) / (2 * h) for d in h * np.eye(len(x))], -1)


def assert_slope(fn, x, expected):
    assert_allclose(jax.jit(jax.jacfwd(fn))(x), differences(expected, x), rtol=1e-4, atol=1e-4)


def assert_two_derivatives(fn, x, expected=None, tol=1e-4):
    expected = expected or jax.jit(fn)

    def first(x):
        return (jax.jacrev(fn)(x),) * 2

    second, found = jax.jit(jax.jacfwd(first, has_aux=True))(x)
    assert_allclose(found, differences(expected, x), rtol=tol, atol=tol)
    curvature = differences(lambda x: differences(expected, x), x)
    assert_allclose(second, curvature, rtol=10 * tol, atol=10 * tol)


@pytest.mark.slow
def test_a_weight_of_zero_has_its_one_sided_slope():
    rows, components = np.array([0.2, 1.5, -0.4]), Gaussian().components([0.0, 1.0])

    def total(e):
        return Mixture(jnp.array([1 - e, e]), components).log_prob(rows).sum()

    slopes = np.exp(rows - 0.5) - 1
    assert_allclose(jax.grad(total)(0.0), slopes.sum(), rtol=1e-5)
    assert_allclose(jax.hessian(total)(0.0), -np.sum(slopes**2), rtol=1e-5)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("family", "table", "density"),
    [
        (Poisson(), lambda p: p, lambda p, x: p**x * np.exp(-p) / special.factorial(x)),
        (Categorical(2), lambda p: jnp.stack([1 - p, p], -1), lambda p, x: np.where(x, p, 1 - p)),
    ],
    ids=["poisson", "categorical"],
)
@pytest.mark.slow
def test_rates_and_probabilities_of_zero_have_derivatives(family, table, density):
    rows = np.array([[0, 1], [1, 1], [0, 0], [2 if family == Poisson() else 1, 0]])

    def found(x):
        model = Mixture([0.4, 0.6], table(x.reshape(2, 2)), family)
        return jnp.append(model.log_prob(rows), model.responsibilities(rows)[:, 0])

    def expected(x):
        joint = density(x.reshape(2, 2), rows[:, None]).prod(-1) * [0.4, 0.6]
        return np.append(np.log(joint.sum(1)), joint[:, 0] / joint.sum(1))

    check = assert_two_derivatives if family == Poisson() else assert_slope
    check(found, np.array([0, 0, 0.3, 0.6]), expected)


def over_paths(initial, transitions, likelihoods):
    """The log-likelihood and the marginals."""
    time, k = likelihoods.shape
    paths = np.array(list(itertools.product(range(k), repeat=time)))
    weights = initial[paths[:, 0]] * transitions[paths[:, :-1], paths[:, 1:]].prod(1)
    weights *= likelihoods[np.arange(time), paths].prod(1)
    return np.log(weights.sum()), np.tensordot(weights / weights.sum(), np.eye(k)[paths], 1)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("method", "check"),
    [
        pytest.param("filter", assert_two_derivatives, marks=pytest.mark.slow),
        pytest.param("smooth", assert_slope, marks=pytest.mark.slow),
    ],
)
def test_the_passes_have_derivatives_at_zeros(method, check):
    values = np.random.default_rng(1).normal(size=(4, 3))

    def chain(x):
        moved = x[0] * np.array([[-1, 0, 1], [0, 0, 0], [0, 0, 0]]) + x[1] * (1 / 3 - np.eye(3))
        return np.array([1, 0, 0]) + x[2] * np.array([-2, 1, 1]), ONWARD + moved, values * x[3]

    def found(x):
        beliefs = getattr(hmm, method)(*chain(x))
        return jnp.append(beliefs.probs[1], -beliefs.free_energy)

    def expected(x):
        *probs, logs = chain(x)
        marginals = over_paths(*probs, np.exp(logs[: 2 if method == "filter" else 4]))[1]
        return np.append(marginals[1], over_paths(*probs, np.exp(logs))[0])

    check(found, np.array([0, 0, 0, 1.0]), expected)


def test_a_model_has_a_slope_in_zeros_of_its_emissions_and_transitions_at_once():
    symbols = np.array([0, 1, 1, 0, 1])

    def parts(e):
        emissions = np.array([0, 0.5, 0.9]) + e * np.array([1, 0, 0])
        return np.array([1.0, 0, 0]), ONWARD + e * (1 / 3 - ONWARD), emissions

    def expected(e):
        *probs, emissions = parts(e)
        return over_paths(*probs, np.where(symbols[:4, None], emissions, 1 - emissions))[0]

    found = jax.jacfwd(lambda e: HMM(*parts(e), Bernoulli()).log_prob(symbols, lengths=4))(0.0)
    assert_allclose(found, (expected(1e-6) - expected(-1e-6)) / 2e-6, rtol=1e-5)


@pytest.mark.slow
def test_a_mask_cancels_slopes_that_are_too_steep_for_float32():
    values = -300.0 * (1 - np.eye(3)[[0, 2, 2, 0, 2, 2]])

    def loss(logits):
        transitions = jax.nn.softmax(jnp.where(ONWARD > 0, logits, -jnp.inf))
        return hmm.filter([1, 0, 0], transitions, values).free_energy

    # One path has all of the weight: 0, 1, 2, 2, 2, 2. Its rival 0, 0, 0, 0, ... costs 300 more.
    expected = [[0.5, -0.5, 0], [0, 0.5, -0.5], [0, 0, 0]]
    assert_allclose(jax.grad(loss)(jnp.zeros((3, 3))), expected, atol=1e-5)


def test_a_zero_is_flat_below_one_degree_and_infinitely_steep_above():
    def share(e, temperature):
        model = Mixture(jnp.array([1 - e, e]), START.components)
        return model.responsibilities([0.5], temperature)[0, 1]

    slopes = [jax.grad(share)(0.0, temperature) for temperature in (0.0, 0.5, 1.0, 2.0)]
    assert_allclose(slopes, [0, 0, np.e, np.inf], rtol=1e-6)


@pytest.mark.usefixtures("float64")
@pytest.mark.slow
def test_a_fit_has_two_derivatives():
    def outputs(x):
        family, data = Gaussian("diagonal"), DATA + x[1] * DATA**2
        start = Mixture(START.weights, family.components([-1.0, 1.0]), family)
        fit = mixture.fit(KEY, data, 2, x[0], init=start, tol=1e-28)
        return jnp.stack([fit.free_energy, fit.bic, fit.params.components.means[0, 0]])

    assert_two_derivatives(outputs, np.array([0.9, 0.0]), tol=2e-3)


def log_joint(mean, y):
    return jax.scipy.stats.norm.logpdf(y, mean[None])


def shrunk_mean(mean, y, q):
    return q[:, 0] @ y / (q.sum() + 2)


@pytest.mark.slow
def test_a_row_of_no_weight_has_the_influence_of_its_own_value():
    rows, weights = np.array([0.0, 1, 2, 7]), jnp.array([1.0, 1, 1, 0])

    def outputs(weights):
        fit = mixture.fit(KEY, rows, 1, weights=weights)
        own = em.fit(log_joint, 0.0, rows, m_step=shrunk_mean, weights=weights)
        return fit.params.components.means[0, 0], fit.log_likelihood, own.params, own.free_energy

    found = jax.jvp(outputs, (weights,), (1 - weights,))[1]
    # The shrunk mean does not minimise the free energy, so its own movement counts.
    movement = (7 - 0.6) / 5
    total = -stats.norm(0.6).logpdf(7) - np.sum(rows[:3] - 0.6) * movement
    assert_allclose(found, [2, stats.norm(1, (2 / 3) ** 0.5).logpdf(7), movement, total], rtol=1e-4)


@pytest.mark.slow
def test_what_is_not_a_fixed_point_has_nan_for_a_derivative():
    def outputs(scale):
        unfinished = mixture.fit(KEY, DATA * scale, 2, init=START, max_steps=1)
        fit = em.fit(log_joint, 0.0, DATA * scale, optimizer=optax.sgd(0.5))
        return unfinished.params.weights[0], fit.history[1], fit.params, fit.free_energy

    *unknown, slope = jax.jit(jax.jacfwd(outputs))(1.0)
    assert np.isnan(unknown).all()
    assert_allclose(slope, 60 * DATA.var(), rtol=1e-4)


@pytest.mark.slow
def test_online_em_has_nan_for_a_slope_in_a_probability_of_zero_and_keeps_the_others():
    def outputs(x):
        start = Mixture(jnp.array([1 - x[0], x[0]]), START.components)
        state = mixture.init(KEY, DATA, 2, init=START).replace(params=start)
        state = mixture.step(state, DATA, weights=jnp.ones(60).at[0].set(x[1]), rate=1)
        return jnp.stack([state.free_energy, state.params.components.means[0, 0]])

    slopes = jax.jacrev(outputs)(jnp.zeros(2))
    assert np.isnan(slopes[:, 0]).all()
    rows = np.stack([(DATA + 1) ** 2 / 2, DATA])
    assert_allclose(slopes[:, 1], (rows[:, 0] - rows[:, 1:].mean(1)) / 59, rtol=1e-3)


def test_a_value_that_is_held_fixed_passes_on_the_derivative_of_its_start():
    def log_joint(params, y):
        return -((y - params["held"] - params["free"])[None] ** 2 + params["held"] ** 2) / 2

    def m_step(params, y, q):
        return params | {"free": (params["free"] + y.mean() - params["held"]) / 2}

    def outputs(start):
        parts = {"free": optax.sgd(0.5), "held": optax.set_to_zero()}
        frozen = optax.partition(parts, {name: name for name in parts})
        fit = em.fit(log_joint, start, DATA, m_step=m_step)
        other = em.fit(log_joint, start, DATA, optimizer=frozen)
        return jnp.stack([*fit.params.values(), fit.free_energy / 60, other.free_energy / 60])

    slopes = jax.jit(jax.jacrev(outputs))({"free": 1.0, "held": 2.0})
    assert_allclose(slopes["held"], [-1, 1, 2, 2], atol=1e-3)
    assert_allclose(slopes["free"], 0, atol=1e-3)


def test_online_em_is_differentiable_in_its_start():
    def mean(first):
        start = Mixture([1.0], Gaussian().components(first[None]))
        return mixture.init(KEY, DATA, 1, init=start).free_energy

    assert_allclose(jax.grad(mean)(2.0), 2 - DATA.mean(), rtol=1e-5)
