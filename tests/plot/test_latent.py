import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fejax import plot
from fejax.latent import Fit, Gaussian, Mixture, Poisson, Selection


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def fit_with(params, history):
    return Fit(params, 0, 0, np.array(history), 1, None, status=0, num_steps=2)


def test_an_ellipse_is_a_contour_of_its_component():
    covariance = np.array([[4.0, 1.5], [1.5, 1.0]])
    model = Mixture([1.0], Gaussian().components([[1.0, 2.0]], [covariance]))
    outer = plot.components(model, np.eye(2)).patches[1]
    points = outer.get_patch_transform().transform([[1, 0], [0, 1], [0.6, 0.8]]) - [1, 2]
    assert_allclose(np.sum(points @ np.linalg.inv(covariance) * points, 1), 4, rtol=1e-4)


def test_a_fits_components_are_drawn_in_the_order_of_its_columns():
    model = Mixture([1.0], Gaussian().components([[1.0, 2.0]], 1.0)).replace(columns=("a", "b"))
    ax = plot.components(fit_with(model, []), pd.DataFrame({"b": [2, 4], "a": [1, 3]}))
    assert (ax.get_xlabel(), ax.collections[0].get_offsets().tolist()) == ("a", [[1, 2], [3, 4]])


def test_the_trace_ends_at_the_last_step():
    (line,) = plot.free_energy_trace(fit_with(None, [5, 3, 2, 2, 2])).lines
    assert_array_equal(line.get_ydata(), [5, 3, 2])


def test_each_state_has_its_own_steps():
    ax = plot.states([5, 6, 7, 8], [1, 0, 1, -1], time=[10, 20, 30, 40])
    assert [dots.get_offsets().tolist() for dots in ax.collections] == [
        [[20, 6]],
        [[10, 5], [30, 7]],
    ]


def test_the_annealing_path_shows_every_mean():
    rates = np.array([[2, 2], [3, 1], [0.5, 4]])[..., None]
    ax = plot.annealing_path(
        fit_with(Mixture(np.full((3, 2), 0.5), rates, Poisson()), []), [9, 3, 1]
    )
    assert [line.get_ydata().tolist() for line in ax.lines] == [[2, 1, 0.5], [2, 3, 4]]


def test_the_least_bic_is_ringed():
    bic = np.array([5.0, 9.0, 7.0])
    ax = plot.selection(
        Selection((2, 1, 3), (fit_with(None, [0]),) * 3, bic, bic, bic - 1, bic, bic)
    )
    assert_array_equal(ax.lines[0].get_xydata(), [[1, 9], [2, 5], [3, 7]])
    assert_array_equal(ax.collections[0].get_offsets(), [[2, 5]])
