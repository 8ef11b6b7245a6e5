"""Work whose data can be sharded. Run as a program, it is one of several processes."""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import fejax
from fejax import latent, maxent

ROWS = 24_000
_rng = np.random.default_rng(0)
LOSS, WEIGHTS = _rng.normal(size=ROWS).astype("f"), _rng.random(ROWS, "f")
STATES = np.cumsum(_rng.random(ROWS) < 0.1) % 2
POINTS = (_rng.normal(size=(ROWS, 2)) + 6 * STATES[:, None]).astype("f")
TEMPERATURES = np.geomspace(0.1, 10, 8, dtype="f")


def sweep(loss, prior):
    return (
        fejax.min_free_energy(loss, TEMPERATURES, prior),
        fejax.thermodynamics(loss, TEMPERATURES),
        fejax.dv_bound(prior, loss),
        jax.jit(jax.grad(lambda loss: fejax.min_free_energy(loss, 0.5)))(loss),
    )


def entropy_fit(features, prior):
    fit = maxent.fit(features, [2.0, 2.1], prior, tol=1e-6)
    return fit.multipliers, fit.ess, fit.converged


def mixture_fit(data, weights):
    fit = latent.mixture.fit(jax.random.key(0), data, 2, weights=weights)
    # Rounding can put another row in the starts' sample, and so change the components' order.
    fitted = fit.params.components.means, fit.params.weights
    means, shares = (jnp.where(fitted[0][0, 0] < 3, a, a[::-1]) for a in fitted)
    return means, shares, fit.log_likelihood, fit.converged


def hmm_fit(data):
    fit = latent.hmm.fit(jax.random.key(0), data, 2, family=latent.Gaussian("diagonal"))
    return fit.params.components.means, fit.params.transitions, fit.log_likelihood, fit.converged


WORK = {
    "core": (sweep, LOSS, WEIGHTS),
    "maxent": (entropy_fit, POINTS, WEIGHTS),
    "mixture": (mixture_fit, POINTS, WEIGHTS),
    "hmm": (hmm_fit, POINTS.reshape(120, -1, 2)),
}


def by_rows(arrays, axis_type):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((len(devices),), ("rows",), (axis_type,), devices=devices)
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("rows")))


def main(address, process_id, folder, *names):
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process_id),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    results = {}
    for name in names:
        fn, *arrays = WORK[name]
        arrays = by_rows(arrays, AxisType.Auto)
        assert not arrays[0].is_fully_addressable
        results[name] = jax.device_get(fn(*arrays)[:3])
    Path(folder, process_id).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
