"""Runs the right kernels over a list of arrays, on each platform."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstats._core import kernels
from jaxstats._core.axes import replicated
from jaxstats._core.kernels import Pass

Kernel = Callable[[jax.Array, int, Any], Pass]
Arrays = Sequence[jax.Array]

_BUNDLE_BYTES = 2**17
_BUNDLE_SHARE = 0.03


def _join(parts: Sequence[Pass]) -> Pass:
    return jax.tree.map(lambda *columns: lax.concatenate([replicated(x) for x in columns], 0), *parts)


def _one_by_one(kernel: Kernel, arrays: Arrays, rows: Sequence[int], dtype: Any) -> Pass:
    return _join([kernel(x, n, dtype) for x, n in zip(arrays, rows, strict=True)])


def _bundle(arrays: Arrays) -> jax.Array:
    return lax.concatenate([x[None] if x.ndim == 0 else x for x in arrays], 0)


def _alike(careful: bool, arrays: Arrays, rows: int, dtype: Any) -> Pass:
    """Measures arrays of one type. They finish together and small ones share a kernel, to save compile time.

    A bundle is a copy, so bundles take turns in a loop and only one is in memory.
    """
    nbytes = arrays[0].size * arrays[0].dtype.itemsize
    size = min(len(arrays), max(_BUNDLE_BYTES // nbytes, int(_BUNDLE_SHARE * len(arrays))))
    if size < 3:
        parts = [kernels.block_partials(x, rows, dtype, careful) for x in arrays]
        return kernels.finish_partials(*(lax.concatenate(columns, 0) for columns in zip(*parts, strict=True)))
    padded = [*arrays, *arrays[: -len(arrays) % size]]
    bundles = [functools.partial(_bundle, padded[i : i + size]) for i in range(0, len(padded), size)]

    def measure(bundle: jax.Array) -> list[jax.Array]:
        return kernels.block_partials(bundle, size * rows, dtype, careful)

    if len(bundles) == 1:
        return kernels.finish_partials(*measure(bundles[0]()))
    found = lax.map(lambda i: measure(lax.switch(i, bundles)), jnp.arange(len(bundles)))
    return kernels.finish_partials(*(x.reshape(-1, *x.shape[2:])[: len(arrays) * rows] for x in found))


def _fused(careful: bool, arrays: Arrays, rows: Sequence[int], dtype: Any) -> Pass:
    groups = defaultdict(list)
    for i, x in enumerate(arrays):
        groups[jax.typeof(x), rows[i]].append(i)
    found = _join([_alike(careful, [arrays[i] for i in group], n, dtype) for (_, n), group in groups.items()])
    starts = np.cumsum([0, *rows])
    order = np.concatenate([np.arange(starts[i], starts[i + 1]) for group in groups.values() for i in group])
    return jax.tree.map(lambda x: x[np.argsort(order)], found)


@jax.custom_batching.custom_vmap
def _all_runs(flag: jax.Array) -> jax.Array:
    """`flag.all()`, over vmapped axes too: a `cond` on a batched flag would run both branches."""
    return flag.all()


_all_runs.def_vmap(lambda _, __, flag: (_all_runs(flag), False))


def _quick_first(quick: Pass, careful: Callable[[], Pass], sizes: np.ndarray) -> Pass:
    """Keeps the quick figures unless a square may have overflowed or underflowed."""
    squares, total = quick.sums[:, kernels.SQUARES], quick.sums[:, kernels.TOTAL]
    info = jnp.finfo(squares.dtype)
    all_zero = (quick.peaks == 0).all(1)
    large_enough = squares >= (sizes * float(info.tiny) * 2**20).astype(info.dtype)
    trusted = (squares < float(info.max) / 2**40) & (large_enough | all_zero)
    shrink, magnify = kernels.shrink_and_magnify(info.dtype)
    # Shrunk squares are read only when the plain ones overflow; a trusted row is then negligible.
    sums = jnp.stack([squares, total, jnp.zeros_like(total), total * shrink, squares * magnify**2], 1)
    full = Pass(sums, quick.peaks, jnp.zeros_like(quick.peaks, jnp.uint32))

    def mended() -> Pass:
        return jax.tree.map(functools.partial(jnp.where, trusted[:, None]), full, careful())

    return lax.cond(_all_runs(trusted), lambda: full, mended)


def on_cpu(arrays: Arrays, rows: Sequence[int], dtype: Any, partitioned: bool) -> Pass:
    """A quick pass, and a careful one only on the rare steps that need it."""
    # A partitioned variadic reduce gathers, and so may a reshape or a bundle.
    if partitioned:
        quick, careful = (functools.partial(_one_by_one, k) for k in (kernels.plain_quick, kernels.plain_careful))
    else:
        quick, careful = (functools.partial(_fused, flag) for flag in (False, True))
    sizes = np.repeat([x.size / n for x, n in zip(arrays, rows, strict=True)], rows)
    return _quick_first(quick(arrays, rows, dtype), lambda: careful(arrays, rows, dtype), sizes)


def on_accelerator(arrays: Arrays, rows: Sequence[int], dtype: Any) -> Pass:
    """One careful pass. Memory bandwidth is the limit there, and a `cond` may wait on the host."""
    return _one_by_one(kernels.plain_careful, arrays, rows, dtype)


def run_passes(arrays: Arrays, rows: Sequence[int], dtype: Any, partitioned: bool) -> Pass:
    """Measures `rows[i]` slices of each `arrays[i]`, none of them empty."""
    return lax.platform_dependent(
        cpu=lambda: on_cpu(arrays, rows, dtype, partitioned),
        default=lambda: on_accelerator(arrays, rows, dtype),
    )
