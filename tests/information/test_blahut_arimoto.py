import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit, softmax
from scipy.stats import entropy

import fejax
from fejax import information
from fejax._base import progress
from fejax.information import bottleneck, channel_capacity, mutual_information, rate_distortion
from tests.reference import central_difference

KEY, BIT = jax.random.key(0), np.log(2)
HAMMING = 1 - np.eye(2)
NOISY_BIT = np.array([[0.45, 0.05], [0.05, 0.45]])


@given(arrays(int, (3, 4), elements=st.integers(0, 50)).filter(np.any))
def test_the_information_of_a_table_is_its_entropies_difference(counts):
    expected = entropy(counts.sum(0)) + entropy(counts.sum(1)) - entropy(counts.ravel())
    assert mutual_information(counts) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("channel", "bits"),
    [([[0.9, 0.1], [0.1, 0.9]], 0.5310044), ([[1, 0], [0.5, 0.5]], 0.3219281), (np.eye(2), 1)],
)
def test_the_bounds_enclose_the_capacity(channel, bits):
    result = channel_capacity(channel)
    assert result.lower - 2e-7 <= bits * BIT <= result.upper + 2e-7
    assert result.upper - result.lower <= 1e-5


@pytest.mark.usefixtures("float64")
def test_float64_certifies_a_capacity_to_twelve_digits():
    result = channel_capacity(np.array([[1, 0], [0.5, 0.5]]), tol=1e-12)
    np.testing.assert_allclose([result.lower, result.upper], np.log(1.25), rtol=0, atol=1e-12)


def test_an_unfinished_capacity_warns_and_still_encloses_the_truth():
    with pytest.warns(fejax.ConvergenceWarning):
        result = channel_capacity([[1, 0], [0.5, 0.5]], max_steps=2)
    assert result.lower < np.log(1.25) < result.upper


def test_the_capacity_has_the_derivative_of_its_closed_form():
    slope = jax.grad(lambda e: channel_capacity(jnp.array([[1 - e, e], [e, 1 - e]])).value)(0.1)
    assert slope == pytest.approx(np.log(0.1 / 0.9), rel=1e-4)


def test_a_biased_bit_follows_its_rate_distortion_curve():
    temperature = np.array([0, 0.2, 0.5, 1, 3, np.inf])
    curve = rate_distortion([0.7, 0.3], HAMMING, temperature, tol=1e-6)
    distortion = np.minimum(expit(-1 / temperature.clip(1e-9)), 0.3)
    rate = entropy([0.7, 0.3]) - entropy([distortion, 1 - distortion])
    np.testing.assert_allclose(curve.rate, rate, atol=2e-5)
    # At T = inf only the rate counts, so any constant encoder is optimal.
    np.testing.assert_allclose(curve.distortion[:-1], distortion[:-1], atol=2e-5)


def test_the_free_energy_has_the_rate_as_its_slope_in_temperature():
    slope = jax.grad(lambda t: rate_distortion([1, 1], HAMMING, t).free_energy)(0.5)
    assert slope == pytest.approx(BIT - entropy([expit(2), expit(-2)]), abs=1e-5)


def test_the_bottleneck_of_a_noisy_bit_has_its_known_values():
    curve = bottleneck(KEY, NOISY_BIT, 1 / np.array([1.5, 2, 2.5, 3]))
    np.testing.assert_allclose(curve.rate / BIT, [0, 0.6964, 0.8824, 0.9490], atol=5e-4)
    np.testing.assert_allclose(curve.relevance / BIT, [0, 0.4072, 0.4920, 0.5166], atol=5e-4)
    ax = fejax.plot.information_plane(curve, limit=mutual_information(NOISY_BIT))
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [curve.rate, curve.relevance])


@pytest.mark.slow
def test_two_codes_find_the_two_kinds_of_row_and_a_bad_member_spoils_only_itself():
    table = jnp.array([[9, 1, 0], [1, 9, 0], [18, 2, 0], [0, 0, 0], [2, 18, 0.0]])
    solve = jax.vmap(lambda t: bottleneck(KEY, table, t, num_codes=2, num_starts=8))
    result = solve(jnp.array([0, 0.05, -1]))
    np.testing.assert_allclose(result.relevance[:2], 0.5310044 * BIT, atol=1e-5)
    np.testing.assert_allclose(result.rate[:2], BIT, atol=1e-5)
    assert result.status[2] == fejax.Status.INVALID
    assert np.isnan(result.rate[2])


