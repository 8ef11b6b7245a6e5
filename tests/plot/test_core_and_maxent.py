import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import fejax


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_sweep_is_drawn_against_temperature(ax):
    fejax.plot.thermodynamics([1, 2], fejax.thermodynamics([0, 0], [1, 2]), ax=ax)
    assert_allclose(ax.lines[0].get_xydata(), [[1, np.log(2)], [2, np.log(2)]], rtol=1e-6)


def test_balance_is_in_standard_deviations_and_weights_are_all_counted(ax):
    features = pd.DataFrame({"x": np.arange(5.0)})
    result = fejax.maxent.fit(features, 3)
    _, before, after = fejax.plot.balance(features, 3, result, ax=ax).lines
    assert_allclose([before.get_xdata(), after.get_xdata()], [[-(0.5**0.5)], [0]], atol=1e-6)
    assert ax.get_yticklabels()[0].get_text() == "x"
    assert sum(bar.get_height() for bar in fejax.plot.weights(result, ax=ax).patches) == 5
