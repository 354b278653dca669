"""Taking records off the device without waiting for it."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_copy = jax.jit(lambda arrays: [jnp.copy(x) for x in arrays])


def _local(x: jax.Array) -> jax.Array:
    if x.is_fully_replicated:
        return x.addressable_data(0)
    if not x.is_fully_addressable:
        raise ValueError(f"A value of shape {x.shape} is spread over several hosts. Return it replicated.")
    return x


def detach(leaves: list[Any]) -> list[Any]:
    """Queues copies of `leaves`, which stay right when the originals are donated or changed."""
    copies, groups = list(leaves), defaultdict(list)
    for i, x in enumerate(leaves):
        if isinstance(x, jax.Array):
            copies[i] = x if x.sharding.num_devices == 1 else _local(x)
            groups[copies[i].sharding].append(i)
        elif isinstance(x, np.ndarray):
            copies[i] = x.copy()
    with jax.set_mesh(None):  # The arrays may be on fewer devices than the caller's mesh.
        for group in groups.values():
            for i, copy in zip(group, _copy([copies[i] for i in group]), strict=True):
                copies[i] = copy
    return copies
