import jax
import jax.numpy as jnp
import numpy as np
import optax

import fejax
from benchmarks.harness import Case, Contender, close, installed

GAP = 1e-5


def negative_growth(weights, relatives):
    return -jnp.log(relatives @ weights).mean()


def true_gap(weights, relatives):
    weights, relatives = np.asarray(weights, float), np.asarray(relatives, float)
    return (1 / (relatives @ weights) @ relatives).max() / len(relatives) - 1


def at_its_best(make_solver, settings, start, relatives, hyperparams):
    """jaxopt cannot stop on the gap, so it is told its best setting and how many steps it needs."""
    best = np.inf, None
    for setting in settings:
        solver = make_solver(setting, maxiter=1)
        update = jax.jit(solver.update)
        params, state = start, solver.init_state(start, hyperparams, relatives)
        for count in range(1, int(min(best[0], 60 if setting else 1000))):
            params, state = update(params, state, hyperparams, relatives)
            if true_gap(params, relatives) <= GAP:
                best = count, setting
                break
    count, setting = best
    solver = make_solver(setting, maxiter=count)
    run = jax.jit(lambda start, relatives: solver.run(start, hyperparams, relatives).params)
    name = f"{type(solver).__name__}, {count} steps" + (f" of {setting:.0f}" if setting else "")
    return Contender(name, run, (start, relatives))


def jaxopt_peers(start, relatives, step_sizes):
    """Without step sizes to try, the one solver that needs none: it searches along each step."""
    if not (jaxopt := installed("jaxopt")):
        return []

    def projected(step_size, maxiter):
        projection = jaxopt.projection.projection_simplex
        return jaxopt.ProjectedGradient(
            negative_growth, projection, stepsize=step_size, maxiter=maxiter, tol=0
        )

    def mirrored(step_size, maxiter):
        step = jaxopt.MirrorDescent.make_projection_grad(lambda x, _: jax.nn.softmax(x), jnp.log)
        return jaxopt.MirrorDescent(
            negative_growth, step, stepsize=step_size, maxiter=maxiter, tol=0
        )

    if step_sizes is None:
        return [at_its_best(projected, [0], start, relatives, 1.0)]
    return [
        at_its_best(projected, step_sizes, start, relatives, 1.0),
        at_its_best(mirrored, step_sizes, start, relatives, None),
    ]


def portfolios():
    """A market factor and ten sectors, with daily volatilities from 1% to 8%."""
    rng = np.random.default_rng(0)
    sectors = rng.normal(size=(5000, 10))[:, np.arange(500) % 10]
    shocks = rng.normal(size=(5000, 500)) + (sectors + rng.normal(size=(5000, 1))) / 2
    relatives = jnp.asarray(np.exp(shocks * np.geomspace(0.008, 0.065, 500)), jnp.float32)
    start = jnp.full(500, 1 / 500)

    def minimize(start, relatives):
        return fejax.optim.minimize(negative_growth, start, args=(relatives,), tol=GAP).params

    def check(*answers):
        # In float32 the gap itself is known to about 1e-6.
        assert all(true_gap(weights, relatives) <= GAP + 2e-6 for weights in answers)

    for name, fn, step_sizes in [
        ("no step size given", minimize, None),
        (
            "under jit, peers given their best step size",
            jax.jit(minimize),
            np.geomspace(3e4, 30, 13),
        ),
    ]:
        yield Case(
            f"minimize, 500 assets, 5,000 days, {name}",
            Contender("fejax", fn, (start, relatives)),
            jaxopt_peers(start, relatives, step_sizes),
            floor=2,
            check=check,
        )


def online(size):
    gradients = jnp.asarray(np.random.default_rng(0).normal(size=(1000, size)), jnp.float32)
    start, optimiser = jnp.full(size, 1 / size), fejax.exponentiated_gradient(0.01)

    def ours(start, gradients):
        def step(carry, gradient):
            updates, state = optimiser.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (start, optimiser.init(start)), gradients)[0][0]

    def plain(start, gradients):
        return jax.lax.scan(
            lambda w, g: (jax.nn.softmax(jnp.log(w) - 0.01 * g), None), start, gradients
        )[0]

    return Case(
        f"exponentiated_gradient, 1,000 steps on {size:,} weights",
        Contender("fejax", jax.jit(ours), (start, gradients)),
        [Contender("unguarded softmax step", jax.jit(plain), (start, gradients))],
        floor=0.7,
        check=close(rtol=1e-3, atol=0),
    )


def cases():
    yield from portfolios()
    yield online(10_000)
