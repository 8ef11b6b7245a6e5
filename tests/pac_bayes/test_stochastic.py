import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import linen
from scipy.stats import norm

from fejax import DiagonalGaussian, Status, pac_bayes
from fejax.pac_bayes import stochastic
from tests._base import modules
from tests.pac_bayes import exact

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
N, DELTA = 1000, 0.05


def clusters(size):
    labels = RNG.integers(2, size=size)
    return np.float32(RNG.normal(size=(size, 2)) + 2.0 * labels[:, None] - 1), labels


def linear(weights, x):
    return x @ weights


X, LABELS = clusters(N)
LINEAR = linear, np.array([0.3, -0.3])
SHORT = {"num_steps": 300, "prior_steps": 600, "batch_size": 128}


@pytest.fixture(scope="module")
def learnt():
    return pac_bayes.train(KEY, LINEAR, X, LABELS, **SHORT)


@pytest.fixture(scope="module")
def free():
    return pac_bayes.train(KEY, LINEAR, X, LABELS, prior_fraction=0, **SHORT)


def exact_risk(q, x, labels):
    """Under Gaussian weights, the one logit is Gaussian."""
    margin = (2 * labels - 1) * (x @ np.float64(q.mean))
    return norm.cdf(-margin / np.sqrt(x**2 @ np.float64(q.stddev) ** 2)).mean()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "n"), [("learnt", 300), ("free", N)])
def test_a_certificate_is_the_formula_of_its_parts_and_holds(kind, n, request):
    trained = request.getfixturevalue(kind)
    c = jax.tree.map(float, pac_bayes.certify(KEY, trained, delta=DELTA, num_candidates=2))
    (m, s), (m0, s0) = (np.float64([q.mean, q.stddev]) for q in (trained.posterior, trained.prior))
    kl = np.sum(np.log(s0 / s) + (s**2 + (m - m0) ** 2) / (2 * s0**2) - 0.5)
    assert kl <= c.kl <= kl * 1.001 + 1e-5
    assert (c.n, c.num_draws) == (n, n)
    assert [c.bound_delta, c.monte_carlo_delta] == pytest.approx([DELTA / 4] * 2)
    assert c.log_num_priors == pytest.approx(np.log(128) if kind == "free" else 0)
    risk = exact.inverse(c.risk, np.log(4 / DELTA) / n)
    truth = exact.bounds(risk, kl + c.log_num_priors, n, DELTA / 4, 1.0)["kl"]
    assert truth <= c.bound <= truth + 1e-4
    rows = np.asarray(trained.rows)
    assert c.prior_risk == pytest.approx(np.mean((X[rows] @ m0 > 0) != LABELS[rows]))
    assert c.prior_bound == pytest.approx(exact.inverse(c.prior_risk, np.log(2 / DELTA) / n), 1e-5)
    # The best classifier errs at a rate of 0.079.
    assert exact_risk(trained.posterior, *clusters(100_000)) < c.bound < 0.27


def test_training_pays_the_kl_that_the_certificate_does():
    base = DiagonalGaussian({"a": np.float32([1, -2]), "b": np.float32(3)}, {"a": 0.5, "b": 2.0})
    whitened = stochastic._Whitened(np.float32([0.5, 1, -2]), np.float32([0.3, -1, 0]), None)

    def divergence(whitened):
        posterior, prior = stochastic._gaussians(base, whitened)
        return whitened.kl(), posterior.kl_divergence(prior)

    assert np.allclose(*jax.jit(divergence)(whitened), rtol=1e-6)


@pytest.mark.slow
def test_the_prior_does_not_depend_on_the_examples_in_the_bound(learnt):
    rows = np.asarray(learnt.rows)
    assert len(set(rows)) == 300
    x, labels = X.copy(), LABELS.copy()
    x[rows], labels[rows] = clusters(300)
    other = pac_bayes.train(KEY, LINEAR, x, labels, **SHORT)
    np.testing.assert_array_equal(other.prior.mean, learnt.prior.mean)
    np.testing.assert_array_equal(other.prior.scale, learnt.prior.scale)
    np.testing.assert_array_equal(other.data[0], x[rows])
    assert not np.array_equal(other.posterior.mean, learnt.posterior.mean)


