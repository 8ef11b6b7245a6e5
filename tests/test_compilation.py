import pytest

from benchmarks.calls import CALLS, CORE


# Each package tests its own solvers, and `python -m benchmarks.survey` checks them all.
@pytest.mark.slow
@pytest.mark.parametrize("name", [*CORE, "maxent.fit", "hmm.fit", "pac_bayes.fit", "fit_minibatch"])
def test_new_values_of_the_same_shape_do_not_compile_again(name, compilations):
    call = CALLS[name]
    call.fn(1.0, *call.arrays(211))
    before = compilations()
    call.fn(1.5, *call.arrays(211, seed=1))
    assert compilations() == before > 0
