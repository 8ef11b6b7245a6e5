"""Certificates on Fashion-MNIST: `python -m benchmarks.fashion_mnist FOLDER`."""

import argparse
import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from tabulate import tabulate

from fejax import pac_bayes

DELTA = 0.035


def read(folder, part):
    def array(name, header):
        with gzip.open(folder / f"{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    return array("images-idx3", 16).reshape(-1, 28, 28), array("labels-idx1", 8)


def pooling(cells):
    """Weights that average 28 pixels into overlapping cells."""
    width = 28 / cells
    distance = np.arange(28) + 0.5 - width * (np.arange(cells)[:, None] + 0.5)
    return jnp.asarray(np.maximum(1 - abs(distance) / width, 0) / width, jnp.float32)


def edges(image):
    """Oriented edges, ridges and brightness on a coarse grid: a layer with nothing to learn.

    It was designed by hand, with these images in view, and no certificate pays for that choice.
    It looks at one image at a time, so it is part of the network and reveals nothing of the rest.
    """
    image = jnp.sqrt(image / 255)
    padded = jnp.pad(image, 1)

    def shifted(down, right):
        return padded[1 + down : 29 + down, 1 + right : 29 + right]

    dx, dy = shifted(0, 1) - shifted(0, -1), shifted(1, 0) - shifted(-1, 0)
    angles = np.arange(8) * np.pi / 4
    length = jnp.sqrt(dx**2 + dy**2)
    slopes = [np.cos(a) * dx + np.sin(a) * dy - 0.7 * length for a in angles]
    lines = [(0, 1), (1, 0), (1, 1), (1, -1)]
    ridges = [2 * image - shifted(i, j) - shifted(-i, -j) for i, j in lines]
    maps = [*(6 * s for s in slopes), *ridges, *(-r for r in ridges), image / 2]
    pooled = jnp.sqrt(pooling(7) @ jax.nn.relu(jnp.stack(maps)) @ pooling(7).T)
    return jax.nn.standardize(pooled.reshape(-1))


def pixels(image):
    return jax.nn.standardize(jnp.sqrt(image / 255).reshape(-1))


def dense(*widths):
    layers = [part for width in widths for part in (linen.Dense(width), linen.relu)]
    return linen.Sequential(layers[:-1])


# Each candidate is the widths of its dense layers, and its options for `train`.
LEARNT = [
    ((width, 10), {"prior_fraction": fraction, "prior_steps": 3000, "num_steps": 300})
    for width in (64, 256)
    for fraction in (0.5, 0.75)
]
FREE = [
    (widths, {"prior_fraction": 0, "num_steps": num_steps})
    for widths in ((10,), (32, 10))
    for num_steps in (2000, 8000)
]


def compare(train, test, features, candidates):
    """A row for each candidate. They share δ, so all their certificates hold together."""
    extract = jax.jit(lambda images: jax.lax.map(features, images, batch_size=100))
    x, x_test = extract(train[0]), extract(test[0])
    train_key, certify_key, test_key = jax.random.split(jax.random.key(0), 3)
    for widths, options in candidates:
        trained = pac_bayes.train(train_key, dense(*widths), x, train[1], **options)
        result = pac_bayes.certify(
            certify_key, trained, delta=DELTA, num_candidates=len(candidates)
        )
        yield {
            "Network": f"{features.__name__}, " + "-".join(map(str, (x.shape[1], *widths))),
            "Prior's share": f"{options['prior_fraction']:.0%}",
            "Steps": options["num_steps"],
            "Certificate": result.bound,
            "Test error": np.mean(trained.predict(test_key, x_test) != test[1]),
            "Empirical risk": result.risk,
            "KL": float(result.kl),
            "n": int(result.n),
            "Prior's test-set bound": result.prior_bound,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four `*-ubyte.gz` files")
    folder = parser.parse_args().folder
    train, test = read(folder, "train"), read(folder, "t10k")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, δ = {DELTA} for each table")
    print("The edge features were designed by hand.\n")
    for features in (edges, pixels):
        for candidates in (LEARNT, FREE):
            rows = list(compare(train, test, features, candidates))
            formats = [".1f" if name == "KL" else ".4f" for name in rows[0]]
            print(tabulate(rows, "keys", "github", floatfmt=formats), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
