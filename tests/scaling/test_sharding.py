import functools
import math
import os
import pickle
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import fejax
from benchmarks.dependence import gaussian_information, sparse
from fejax import information, latent, pac_bayes, variational
from tests.scaling import work
from tests.scaling.work import LOSS, POINTS, ROWS, STATES, TEMPERATURES, WORK, by_rows

pytestmark = pytest.mark.slow
either_mesh = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


@functools.cache
def on_one_device(name):
    fn, *arrays = WORK[name]
    return fn(*arrays)


def assert_same(found, expected):
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4), found, expected)


def largest_array(kernel):
    """The most entries that any array of a partitioned program has along one axis, or as rows."""
    shapes = re.findall(r"\[([\d,]+)\]", kernel.as_text())
    return max(int(length) for shape in shapes for length in shape.split(","))


def largest_exchange(kernel):
    """The most numbers in an array that devices gather or exchange."""
    results = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-permute)\(", kernel.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


@either_mesh
@pytest.mark.parametrize("name", WORK)
def test_sharded_rows_give_one_devices_result_and_are_never_gathered(name, axis_type):
    fn, *arrays = WORK[name]
    arrays = by_rows(arrays, axis_type)
    kernel = jax.jit(fn).lower(*arrays).compile()
    assert_same(kernel(*arrays), on_one_device(name))
    assert 0 < largest_exchange(kernel) <= ROWS // 2
    assert largest_array(kernel) < ROWS


def autoencoder(x):
    return latent.vae.fit(jax.random.key(0), x, 1, num_steps=20).history


def bottleneck(x):
    return information.vib.fit(
        jax.random.key(0), x, x[:, 0] > 3, 1, num_classes=2, num_steps=20
    ).history


def minibatch_posterior(x):
    def loss(mean, batch):
        return ((batch - mean) ** 2).sum(1)

    fit = variational.fit_minibatch(jax.random.key(0), loss, np.zeros(2), x, num_steps=20)
    return fit.q.mean, fit.free_energy


@pytest.mark.parametrize(
    ("train", "axis_type", "rows_each"),
    [
        (autoencoder, AxisType.Explicit, 128 // 4),
        (bottleneck, AxisType.Auto, 128 // 4),
        (minibatch_posterior, AxisType.Auto, 256 // 4),
    ],
)
def test_trainers_divide_each_batch_among_the_devices(train, axis_type, rows_each):
    points = by_rows(POINTS, axis_type)
    kernel = jax.jit(train).lower(points).compile()
    assert_same(kernel(points), jax.jit(train)(POINTS))
    assert largest_array(kernel) < ROWS
    assert f"f32[{rows_each},2]" in kernel.as_text()


@pytest.mark.filterwarnings("ignore::fejax.ConvergenceWarning")
def test_a_prior_is_learnt_on_sharded_rows_that_the_bound_does_not_use():
    x, labels = by_rows((POINTS, STATES), AxisType.Explicit)
    network = lambda weights, x: (x - 3) @ weights, np.eye(2, dtype="f")
    trained = pac_bayes.train(
        jax.random.key(0), network, x, labels, prior_fraction=0.75, num_steps=9, prior_steps=9
    )
    rows = np.asarray(trained.rows)
    assert len(set(rows)) == ROWS // 4
    assert_array_equal(trained.data[0], POINTS[rows])
    assert_array_equal(trained.data[1], STATES[rows])


def test_a_critic_trains_on_sharded_rows_that_are_never_gathered():
    def quadratic(params, x, y):
        return jax.numpy.hstack([x * y, x**2, y**2]) @ params

    def held_out_bound(x, y):
        critic, adam = (
            (quadratic, np.zeros(3, "f")),
            optax.adam(optax.cosine_decay_schedule(0.05, 500)),
        )
        return information.mine(
            jax.random.key(0), x, y, critic, optimizer=adam, num_steps=500
        ).value

    pair = by_rows(sparse(np.random.default_rng(0), ROWS, 1, 0.6), AxisType.Explicit)
    kernel = jax.jit(held_out_bound).lower(*pair).compile()
    assert kernel(*pair) == pytest.approx(gaussian_information(0.6), abs=0.03)
    assert largest_array(kernel) < ROWS


def test_a_gather_would_be_noticed():
    kernel = jax.jit(jax.numpy.sort).lower(by_rows(LOSS, AxisType.Auto)).compile()
    assert largest_exchange(kernel) == largest_array(kernel) == ROWS


@either_mesh
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.vmap], ids=["broadcast", "vmap"])
def test_a_sweep_stays_sharded_over_its_temperatures(transform, axis_type):
    temperatures = by_rows(TEMPERATURES, axis_type)
    sweep = jax.jit(transform(lambda t: fejax.thermodynamics(LOSS, t).energy))
    kernel = sweep.lower(temperatures).compile()
    weights = np.exp(-LOSS.astype(float) / TEMPERATURES[:, None])
    assert_allclose(kernel(temperatures), weights @ LOSS / weights.sum(1), atol=3e-6)
    assert kernel(temperatures).sharding.is_equivalent_to(temperatures.sharding, 1)
    assert largest_exchange(kernel) <= 1


def test_a_direct_call_on_an_explicit_mesh_keeps_the_rows_sharded():
    loss = by_rows(LOSS, AxisType.Explicit)
    with jax.set_mesh(loss.sharding.mesh):
        q = fejax.gibbs(loss)
    assert q.sharding == loss.sharding
    assert_allclose(q, np.exp(-LOSS) / np.exp(-LOSS.astype(float)).sum(), rtol=1e-5)


def test_two_processes_give_one_devices_result(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    commands = [[sys.executable, work.__file__, address, i, tmp_path, *WORK] for i in "01"]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for i in "01":
        found = pickle.loads((tmp_path / i).read_bytes())
        assert_same(found, {name: on_one_device(name)[:3] for name in WORK})


@pytest.mark.parametrize("spec", [("states", None), (None, "states")])
def test_a_square_loss_keeps_its_own_layout_on_an_explicit_mesh(spec):
    mesh = jax.make_mesh((4,), ("states",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    layout = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
    loss = jax.device_put(LOSS[:64].reshape(8, 8), layout)
    with jax.set_mesh(mesh):
        assert tuple(jax.typeof(fejax.gibbs(loss)).sharding.spec) == spec
        for axis in (0, 1):
            minimum = fejax.min_free_energy(loss, axis=axis)
            assert tuple(jax.typeof(minimum).sharding.spec) == (spec[1 - axis],)


@pytest.mark.filterwarnings("ignore::fejax.ConvergenceWarning")
def test_sharded_rows_may_have_their_labels_on_the_host():
    def rate(x):
        return information.vib.fit(jax.random.key(0), x, STATES, 1, num_steps=5).rate

    assert_same(rate(by_rows(POINTS, AxisType.Explicit)), rate(POINTS))
