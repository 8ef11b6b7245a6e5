import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fejax
from fejax import latent, maxent, pac_bayes, variational

KEY = jax.random.key(0)
TEMPERATURES = jnp.array([0.5, 1.0, 2.0])
POINTS = np.random.default_rng(0).normal(size=(40, 2)) + 6 * (np.arange(40)[:, None] // 20)


def assert_answers_for_each_member(sweep, ask):
    answers = ask(sweep)
    for i, member in enumerate(sweep):
        own = jax.tree.map(lambda leaf, i=i: leaf[i], answers)
        chex.assert_trees_all_close(own, ask(member), rtol=1e-4, atol=1e-5)


def test_a_sweep_has_a_length_and_members_however_it_was_made():
    losses = jnp.arange(100)[:, None] < jnp.array([10, 20])

    def posterior(temperature):
        return pac_bayes.gibbs_posterior(losses, temperature, delta=0.05)

    for sweep in (posterior(TEMPERATURES), jax.vmap(posterior)(TEMPERATURES)):
        assert (len(sweep), len(list(sweep)), len(sweep[1:]), len(sweep[[0, 2]])) == (3, 3, 2, 2)
        chex.assert_trees_all_close(sweep[-1], posterior(2.0), rtol=1e-5)
        assert len(sweep[sweep.temperature > 0.7]) == 2
        assert jax.jit(lambda sweep: sweep[sweep.bound.argmin()].bound)(sweep) == sweep.bound.min()


def test_an_index_outside_the_sweep_is_an_error_and_a_single_result_has_none():
    sweep = fejax.solve_temperature([0.0, 1.0], energy=[[0.1, 0.25]])
    assert_allclose(sweep[0, 1].temperature, 1 / np.log(3), rtol=1e-5)
    assert sweep[..., 1].temperature.shape == (1,)
    for index in (1, (0, 0, 0)):
        with pytest.raises(IndexError):
            sweep[index]
    assert sweep[0][0]
    with pytest.raises(TypeError, match="single result"):
        sweep[0][0][0]


def test_a_sweep_prints_as_a_short_table():
    sweep = fejax.optim.Minimum(
        jnp.zeros((2, 5)),
        jnp.array([1 / 3, 2]),
        jnp.zeros(2),
        status=jnp.arange(0, 4, 2),
        num_steps=7,
    )
    assert repr(sweep).splitlines() == [
        "Minimum, a sweep of 2, also with params",
        "      status  num_steps     value  gap",
        "0  CONVERGED          7  0.333333    0",
        "1  MAX_STEPS          7         2    0",
    ]
    assert len(repr(fejax.thermodynamics([0, 1], np.arange(500))).splitlines()) == 15


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda t: fejax.DiagonalGaussian({"w": t * jnp.ones(3), "b": t}, t),
        lambda t: fejax.FullGaussian({"w": t * jnp.ones(3), "b": t}, t * jnp.tri(4)),
        lambda t: fejax.LowRankGaussian({"w": t * jnp.ones(3), "b": t}, t, jnp.ones((4, 2))),
    ],
)
def test_a_sweep_of_gaussians_answers_for_each_member(make):
    sweep, other = jax.vmap(make)(TEMPERATURES), make(0.7)

    @jax.jit
    def ask(q):
        densities = q.log_prob(other.mean), q.sample_and_log_prob(KEY, 2)
        return q.stddev, q.covariance, q.entropy(), q.kl_divergence(other), densities

    assert_answers_for_each_member(sweep, ask)
    assert_allclose(sweep.kl_divergence(sweep), np.zeros(3), atol=1e-5)
    assert_allclose(jax.vmap(lambda q: q.entropy())(sweep), sweep.entropy())


def test_one_gaussian_over_a_matrix_is_no_sweep_and_can_still_be_mapped_over():
    q, each = fejax.DiagonalGaussian(jnp.zeros((3, 2))), np.log(2 * np.pi * np.e)
    assert_allclose(q.entropy(), 3 * each, rtol=1e-6)
    by_row = jax.vmap(lambda q: q.entropy(), (fejax.DiagonalGaussian(0, None),))(q)
    assert_allclose(by_row, [each] * 3, rtol=1e-6)


@pytest.mark.slow
def test_a_sweep_of_posteriors_has_each_ones_spread_entropy_and_draws():
    sweep = jax.vmap(
        lambda t: variational.fit(KEY, lambda x: x @ x / 2, np.ones(2), t, family="diagonal")
    )(TEMPERATURES)
    assert_allclose(sweep.q.stddev, np.sqrt(TEMPERATURES)[:, None] * np.ones(2), rtol=0.02)
    assert_allclose(sweep.q.entropy(), np.log(2 * np.pi * np.e * TEMPERATURES), atol=0.04)
    assert_array_equal(sweep.draws(KEY, 5)["params"][1], sweep[1].draws(KEY, 5)["params"])


@pytest.mark.slow
def test_sweeps_of_fitted_models_answer_for_each_member():
    def ask_mixture(fit):
        model = fit.params
        answers = model.log_prob(POINTS), model.labels(POINTS), model.sample(KEY, 3)
        return fit.bic, model.components.covariances, answers

    def ask_chain(model):
        return model.smooth(POINTS), model.viterbi(POINTS), model.num_parameters

    sweep = jax.vmap(lambda t: latent.mixture.fit(KEY, POINTS, 2, t))(TEMPERATURES)
    assert_answers_for_each_member(sweep, ask_mixture)
    chains = jax.vmap(lambda m: latent.HMM(m.weights, jnp.eye(2) / 2 + 0.25, m.components))
    assert_answers_for_each_member(chains(sweep.params), ask_chain)


@pytest.mark.slow
def test_a_sweep_of_maximum_entropy_fits_scores_distant_points_for_each_member():
    features = POINTS + 1e9
    sweep = jax.vmap(lambda t: maxent.fit(features, 1e9 + np.full(2, 2.5), POINTS[:, 0] ** 2 + t))(
        TEMPERATURES
    )
    priors = POINTS[:, 0] ** 2 + TEMPERATURES[:, None]
    ratios = sweep.probs / (priors / priors.sum(1, keepdims=True))
    assert_allclose(sweep.score(features), np.log(ratios), atol=1e-4)
