from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fejax
from benchmarks.harness import Case, Contender, close, installed


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def plain_minimum(loss, temperature, prior=None):
    weights = None if prior is None else prior / prior.sum()
    return -temperature * jax.nn.logsumexp(-loss / temperature, b=weights)


def plain_thermodynamics(loss, temperature, prior=None):
    q = jax.nn.softmax(-loss / temperature + (0 if prior is None else jnp.log(prior)))
    minimum, energy = plain_minimum(loss, temperature, prior), jnp.sum(q * loss)
    variance = jnp.sum(q * (loss - energy) ** 2)
    return minimum, energy, (energy - minimum) / temperature, variance / temperature**2


def plain_dv_bound(scores_p, scores_q, temperature):
    log_mean = jax.nn.logsumexp(scores_q / temperature) - jnp.log(scores_q.size)
    return scores_p.mean() / temperature - log_mean


def softmin(loss):
    return jax.nn.softmax(-loss)


def project(loss):
    return jax.vmap(optax.projections.projection_simplex)(-loss)


def sparsemax(loss):
    return fejax.gibbs(loss, penalty=fejax.Euclidean())


def against(name, ours, peer_name, peer, *args, **options):
    contenders = Contender("fejax", ours, args), [Contender(peer_name, jax.jit(peer), args)]
    return Case(name, *contenders, **options)


def sweeps():
    loss, temperatures = normal(10**6), jnp.geomspace(0.01, 100, 256)
    prior, loosely = jnp.abs(loss[::-1]), close(rtol=1e-3, atol=1e-3)

    def sweep(name, ours, peer, args, axes, **options):
        ours, peer = jax.vmap(ours, axes), jax.vmap(peer, axes)
        return against(f"{name}, 10⁶ × 256 T", ours, "plain JAX", peer, *args, **options)

    def slope(fn):
        return jax.grad(fn, 1)

    def energy(fn):
        return lambda *args: jax.tree.leaves(fn(*args))[1]

    minima = fejax.min_free_energy, plain_minimum
    summaries = fejax.thermodynamics, plain_thermodynamics
    for given, words in [(None, ""), (prior, " with a prior")]:
        inputs = (loss, temperatures, given), (None, 0, None)
        for name, fns, floor in [
            ("min_free_energy", minima, 60),
            ("its gradient in T", map(slope, minima), 60),
            ("thermodynamics", summaries, 100),
            ("the energy's gradient in T", map(slope, map(energy, summaries)), 100),
        ]:
            # When it is cold, plain JAX's gradient of the energy is off by 0.02.
            check = close(1e-3, 0.1) if "energy's" in name else loosely
            yield sweep(name + words, *fns, *inputs, floor=floor, check=check)
    yield sweep(
        "dv_bound",
        lambda p, q, t: fejax.dv_bound(p, q, temperature=t),
        plain_dv_bound,
        (loss + 1, loss, temperatures),
        (None, None, 0),
        floor=60,
    )
    more = jnp.geomspace(0.01, 100, 2551)
    for fn in (fejax.min_free_energy, fejax.thermodynamics):
        yield Case(
            f"{fn.__name__}, broadcast, 10⁶ × 2,551 T",
            Contender("fejax", fn, (loss, more), answer=lambda sweep: sweep[::10]),
            [Contender("fejax, 256 T", fn, (loss, temperatures))],
            floor=1 / 3,
        )


