import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fejax._base import padding


@given(st.integers(1, 50_000))
def test_padding_less_than_doubles_all_but_the_smallest_data_and_leaves_large_data_alone(count):
    size = padding.size(count)
    assert count <= size < max(2 * count, 129)
    assert size == count if count > 2**14 else size.bit_count() == 1
    assert padding.size(count, width=10**6) == count


def test_only_a_call_outside_every_transformation_on_free_arrays_is_direct():
    rows, seen = np.ones(3), []
    jax.jit(lambda: seen.append(padding.is_direct(rows)))()
    jax.grad(lambda x: seen.append(padding.is_direct(rows, x)) or x)(1.0)
    assert seen == [False, False]
    assert padding.is_direct(rows, jnp.ones(3), None, 1.0)
    assert not padding.is_direct(jax.device_put(rows, jax.devices()[-1]))


def test_trimming_undoes_extending_and_compiles_nothing(compilations):
    rows = np.arange(6.0).reshape(2, 3)
    longer = padding.extended(rows, 5, axis=-1)
    assert longer.tolist() == [[0, 1, 2, 0, 0], [3, 4, 5, 3, 3]]
    assert padding.trimmed(jax.device_put(longer), 3, axis=-1).tolist() == rows.tolist()
    assert compilations() == 0
