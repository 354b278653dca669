"""`gradient_stats` against a finite check and a norm."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxstats as js
from benchmarks.harness import LARGE, POLICY, Row, gpt_shapes, race, random_tree, ratio

try:
    from jmp import all_finite
except ImportError:  # The same check, as apply_if_finite makes it.

    def all_finite(tree: Any) -> jax.Array:
        return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


CONTENDERS = {
    "ours": js.gradient_stats,
    "peer": lambda tree: (all_finite(tree), optax.tree.norm(tree)),
    "norm": optax.tree.norm,
}


def compare(label: str, tree: Any, wrap: Any = lambda f: f, at_most: float | None = None) -> Iterator[Row]:
    compiled = {name: jax.jit(wrap(f)).lower(tree).compile() for name, f in CONTENDERS.items()}
    times = race({name: lambda f=f: f(tree) for name, f in compiled.items()})
    yield ratio(f"{label}: against all_finite + norm", times["ours"], times["peer"], at_most)
    yield ratio(f"{label}: against the norm alone", times["ours"], times["norm"])
    if label.startswith(tuple(LARGE)):
        size, temporary = sum(x.nbytes for x in jax.tree.leaves(tree)), compiled["ours"].memory_analysis()
        share = temporary.temp_size_in_bytes / size
        yield Row(f"{label}: temporary memory, share", share, f"{share * size / 1e6:.2f} MB", 0.05)
        if jax.default_backend() != "cpu":
            copy = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree))
            times = race({"ours": lambda: compiled["ours"](tree), "copy": lambda: copy(tree)})
            yield ratio(f"{label}: share of copy bandwidth", times["copy"] / 2, times["ours"])


def run() -> Iterator[Row]:
    for name, shapes in LARGE.items():
        for dtype in ("float32", "bfloat16", "float16"):
            limit = None if dtype == "float16" else 0.9
            yield from compare(f"{name} {dtype}", random_tree(shapes, dtype), at_most=limit)
    tree = random_tree(LARGE["34M"])
    yield from compare("34M with a NaN", tree | {"embed": tree["embed"].at[0, 0].set(jnp.nan)})
    yield from compare("34M, 4 runs in vmap", jax.tree.map(lambda x: jnp.stack([x] * 4), tree), jax.vmap)
    steps = jax.tree.map(lambda x: jnp.stack([x] * 2000), random_tree(POLICY))
    yield from compare("10k, 2000 steps in scan", steps, lambda f: lambda trees: jax.lax.map(f, trees))

    tenfold, stats = random_tree(gpt_shapes(512, 80, 163840)), jax.jit(js.gradient_stats)
    times = race({"one": lambda: stats(tree), "ten": lambda: stats(tenfold)})
    growth = optax.tree.size(tenfold) / optax.tree.size(tree)
    yield ratio("time per element at 336M against 34M", times["ten"] / growth, times["one"])