@pytest.mark.slow
def test_a_prior_free_of_data_keeps_its_mean_and_takes_its_scale_from_the_grid(free):
    np.testing.assert_array_equal(free.prior.mean, np.float32(LINEAR[1]))
    index = 8 * np.log2(free.prior.scale / 0.3)
    assert -64 <= round(index) < 64
    assert index == pytest.approx(round(index), abs=1e-4)


@pytest.mark.slow
def test_the_monte_carlo_bound_fails_no_more_often_than_its_delta(free):
    wide = free.replace(posterior=DiagonalGaussian(jnp.ones(2), 1.0))
    keys = jax.random.split(KEY, 2000)
    c = jax.vmap(lambda key: pac_bayes.certify(key, wide, delta=0.4, num_passes=2))(keys)
    truth = exact_risk(wide.posterior, X, LABELS)
    assert np.mean(c.risk_bound < truth) <= 0.2
    # Independent draws scatter no more than coin flips. Draws that rows share would.
    assert np.std(c.risk) < np.sqrt(truth * (1 - truth) / (2 * N))
    assert np.mean(c.risk) == pytest.approx(truth, abs=1e-3)


@pytest.mark.slow
def test_a_result_pickles_and_an_undefined_output_is_an_error(learnt):
    copy = pickle.loads(pickle.dumps(learnt.replace(network=None))).replace(network=learnt.network)
    np.testing.assert_array_equal(copy.predict(KEY, X), learnt.predict(KEY, X))
    broken = learnt.replace(data=(learnt.data[0] * jnp.nan, learnt.data[1]))
    assert pac_bayes.certify(KEY, broken, delta=DELTA).bound == 1


def test_a_data_frame_and_named_classes_give_the_same_classifier(learnt):
    frame, names = pd.DataFrame(X, columns=["u", "v"]), np.array(["no", "yes"])[LABELS]
    shuffled = pd.Series(pd.Categorical(names)).sample(frac=1, random_state=0)
    named = pac_bayes.train(KEY, LINEAR, frame, shuffled, **SHORT)
    assert named.classes == ("no", "yes")
    np.testing.assert_array_equal(named.predict(KEY, frame[["v", "u"]]), learnt.predict(KEY, X))


class Convolutional(linen.Module):
    @linen.compact
    def __call__(self, x):
        options = {"use_bias": False, "kernel_init": linen.initializers.constant(0.5)}
        x = linen.Conv(2, (2,), **options)(x[..., None]).reshape(len(x), -1)
        return linen.Dense(1, **options)(linen.Dropout(0.1, deterministic=False)(x))


def nnx_linear():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    return nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, use_bias=False, rngs=nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.parametrize("make", [Convolutional, nnx_linear])
def test_flax_modules_are_certified(make):
    trained = pac_bayes.train(KEY, make(), X, LABELS, prior_fraction=0, **SHORT)
    x, labels = clusters(N)
    error = np.mean(trained.predict(jax.random.PRNGKey(0), x) != labels)
    assert error < pac_bayes.certify(KEY, trained, delta=DELTA).bound < 0.4


@pytest.mark.slow
@modules.both_libraries
def test_batch_statistics_come_from_the_prior_s_examples_alone(library):
    x, network = 50 * X + 500, modules.mlp(library, 2, 2)
    options = SHORT | {"prior_steps": 200}
    trained = pac_bayes.train(KEY, network, x, LABELS, **options)
    certificate = pac_bayes.certify(KEY, trained, delta=DELTA)
    # The best classifier errs at a rate of 0.079.
    assert certificate.prior_risk < 0.12
    assert np.mean(trained.predict(KEY, x) != LABELS) < certificate.bound < 0.35
    x[np.asarray(trained.rows)] = 50 * clusters(300)[0] + 500
    other = pac_bayes.train(KEY, network, x, LABELS, **options)
    states = (result.network.state(x) for result in (trained, other))
    np.testing.assert_array_equal(*map(jax.tree.leaves, states))
    with pytest.raises(ValueError, match="only from the prior's examples"):
        pac_bayes.train(KEY, network, x, LABELS, prior_fraction=0)


