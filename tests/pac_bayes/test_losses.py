"""Certificates for a user's bounded loss."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from fejax import ConvergenceWarning, DiagonalGaussian, Status, pac_bayes
from tests._base import modules
from tests.pac_bayes import exact

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
N, WEIGHTS, NOISE = 200, np.array([1.0, -0.5]), 0.3
CORNERS = np.array(list(itertools.product([-1.0, 1.0], repeat=2)))
LOW, HIGH = SPAN = -300.0, 700.7


def linear(weights, x):
    return x @ weights


def bell(output, target):
    return LOW - (HIGH - LOW) * jnp.expm1(-((output - target) ** 2) / 2)


def expected_bell(q, x, y, noise):
    """The error is Gaussian at each row, so `bell` has a mean in closed form."""
    mean, variance = x @ np.float64(q.mean) - y, x**2 @ np.float64(q.stddev) ** 2 + noise**2
    return HIGH - (HIGH - LOW) * np.mean(
        np.exp(-(mean**2) / (2 + 2 * variance)) / np.sqrt(1 + variance)
    )


def true_risk(q):
    return expected_bell(q, CORNERS, CORNERS @ WEIGHTS, NOISE)


def sample(*shape):
    x = CORNERS[RNG.integers(4, size=shape)]
    return x, x @ WEIGHTS + NOISE * RNG.normal(size=shape)


def train(x, y, network=(linear, np.zeros(2)), **options):
    defaults = {"loss": bell, "loss_range": SPAN, "prior_fraction": 0, "num_steps": 500}
    return pac_bayes.train(KEY, network, x, y, **defaults | options)


X, Y = sample(N)


@pytest.fixture(scope="module")
def trained():
    return train(X, Y)


@pytest.mark.slow
def test_a_certificate_is_its_formula_over_the_range_and_near_the_true_risk(trained):
    c = jax.tree.map(float, pac_bayes.certify(KEY, trained, delta=0.05, num_passes=100))
    assert c.risk == pytest.approx(expected_bell(trained.posterior, X, Y, 0), abs=2)
    assert c.prior_risk == pytest.approx(float(bell(0, Y).mean()), abs=0.05)
    unit = exact.inverse((c.risk - LOW) / (HIGH - LOW), np.log(40) / (100 * N))
    unit = exact.bounds(unit, c.kl + c.log_num_priors, N, 0.025, 1.0)["kl"]
    assert 0 <= c.bound - (LOW + (HIGH - LOW) * unit) < 0.05
    assert true_risk(trained.posterior) < c.bound < true_risk(trained.posterior) + 200
    assert trained.history[-1] == pytest.approx(c.bound, abs=25)
    outputs = pickle.loads(pickle.dumps(trained.replace(loss=None, network=None)))
    np.testing.assert_allclose(
        outputs.replace(network=trained.network).predict(KEY, X), X @ WEIGHTS, atol=0.7
    )


@pytest.mark.slow
def test_over_many_samples_both_bounds_fail_no_more_often_than_their_delta():
    def run(key, x, y):
        trained = train(x, y, prior_fraction=0.5, prior_steps=600, num_steps=50)
        return trained.posterior, trained.rows, pac_bayes.certify(key, trained, delta=0.4)

    x, y = sample(200, 40)
    q, rows, c = jax.device_get(jax.jit(jax.vmap(run))(jax.random.split(KEY, 200), x, y))
    members = [DiagonalGaussian(*parts) for parts in zip(q.mean, q.scale, strict=True)]
    empirical = [expected_bell(members[i], x[i, r], y[i, r], 0) for i, r in enumerate(rows)]
    assert np.mean(~(c.risk_bound >= empirical)) <= 0.2
    assert np.mean(~(c.bound >= list(map(true_risk, members)))) <= 0.4
    assert np.mean(c.risk - empirical) == pytest.approx(0, abs=1)


def squared(output, target):
    return (output - target) ** 2


def test_a_loss_that_leaves_its_range_only_under_rare_draws_is_an_error(trained):
    def certify(trained):
        return pac_bayes.certify(KEY, trained, delta=0.05, loss=squared, loss_range=(0, 1000))

    assert squared(trained.predict(KEY, X), Y).max() < 10
    with pytest.raises(ValueError, match=r"outside loss_range = \(0.0, 1000.0\)"):
        certify(trained)
    c = jax.jit(certify)(trained)
    assert np.isnan([c.bound, c.risk, c.risk_bound, c.prior_bound]).all()


@pytest.mark.slow
def test_rounding_is_no_violation_and_an_undefined_loss_is_one(trained):
    def ramp(output, target):
        margin = output * target
        return jax.nn.relu(0.7 - margin) - jax.nn.relu(-margin)

    assert pac_bayes.certify(KEY, trained, delta=0.05, loss=ramp, loss_range=(0, 0.7)).bound < 0.7
    worst = pac_bayes.certify(KEY, trained, delta=0.05, loss=lambda *_: 0.7, loss_range=(0, 0.7))
    assert worst.bound == pytest.approx(0.7)
    with pytest.raises(ValueError, match="reached nan"):
        pac_bayes.certify(KEY, trained, delta=0.05, loss=lambda o, t: jnp.minimum(jnp.sqrt(o), 1))


@pytest.mark.slow
def test_training_refuses_a_loss_outside_its_range_and_names_a_flat_one():
    def clipped(output, target):
        return jnp.minimum(squared(output, target), 1)

    with pytest.raises(ValueError, match="outside loss_range"):
        train(X, Y, loss=squared, loss_range=(0, 1))
    status = jax.jit(lambda y: train(X, y, loss=squared, loss_range=(0, 1)).status)(Y)
    assert status == Status.INVALID
    far, options = X @ [5, 0], {"loss": clipped, "loss_range": (0, 1)}
    with pytest.warns(ConvergenceWarning, match="surrogate"):
        train(X, far, **options)
    trained = train(X, far, **options, surrogate=squared, num_steps=2000)
    np.testing.assert_allclose(trained.posterior.mean, [5, 0], atol=0.3)


@pytest.mark.slow
def test_an_nnx_network_regresses_on_a_frame_of_targets_matched_by_index():
    def loss(output, target):
        return jnp.minimum(jnp.abs(output - target), 2).mean()

    nnx = modules.nnx()
    targets = pd.DataFrame({"u": Y, "v": -Y}).sample(frac=1, random_state=0)
    options = {"loss": loss, "loss_range": (0, 2), "prior_fraction": 0.5}
    trained = train(pd.DataFrame(X), targets, nnx.Linear(2, 2, rngs=nnx.Rngs(0)), **options)
    x, y = sample(N)
    error = loss(trained.predict(KEY, x), np.stack([y, -y], 1))
    assert error < pac_bayes.certify(KEY, trained, delta=0.05).bound < 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": None}, "Pass `loss` too"),
        ({"loss": "squared"}, "loss is a str"),
        ({"loss_range": (1, 0)}, "low < high"),
        ({"loss": lambda output, target: jnp.ones(2)}, r"returns shape \(2,\) for one example"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        train(X, Y, **options)
