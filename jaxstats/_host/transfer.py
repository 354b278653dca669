"""Taking records off the device without waiting for it."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstats._core.axes import replicated

T = TypeVar("T")


@jax.jit
def _pack(arrays: list[jax.Array]) -> jax.Array:
    """One new buffer of bytes, which makes one transfer."""
    flat = [replicated(x).ravel() for x in arrays]
    return jnp.concatenate([x.astype(jnp.uint8) if x.dtype == bool else x.view(jnp.uint8) for x in flat])


def _local(x: jax.Array) -> jax.Array:
    if x.is_fully_replicated:
        return x.addressable_data(0)
    if not x.is_fully_addressable:
        raise ValueError(f"A value of shape {x.shape} is spread over several hosts. Return it replicated.")
    return x


def fetch_later(tree: T) -> Callable[[], T]:
    """Queues a copy of `tree`, and returns a function that waits for it and gives it as NumPy arrays.

    The copy stays right when the original is donated or changed.
    """
    leaves, structure = jax.tree.flatten(tree)
    groups = defaultdict(list)
    for i, x in enumerate(leaves):
        if isinstance(x, jax.Array):
            leaves[i] = x = x if x.sharding.num_devices == 1 else _local(x)
            groups[x.sharding].append(i)
        elif isinstance(x, np.ndarray):
            leaves[i] = x.copy()
    packs = []
    for group in groups.values():
        with jax.set_mesh(None):  # The arrays may be on other devices than the caller's mesh.
            packs.append((_pack([leaves[i] for i in group]), [(i, leaves[i].shape, leaves[i].dtype) for i in group]))
    for i in itertools.chain(*groups.values()):
        leaves[i] = None

    @functools.cache
    def fetch() -> T:
        for packed, layout in packs:
            data, start = np.asarray(packed), 0
            for i, shape, dtype in layout:
                leaves[i] = np.ndarray(shape, dtype, data, start)
                start += leaves[i].nbytes
        return jax.tree.unflatten(structure, leaves)

    return fetch
