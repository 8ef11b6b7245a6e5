import jax
import numpy as np
import pytest

from fejax._base.rows import map_rows


@pytest.mark.parametrize("length", [4, 5, 12])
def test_every_row_is_mapped_once_in_one_trace(length):
    traces, x = [], np.arange(2.0 * length).reshape(length, 2)

    def fn(row):
        traces.append(row)
        return row["a"] * row["b"]

    found = jax.jit(lambda data: map_rows(fn, data, 4))({"a": x, "b": x[:, 0]})
    np.testing.assert_array_equal(found, x * x[:, :1])
    assert len(traces) == 1
