import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import brentq
from scipy.special import rel_entr

from benchmarks.harness import Case, Contender, close
from fejax import pac_bayes

# Halvings that bring a bracket of width 1 under 1e-5.
HALVINGS = 17


def bisection(risk, budget, unroll):
    spare = budget - jax.scipy.special.xlogy(risk, risk) - (1 - risk) * jnp.log(1 - risk)

    def halve(_, bracket):
        low, high = bracket
        middle = (low + high) / 2
        is_inside = -risk * jnp.log(middle) - (1 - risk) * jnp.log(1 - middle) <= spare
        return jnp.where(is_inside, middle, low), jnp.where(is_inside, high, middle)

    return jax.lax.fori_loop(0, HALVINGS, halve, (risk, jnp.ones_like(risk)), unroll=unroll)[1]


def scipy_loop(risks, budgets):
    def excess(p, risk, budget):
        return rel_entr(risk, p) + rel_entr(1 - risk, 1 - p) - budget

    pairs = zip(risks.tolist(), budgets.tolist(), strict=True)
    return np.array([brentq(excess, pair[0], 1 - 1e-15, pair, xtol=1e-5) for pair in pairs])


def pairs(size):
    """Budgets stay above 1e-3, where rounding does not spoil the bisection's accuracy."""
    rng = np.random.default_rng(0)
    return jnp.float32(rng.uniform(0, 0.9, size)), jnp.float32(10 ** rng.uniform(-3, 0, size))


def against_bisection(size, floor):
    data = pairs(size)
    loop = jax.jit(lambda risk, budget: bisection(risk, budget, False))
    unrolled = jax.jit(lambda risk, budget: bisection(risk, budget, True))
    return Case(
        f"kl_inverse, {size:,} pairs",
        Contender("fejax", pac_bayes.kl_inverse, data),
        [
            Contender("jitted bisection", loop, data),
            Contender("the same, unrolled", unrolled, data),
        ],
        floor=floor,
        check=close(rtol=0, atol=2e-5),
    )


def cases():
    yield against_bisection(10**6, floor=2)
    yield against_bisection(1000, floor=None)
    data = pairs(10**4)
    yield Case(
        "kl_inverse, 10,000 pairs",
        Contender("fejax", pac_bayes.kl_inverse, data),
        [Contender("loop over brentq", scipy_loop, data, jittable=False)],
        floor=100,
        check=close(rtol=0, atol=2e-5),
    )