def attention():
    """The weights and their gradient in the loss, as a training step needs them."""
    loss, mask = normal(8, 8, 256, 256), jnp.tri(256, dtype=bool)
    cotangent, shape = loss[::-1], loss.shape

    def both(name, fn, *args):
        def run(loss, cotangent, *args):
            weights, pull_back = jax.vjp(lambda loss: fn(loss, *args), loss)
            return weights, pull_back(cotangent)[0]

        return Contender(name, jax.jit(run), (loss, cotangent, *args))

    def entmax(loss, alpha):
        return fejax.gibbs(loss, penalty=fejax.Tsallis(alpha))

    def sums_to_one(ours, _):
        np.testing.assert_allclose(ours[0].sum(-1), 1, rtol=1e-5)

    softmax = [both("softmax", softmin)]
    yield Case(f"attention {shape}, KL", both("fejax", fejax.gibbs), softmax, floor=1 / 1.3)
    yield Case(
        "attention, KL, causal mask",
        both("fejax", lambda loss, mask: fejax.gibbs(loss, where=mask), mask),
        [both("softmax", lambda loss, mask: softmin(jnp.where(mask, loss, jnp.inf)), mask)],
        floor=1 / 1.3,
    )
    for alpha in (1.5, 2.0):
        ours = both("fejax", partial(entmax, alpha=alpha))
        yield Case(f"attention, α = {alpha}", ours, softmax, floor=1 / 3, check=sums_to_one)
    peer, torch = installed("entmax"), installed("torch")
    if peer is None:
        return
    scores, upstream = (torch.tensor(np.array(a)) for a in (-loss, cotangent))

    def in_torch(name, fn):
        def run():
            weights = fn(scores.requires_grad_())
            return weights.detach(), torch.autograd.grad(weights, scores, upstream)[0]

        return Contender(name, run, jittable=False, answer=lambda r: (r[0].numpy(), -r[1].numpy()))

    def mostly_close(ours, theirs):
        # Above α = 2 the peer's own weights are off near the threshold.
        for mine, other in zip(ours, theirs, strict=True):
            assert np.mean(np.abs(mine - other) > 1e-3) < 1e-4

    exact = {1.5: peer.entmax15, 2.0: peer.sparsemax}
    for alpha in (1.25, 1.5, 2.0, 3.0):
        # Its 50 halvings are more than float32 can use.
        peers = [
            in_torch("entmax, 24 halvings", partial(peer.entmax_bisect, alpha=alpha, n_iter=24))
        ]
        if alpha in exact:
            peers.append(in_torch("entmax, top 32", partial(exact[alpha], k=32)))
        ours = both("fejax", entmax, alpha)
        yield Case(f"attention, traced α = {alpha}", ours, peers, floor=3, check=mostly_close)


def cases():
    yield from sweeps()
    yield from attention()
    for shape in [(65536, 16), (1024, 1024), (1, 10**6)]:
        name = f"gibbs, Euclidean, {shape}"
        yield against(name, sparsemax, "optax", project, normal(*shape), floor=10)
    for shape in [(30_001, 7), (1000, 1001), (37, 5001), (100_003,)]:
        name = f"gibbs, KL, {shape}"
        yield against(name, fejax.gibbs, "softmax", softmin, normal(*shape), floor=0.8)
    yield against("gibbs, 100 states", fejax.gibbs, "softmax", softmin, normal(100), floor=1 / 2)

    def gradient(fn):
        return jax.jit(jax.grad(lambda loss: jnp.sum(fn(loss) ** 2)))

    for name, ours, peer in [("KL", fejax.gibbs, softmin), ("Euclidean", sparsemax, project)]:
        name = f"grad of gibbs, {name}, (1000, 1000)"
        yield against(name, gradient(ours), "plain JAX", gradient(peer), normal(1000, 1000))

    def plain_renyi(q, p, alpha):
        return jnp.log(jnp.sum(q * jnp.exp((alpha - 1) * jnp.log(q / p)))) / (alpha - 1)

    slopes = (jax.jit(jax.grad(fn)) for fn in (fejax.renyi_divergence, plain_renyi))
    q = softmin(normal(100_003))
    yield against(
        "grad of renyi_divergence, 100,003",
        next(slopes),
        "plain JAX",
        next(slopes),
        *(q, q[::-1], 1.5),
        # On the simplex, a gradient is defined up to a constant.
        check=lambda *pair: close(1e-3, 1e-3)(*(slope - slope[0] for slope in pair)),
    )
