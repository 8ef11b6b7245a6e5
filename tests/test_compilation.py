import os
import subprocess
import sys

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


SCRIPT = """
import collections, jax, numpy as np, fejax
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
seed = int(input())
key, x = jax.random.key(seed), np.random.default_rng(seed).normal(size=(150 + seed, 2))
fejax.thermodynamics(np.resize(x, 2**17), np.geomspace(0.1, 10, 64))
fejax.maxent.fit(x, [0.1, 0.2])
fejax.latent.mixture.fit(key, x + 5 * (x > 0), 2)
fejax.latent.hmm.fit(key, x + 5 * (x > 0), 2)
fejax.variational.fit(key, lambda p: ((x[:9] - p) ** 2).sum() / (1.0 + seed), np.zeros(2))
print(events["cache_hits"], events["cache_misses"])
"""


@pytest.mark.slow
def test_a_second_process_with_other_data_finds_every_program_in_the_persistent_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def hits_and_misses(seed):
        command = [sys.executable, "-c", SCRIPT]
        output = subprocess.check_output(command, input=seed, env=os.environ | settings, text=True)
        return list(map(int, output.split()))

    _, compiled = hits_and_misses("0")
    hits, misses = hits_and_misses("7")
    assert (hits >= compiled >= 5, misses) == (True, 0)