def test_the_rate_distortion_plot_is_in_order_of_distortion():
    curve = rate_distortion([0.7, 0.3], HAMMING, np.linspace(0.9, 0.1, 6))
    drawn = fejax.plot.rate_distortion(curve, label="bit").lines[0].get_xydata()
    np.testing.assert_array_equal(drawn[::-1].T, [curve.distortion, curve.rate])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: channel_capacity([[0.9, 0.2], [0.1, 0.8]]), r"sum\(1\)\[0\] = 1.1"),
        (lambda: channel_capacity([[0, 0], [0.5, 0.5]]), "is not 1"),
        (lambda: channel_capacity(jnp.array([[0.9, 0.2], [0.1, 0.8]])), "not valid"),
        (lambda: mutual_information([[1, -1], [1, 1]]), r"joint\[0, 1\]"),
        (lambda: mutual_information([1, 2]), "table"),
        (lambda: rate_distortion([1, 1, 1], HAMMING), "one row for each"),
        (lambda: rate_distortion([1, 1], [[np.inf, np.inf], [0, 1]]), "whole row"),
        (lambda: bottleneck(KEY, NOISY_BIT, -1), "temperature"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_labelled_source_is_matched_to_the_rows_of_the_distortion():
    source = pd.Series({"rare": 0.1, "common": 0.9})
    distortion = pd.DataFrame([[1.0, 2.0], [5.0, 3.0]], ["common", "rare"])
    assert rate_distortion(source, distortion, 0.0).distortion == pytest.approx(0.9 * 1 + 0.1 * 3)


@pytest.mark.slow
def test_a_bit_has_the_slopes_and_curvatures_of_its_closed_form():
    def ours(x):
        # The third symbol is never worth using, and the fourth repeats the second.
        result = rate_distortion(jnp.array([x[0], 1 - x[0]]), np.c_[HAMMING, [2, 2], [1, 0]], x[1])
        return jnp.array([result.rate, result.distortion, result.free_energy])

    def exact(x):
        mean = min(expit(-1 / x[1]), 1 - x[0])
        rate = entropy([x[0], 1 - x[0]]) - entropy([mean, 1 - mean])
        return np.array([rate, mean, mean + x[1] * rate])

    slopes, curvatures = jax.jit(jax.jacrev(ours)), jax.jit(jax.hessian(ours))
    for point in np.array([[0.5, 0.5], [0.7, 0.5], [0.7, 0.02], [0.9, 2]]):
        np.testing.assert_allclose(slopes(point), central_difference(exact, point), atol=2e-3)
        expected = central_difference(lambda x: central_difference(exact, x, 1e-4), point, 1e-4)
        np.testing.assert_allclose(curvatures(point), expected, rtol=1e-2, atol=1e-2)


def fields(result):
    return jnp.hstack([a.ravel() for a in jax.tree.leaves(result) if a.dtype.kind == "f"])


TABLE = softmax(2 * np.random.default_rng(0).normal(size=(4, 3)), 1)
SOLVERS = {
    "rate_distortion": lambda a, t: rate_distortion(a[:, 0], 1 - a, t, tol=1e-14),
    "capacity": lambda a, t: channel_capacity(a / a.sum(1, keepdims=True), tol=1e-14),
    "bottleneck": lambda a, t: bottleneck(KEY, a, t, num_codes=2, num_starts=1, tol=1e-28),
}


@pytest.mark.usefixtures("float64")
@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVERS)
def test_every_field_has_the_two_derivatives_of_its_differences(name):
    def values(x):
        return fields(SOLVERS[name](x[:-1].reshape(4, 3), x[-1]))

    point, direction = np.append(TABLE, 0.3), np.linspace(-0.1, 0.1, 13)
    fn = jax.jit(lambda x: jnp.hstack(jax.jvp(values, (x,), (direction,))))
    expected = central_difference(fn, point)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(jax.jit(jax.jacrev(fn))(point), expected, rtol=1e-4, atol=1e-5)


def square_capacity(table):
    """Of any invertible channel whose inputs are all used (Muroga 1953)."""
    return np.log(np.exp(np.linalg.solve(table, -entropy(table, axis=1))).sum())


def table_information(table):
    return entropy(table.sum(0)) + entropy(table.sum(1)) - entropy(table.ravel())


def with_errors_of(a, xp):
    return xp.array([[1 - a[0, 1], a[0, 1]], [a[1, 0], 1 - a[1, 0]]])


