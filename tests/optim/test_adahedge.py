import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from fejax import Status, exponentiated_gradient
from tests.optim.test_transforms import GRADIENTS, START, path, step

UNIFORM = jnp.full(4, 0.25)


def played(optimiser, losses, start=UNIFORM):
    """The weights before each loss."""
    return jnp.vstack([start, path(optimiser, start, losses)[:-1]])


adahedge = jax.jit(lambda losses: played(exponentiated_gradient(), losses))


def regret(weights, losses):
    return np.sum(np.asarray(weights, float) * losses) - losses.sum(0).min()


def test_the_weights_are_the_published_algorithms():
    losses = np.random.default_rng(0).normal(size=(200, 4))
    weights, gap, expected = np.full(4, 0.25), 0, []
    for loss, total in zip(losses, losses.cumsum(0), strict=True):
        expected.append(weights)
        t = gap / np.log(4)
        gap += weights @ loss - (-t * logsumexp(-loss / t, b=weights) if t else loss.min())
        weights = softmax(-total * np.log(4) / gap)
    assert_allclose(adahedge(losses), expected, atol=1e-5)


@given(arrays(np.float32, (60, 4), elements=st.integers(-64, 64).map(lambda i: i / 8)))
def test_the_regret_is_within_its_bound(losses):
    ranges = np.ptp(losses, axis=1)
    bound = np.sqrt(np.sum(ranges**2) * np.log(4)) + ranges.max() * (4 / 3 * np.log(4) + 2)
    assert regret(adahedge(losses), losses) <= bound + 1e-3


def test_the_regret_is_small_where_following_the_leader_fails():
    losses = np.array([[0.5, 0, 1, 1]] + [[0, 1, 1, 1], [1, 0, 1, 1]] * 2000)
    assert regret(adahedge(losses), losses) < np.sqrt(len(losses) * np.log(4))


def test_it_beats_the_worst_case_step_on_easy_data():
    losses = 1.0 * (np.random.default_rng(0).random((5000, 4)) < [0.2, 0.5, 0.5, 0.6])
    tuned = played(exponentiated_gradient(np.sqrt(8 * np.log(4) / len(losses))), losses)
    assert regret(adahedge(losses), losses) < regret(tuned, losses) / 4


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-60, 0), (2.0**60, 0), (1, 1000)])
def test_the_scale_and_origin_of_the_losses_do_not_matter(scale, offset):
    losses = np.random.default_rng(0).integers(8, size=(200, 4)).astype("f")
    assert_allclose(adahedge(scale * losses + offset), adahedge(losses), atol=1e-5)


def test_each_distribution_has_its_own_step_size_and_may_ascend():
    gradients = np.stack([GRADIENTS, 1e6 * GRADIENTS], -1)
    optimiser = exponentiated_gradient(axis=0, maximize=True)
    both = path(optimiser, jnp.stack([START, START], -1), -gradients)
    for column in np.moveaxis(both, -1, 0):
        assert_allclose(column, path(exponentiated_gradient(), START, GRADIENTS), atol=1e-5)


def test_it_goes_on_from_edited_weights_and_reports_a_bad_gradient():
    optimiser = exponentiated_gradient()
    _, state = step(optimiser, START, optimiser.init(START), GRADIENTS[0])
    edited = jnp.array([0.0, 0.9, 0.1])
    weights, state = step(optimiser, edited, state, jnp.array([np.nan, 1.0, 1.0]))
    assert_allclose(weights, edited, atol=1e-6)
    assert step(optimiser, weights, state, jnp.full(3, np.nan))[1].status == Status.INVALID


def test_a_temperature_needs_a_learning_rate():
    with pytest.raises(ValueError, match="Pass a learning_rate"):
        exponentiated_gradient(temperature=1.0)
