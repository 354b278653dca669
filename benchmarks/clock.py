"""The clock's device time, taken without waiting, against timings that block."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxstats as js
from benchmarks.harness import Row

CALLS = 10


def _compare(products: int) -> Row:
    progress, size = js.Progress(), 512 if jax.default_backend() == "cpu" else 8192

    def work(carry: Any) -> Any:
        x = jax.lax.fori_loop(0, products, lambda _, x: jnp.tanh(x @ x), carry[0])
        return x, progress.update(carry[1], x[0, 0])

    step = jax.jit(work, donate_argnums=0)
    carry, pairs = step((jnp.ones((size, size)), progress.init())), []
    for _ in range(31):
        clock = js.Clock()
        timed, carry = clock.time(step), jax.block_until_ready((carry[0], progress.init()))
        for _ in range(CALLS):
            carry = timed(carry)
        ours, start = clock.stamp(carry[1]).gpu_timing_stats.mean_ms, time.perf_counter()
        for _ in range(CALLS):
            carry = jax.block_until_ready(step(carry))
        pairs.append((ours, (time.perf_counter() - start) * 1e3 / CALLS))
    ours, blocking = np.array(pairs[1:]).T
    error, detail = (
        abs(float(np.median(ours / blocking)) - 1),
        f"{np.median(ours):.4g} ms / {np.median(blocking):.4g} ms",
    )
    return Row(f"relative difference, steps of {np.median(blocking):.0f} ms", error, detail, 0.05)


def run() -> Iterator[Row]:
    yield from map(_compare, (5, 25))