AT_ZEROS = {
    "mutual_information": (mutual_information, table_information),
    "capacity": (
        lambda a: channel_capacity(with_errors_of(a, jnp)).value,
        lambda a: square_capacity(with_errors_of(a, np)),
    ),
    # So cold an encoder keeps both rows apart.
    "bottleneck": (lambda a: bottleneck(KEY, a, 0.01).relevance, table_information),
    "rate_distortion": (
        lambda a: rate_distortion(a.ravel(), 1 - np.eye(4), 0.0).rate,
        lambda a: entropy(a.ravel()),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AT_ZEROS)
def test_a_zero_has_no_slope_and_leaves_the_other_entries_theirs(name):
    ours, exact = AT_ZEROS[name]
    table, slopes = np.array([[1, 0], [0.3, 0.7]]), jax.jit(jax.grad(ours))
    is_zero, moves = table == 0, 1e-7 * np.eye(4).reshape(4, 2, 2)
    expected = np.reshape([(exact(table + move) - exact(table)) / 1e-7 for move in moves], (2, 2))
    np.testing.assert_allclose(slopes(table), np.where(is_zero, np.nan, expected), atol=1e-3)
    # Just off the zero, the slope goes as the logarithm of the entry.
    near = table + 1e-9 * is_zero
    steep = (exact(near + 1e-11 * is_zero) - exact(near - 1e-11 * is_zero)) / 2e-11
    np.testing.assert_allclose(slopes(near), np.where(is_zero, steep, expected), 1e-3, 1e-3)


def test_forward_mode_passes_a_zero_that_does_not_move_and_curvature_at_one_is_nan():
    logits = np.array([[0, -200], [-1, 0.5]])
    slopes = jax.jit(jax.jacfwd(lambda a: mutual_information(jax.nn.softmax(a))))(logits)
    expected = central_difference(
        lambda a: table_information(softmax(a.reshape(2, 2), 1)), logits.ravel()
    )
    np.testing.assert_allclose(slopes.ravel(), expected, atol=1e-5)
    curvatures = jax.jit(jax.hessian(mutual_information))(np.array([[1, 0], [0.3, 0.7]]))
    is_zero = np.arange(4) == 1
    np.testing.assert_array_equal(np.isnan(curvatures).reshape(4, 4), is_zero | is_zero[:, None])


@pytest.mark.slow
def test_capacity_has_its_curvature_beside_entries_near_underflow():
    def ours(x):
        # The last input is never used, and hardly anything reaches the last output.
        logits = jnp.array([[x[0], 0, -70], [0, x[1], -60], [0, 0, -50]])
        return channel_capacity(jax.nn.softmax(logits), tol=1e-6).value

    def exact(x):
        return square_capacity(softmax([[x[0], 0], [0, x[1]]], 1))

    curvatures = jax.jit(jax.hessian(ours))
    for point in np.array([[2.0, 1.0], [5.0, 1.0]]):
        expected = central_difference(lambda x: central_difference(exact, x, 1e-4), point, 1e-4)
        np.testing.assert_allclose(curvatures(point), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "solver", "args"),
    [
        (information.distortion, rate_distortion, ([0.7, 0.3], HAMMING, [0.1, 0.9])),
        (information.capacity, channel_capacity, ([[1, 0], [0.5, 0.5]],)),
        (information.relevance, bottleneck, (NOISY_BIT, 1 / np.array([1.5, 2, 2.5, 3]))),
    ],
)
def test_stored_steps_resume_exactly_and_end_where_the_solver_does(module, solver, args, tmp_path):
    leading = (KEY, *args) if solver is bottleneck else args

    def finished(state):
        while np.any(state.status == fejax.Status.RUNNING):
            state = module.step(state, *args)
        return state

    state = module.step(module.init(*leading), *args)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", module.init(*leading))
    last = finished(state)
    chex.assert_trees_all_equal(
        last, finished(restored), finished(pickle.loads(pickle.dumps(state)))
    )
    whole = solver(*leading)
    assert last.num_steps.max() >= whole.num_steps.max() > 1
    result = module.result(last, *args)
    assert result.converged.all()
    # Members that end early take further steps, and starts that tie may name their codes apart.
    for ours, theirs in zip(*(jax.tree.leaves(r)[2:4] for r in (result, whole)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-4)


def test_a_state_is_refused_by_a_problem_of_another_shape():
    state = information.distortion.init([0.7, 0.3], HAMMING, [0.1, 0.9])
    with pytest.raises(ValueError, match="shapes that `init` was given"):
        information.distortion.step(state, [0.7, 0.3], HAMMING, 0.5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: rate_distortion([0.7, 0.3], HAMMING, [0.1, 0.9]),
        lambda: channel_capacity([[1, 0], [0.5, 0.5]]),
        lambda: bottleneck(KEY, NOISY_BIT, 1 / np.array([1.5, 2, 2.5, 3])),
    ],
)
def test_a_run_in_blocks_ends_where_a_whole_one_does(call, monkeypatch):
    whole = call()
    monkeypatch.setattr(progress, "_BLOCK_WORK", 1)
    np.testing.assert_equal(*(list(map(np.asarray, jax.tree.leaves(r))) for r in (call(), whole)))
    assert whole.num_steps.max() > 1


def test_encoders_that_would_fill_the_memory_are_refused():
    with pytest.raises(ValueError, match="smaller num_codes"):
        bottleneck(KEY, np.ones((20_000, 2)), 0.5)
    with pytest.raises(ValueError, match="fewer temperatures"):
        rate_distortion(np.ones(1000), np.eye(1000), np.ones(1000))