def test_accelerator_blocks_allow_for_activations(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    layers = [linen.Conv(32, (3, 3)), linen.relu, lambda x: x.mean((1, 2)), linen.Dense(10)]
    x = jax.ShapeDtypeStruct((60_000, 28, 28, 1), jnp.float32)
    labels = np.zeros(60_000)
    trained = jax.eval_shape(
        lambda x: pac_bayes.train(KEY, linen.Sequential(layers), x, labels, prior_fraction=0), x
    )
    compiled = jax.jit(lambda t: pac_bayes.certify(KEY, t, delta=DELTA)).lower(trained).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


def test_a_sweep_is_certified_and_called_member_by_member(learnt):
    mean = jax.tree.map(jnp.negative, learnt.posterior.mean)
    opposite = learnt.replace(
        posterior=learnt.posterior.replace(mean=mean), network=learnt.network.replace(params=mean)
    )
    sweep = jax.tree.map(lambda *leaves: jnp.stack(leaves), learnt, opposite)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(sweep.network(X), [-X @ mean, X @ mean], atol=1e-5)
    risks = [pac_bayes.certify(KEY, member, delta=DELTA).risk for member in (learnt, opposite)]
    np.testing.assert_allclose(pac_bayes.certify(KEY, sweep, delta=DELTA).risk, risks)


@pytest.mark.slow
def test_rbg_keys_work_and_no_key_is_reused():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
    with jax.debug_key_reuse(True):
        trained = pac_bayes.train(keys[0], LINEAR, X, LABELS, **SHORT)
        bound = pac_bayes.certify(keys[1], trained, delta=DELTA, num_passes=2).bound
        assert np.mean(trained.predict(keys[2], X) != LABELS) < bound < 0.27


def test_derivatives_of_training_and_of_counted_errors_raise(learnt):
    def bound(scale):
        posterior = learnt.posterior.replace(scale=scale)
        return pac_bayes.certify(KEY, learnt.replace(posterior=posterior), delta=DELTA).bound

    with pytest.raises(TypeError, match="certify has no derivative"):
        jax.grad(bound)(jnp.ones(2))
    with pytest.raises(TypeError, match="train has no derivative"):
        jax.grad(lambda x: pac_bayes.train(KEY, LINEAR, x, LABELS, **SHORT).history[-1])(X)


@pytest.mark.slow
def test_under_vmap_only_the_member_with_bad_labels_is_invalid():
    def outcome(labels):
        trained = pac_bayes.train(KEY, LINEAR, X, labels, prior_fraction=0, **SHORT)
        return trained.status, pac_bayes.certify(KEY, trained, delta=DELTA).bound

    status, bound = jax.jit(jax.vmap(outcome))(np.stack([LABELS, 2 * LABELS - 1]))
    assert status.tolist() == [Status.CONVERGED, Status.INVALID]
    assert bound[0] < 0.27
    assert np.isnan(bound[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": 2 * LABELS - 1}, "from 0 to 1"),
        ({"labels": LABELS / 2}, "whole numbers"),
        ({"labels": np.eye(2)[LABELS]}, "one-hot"),
        ({"labels": LABELS[1:]}, "one row for each example"),
        ({"x": X * np.nan}, "not finite"),
        ({"prior_fraction": 1.0}, "does not split"),
        ({"prior_scale": 0.0}, "prior_scale = 0"),
        ({"delta": 1.5}, "delta = 1.5"),
        ({"network": (lambda w, x: jnp.sum(x @ w), jnp.ones(2))}, "Return logits"),
    ],
)
def test_bad_input_raises(change, message):
    with pytest.raises(ValueError, match=message):
        pac_bayes.train(KEY, **{"network": LINEAR, "x": X, "labels": LABELS} | change)
