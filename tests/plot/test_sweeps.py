import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fejax
from fejax import information, latent, maxent, pac_bayes, plot

KEY = jax.random.key(0)
SWEPT = jnp.array([0.5, 1.0, 2.0])
POINTS = np.random.default_rng(0).normal(size=(40, 2)) + 6 * (np.arange(40)[:, None] // 20)


@pytest.fixture(autouse=True)
def _closed_figures():
    yield
    plt.close("all")


@pytest.mark.slow
def test_a_sweep_of_mixtures_has_a_trace_and_ellipses_for_each_member():
    sweep = jax.vmap(lambda t: latent.mixture.fit(KEY, POINTS, 2, t))(SWEPT)
    ends = [line.get_ydata()[-1] for line in plot.free_energy_trace(sweep).lines]
    assert_allclose(ends, sweep.free_energy)
    centres = [patch.center for patch in plot.components(sweep, POINTS).patches[::2]]
    assert_allclose(centres, sweep.params.components.means.reshape(-1, 2), atol=1e-5)
    strips = plot.states(POINTS[:, 0], sweep.params.labels(POINTS)).collections
    assert [len(strip.get_offsets()) for strip in strips] == [60, 60]
    twice = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), sweep)
    assert len(plot.annealing_path(twice, SWEPT).lines) == 2 * 2


def test_a_sweep_of_weights_is_balanced_on_each_members_targets():
    targets = SWEPT[:, None] + np.ones(2)
    sweep = jax.vmap(lambda own: maxent.fit(POINTS, own))(targets)
    after = plot.balance(POINTS, targets, sweep).lines[-3:]
    assert_allclose([line.get_xdata() for line in after], np.zeros((3, 2)), atol=1e-5)
    assert len(plot.weights(sweep).patches) == 3


@pytest.mark.slow
def test_a_sweep_of_curves_is_drawn_as_several():
    grid = np.geomspace(0.1, 1, 5)
    heat = fejax.thermodynamics(SWEPT[:, None] * np.arange(4), grid[:, None])
    assert_allclose(plot.thermodynamics(grid, heat).lines[1].get_ydata(), heat.entropy[:, 1])
    curves = jax.vmap(lambda w: information.rate_distortion([1, w], 1 - np.eye(2), grid))(SWEPT)
    assert [len(line.get_xdata()) for line in plot.rate_distortion(curves).lines] == [5] * 3
    bounds = jax.vmap(lambda d: pac_bayes.gibbs_posterior(POINTS > 5, grid, delta=d))(SWEPT / 10)
    ax = plot.risk_bounds(bounds)
    assert (len(ax.lines), len(ax.get_legend().texts)) == (3 * 7, 7)


def test_a_sweep_of_critics_shows_each_held_out_value():
    zeros = jnp.zeros(3, int)
    sweep = information.CriticFit(SWEPT, SWEPT / 9, jnp.eye(3), None, status=zeros, num_steps=zeros)
    assert [line.get_ydata()[0] for line in plot.critic_training(sweep).lines[1::2]] == [0.5, 1, 2]
