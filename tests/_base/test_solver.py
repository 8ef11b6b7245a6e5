import jax
import jax.numpy as jnp
import pytest

from fejax import Status
from fejax._base import progress
from fejax._base.derivatives import undifferentiated
from fejax._base.solver import Solution, first_status, iterate, pursue


def count_to_100(state):
    status = first_status((state.num_steps == 99, Status.CONVERGED))
    return Solution(status=status, num_steps=state.num_steps + 1)


@pytest.mark.parametrize(("max_steps", "status"), [(50, Status.MAX_STEPS), (500, Status.CONVERGED)])
def test_a_long_direct_call_returns_to_the_host_and_ends_where_one_kernel_does(max_steps, status):
    limits, first = [], Solution(status=first_status(), num_steps=jnp.int32(0))

    def advance(state, limit):
        limits.append(limit)
        return iterate(count_to_100, state, limit)

    def run():
        return pursue("count", advance, first, max_steps, work=10**9)

    for last in (run(), jax.jit(run)()):
        assert (last.status, last.num_steps) == (status, min(max_steps, 100))
    assert limits[0] == 1


def test_blocks_shrink_to_what_the_clock_allows(monkeypatch):
    now, sizes = [0.0], []
    monkeypatch.setattr(progress.time, "perf_counter", lambda: now[0])
    for block in progress.paced(1000, 2**20, "steps"):
        now[0] += len(block) / 64
        sizes.append(len(block))
    assert sum(sizes) == 1000
    assert max(sizes[1:]) <= 32


def test_what_has_no_derivative_raises_only_if_one_is_asked_for():
    def product(a, b):
        return a * undifferentiated("estimate", b)

    assert jax.grad(jax.jit(product))(1.0, 2.0) == 2
    with pytest.raises(TypeError, match="estimate has no derivative"):
        jax.grad(jax.jit(product), 1)(1.0, 2.0)
