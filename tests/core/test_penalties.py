import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import expit, log_softmax

import fejax
from fejax import Tsallis, fenchel_young_loss, gibbs, min_free_energy
from tests.reference import Reference, central_difference, tsallis


class Capped(fejax.Penalty):
    limit: float = 2.0

    def divergence(self, q, prior):
        return (q - prior) ** 2 / prior / 2

    def weight(self, score, prior):
        return jnp.clip(prior * (1 + score), 0, self.limit * prior)


class FermiDirac(fejax.Penalty):
    def divergence(self, q, prior):
        return q * jnp.log(q / prior) + (2 * prior - q) * jnp.log(2 - q / prior)

    def weight(self, score, prior):
        return 2 * prior * jnp.exp(score) / (1 + jnp.exp(score))


def capped(limit):
    return Reference(
        Capped(limit),
        lambda s, p: np.clip(p * (1 + s), 0, limit * p),
        lambda q, p: (q - p) ** 2 / p / 2,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "known", [capped(2.0), Reference(FermiDirac(), lambda s, p: 2 * p * expit(s), None)]
)
def test_a_users_weight_may_level_off(known):
    q = gibbs([0, 1, 2, 3], [0, 1e-20, 1e-3], np.ones(4), penalty=known.penalty)
    assert_allclose(q, [[0.5, 0.5, 0, 0]] * 3, atol=1e-5)
    rng, temperatures = np.random.default_rng(0), [1e-6, 0.01, 0.1, 1, 100]
    for prior in (None, rng.gamma(1, size=30)):
        loss = np.append(rng.normal(size=29), np.inf).astype("f")
        expected = [known.gibbs(loss, t, prior) for t in temperatures]
        assert_allclose(
            gibbs(loss, temperatures, prior, penalty=known.penalty), expected, atol=1e-5
        )


def test_a_penalty_has_a_value_on_its_cap_and_is_infinite_past_it():
    minima = min_free_energy([0, 1, 2, 3], [0, 0.01], penalty=FermiDirac())
    assert_allclose(minima, [0.5, 0.5 + 0.02 * np.log(2)], rtol=1e-6)
    assert fejax.free_energy([0.6, 0.4, 0, 0], [0, 1, 2, 3], penalty=Capped()) == np.inf


@pytest.mark.parametrize("temperature", [0.0, 0.5])
def test_the_minimum_moves_with_a_cap(temperature):
    def ours(x):
        return min_free_energy(x[:4], temperature, x[5:], penalty=Capped(x[4]))

    def exact(x):
        return capped(x[4]).minimum(x[:4], max(temperature, 1e-4), x[5:])

    point = np.array([0.0, 1, 1.2, 3, 1.7, 1, 2, 3, 2])
    assert_allclose(jax.jit(jax.grad(ours))(point), central_difference(exact, point), atol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [3.0, 6.0, 10.0])
def test_tsallis_of_a_high_order_has_the_right_weights_and_slopes(alpha):
    order = alpha - 1

    def exact(t, order=order):
        return brentq(lambda q: (q**order - (1 - q) ** order) / order - t, 0.4, 1, xtol=1e-15)

    def ours(t, alpha):
        return gibbs(jnp.array([0, t]), penalty=Tsallis(alpha))[0]

    gaps = np.linspace(0, 0.999 / order, 50)
    q, (in_gap, in_order) = jax.vmap(jax.value_and_grad(ours, (0, 1)), (0, None))(gaps, alpha)
    expected = np.array([exact(t) for t in gaps])
    assert_allclose(q, expected, atol=1e-5)
    assert_allclose(
        in_gap, 1 / (expected ** (order - 1) + (1 - expected) ** (order - 1)), rtol=1e-3
    )
    slopes = [(exact(t, order + 1e-6) - exact(t, order - 1e-6)) / 2e-6 for t in gaps]
    assert_allclose(in_order, slopes, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [2.5, 5.0, 10.0])
def test_tsallis_of_a_high_order_recovers_the_weights_behind_its_scores(alpha):
    q = np.random.default_rng(0).dirichlet(np.full(4, 30), 200)
    scores = q ** (alpha - 1) / (alpha - 1)
    assert_allclose(gibbs(-scores, penalty=Tsallis(alpha)), q, atol=1e-3)
    assert_allclose(gibbs(np.zeros(10**5), penalty=Tsallis(alpha)), 1e-5, rtol=1e-4)


@pytest.mark.slow
def test_each_head_has_its_own_order_and_its_own_gradient():
    rng, alphas = np.random.default_rng(0), np.array([[1.2], [1.5], [2.0]])
    loss, values = rng.normal(size=(2, 3, 4, 5)), rng.normal(size=5)

    def exact(alphas):
        heads = zip(alphas, loss.swapaxes(0, 1), strict=True)
        return np.stack([np.apply_along_axis(tsallis(a).gibbs, -1, x) for a, x in heads], 1)

    assert_allclose(gibbs(loss, penalty=Tsallis(alphas)), exact(alphas[:, 0]), atol=1e-6)
    gradient = jax.grad(lambda a: jnp.sum(gibbs(loss, penalty=Tsallis(a)) @ values))(alphas)
    expected = central_difference(lambda a: np.sum(exact(a) @ values), alphas[:, 0])
    assert_allclose(gradient[:, 0], expected, atol=1e-4)
    swept = gibbs(loss[0, 0, 0], penalty=Tsallis(jnp.array([1.2, 11.0])))
    assert_allclose(swept, [tsallis(1.2).gibbs(loss[0, 0, 0]), [np.nan] * 5], atol=1e-6)


def test_the_loss_for_labels_is_the_gap_at_one_state(reference):
    loss, labels = np.random.default_rng(0).normal(size=(3, 3)), np.array([0, 1, 0])
    expected = [
        row[label] + 2 * reference.total(np.eye(3)[label]) - reference.minimum(row, 2)
        for row, label in zip(loss, labels, strict=True)
    ]
    found = fenchel_young_loss(loss.T, labels, 2, penalty=reference.penalty, axis=0)
    assert_allclose(found, expected, atol=1e-5)


def test_a_padded_row_costs_nothing_and_a_bad_label_spoils_only_its_own():
    logits, where = np.random.default_rng(0).normal(size=(3, 4)), np.array([[1], [0], [1]])
    expected = -log_softmax(logits, 1)[:, 2]
    found = fenchel_young_loss(-logits, [2, -100, 2], where=where)
    assert_allclose(found, expected * where[:, 0], rtol=1e-6)
    assert_array_equal(np.isnan(fenchel_young_loss(-logits, jnp.array([2, -1, 4]))), [0, 1, 1])
