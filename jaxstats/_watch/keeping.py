"""Keeping the arguments of recent calls, for as long as one may need a replay."""

import functools
import pathlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxstats._core.leaves import is_variable
from jaxstats._watch.anatomy import Anatomy, Named
from jaxstats._watch.paths import holds

_CALLS_IN_BOUND = 8  # State is only kept if the bound has room for so many calls.
_CHEAP_COPY = 2**16  # Bytes of donated state that are worth copying on every step.


class Kept(NamedTuple):
    leaves: list[object]
    structure: PyTreeDef
    nbytes: int

    @classmethod
    def nothing(cls) -> "Kept":
        return cls(*jax.tree.flatten({}), 0)

    @property
    def arguments(self) -> dict[str, object]:
        return jax.tree.unflatten(self.structure, self.leaves)


@jax.jit
def _copied(arrays: list[jax.Array]) -> list[jax.Array]:
    return list(map(jnp.copy, arrays))


def _size(tree: object) -> int:
    return sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(tree))


def _is_deleted(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def _safe(tree: object) -> object:
    """A copy of the arrays on the device, which a donation leaves alone."""
    leaves, structure = jax.tree.flatten(tree)
    copies = iter(_copied([x for x in leaves if isinstance(x, jax.Array)]))
    leaves = [next(copies) if isinstance(x, jax.Array) else x for x in leaves]
    return jax.tree.unflatten(structure, leaves)


class Keeper:
    """Keeps the batch, and as much of the state as is free or cheap to keep."""

    def __init__(self, bound: int) -> None:
        self._bound = bound
        # Until the first call has shown what is state, and what is donated:
        self._names: list[str] | None = None
        self._donated: set[str] = set()
        self._nbytes = 0

    def keep(self, inputs: Named) -> Kept:
        names, donated = self._names, self._donated
        if names is None:
            plain = [name for name, x in inputs.items() if not holds(x, is_variable)]
            names = self._fitting(inputs, plain, self._bound)
            donated = set(names)
        kept = {
            name: _safe(inputs[name]) if name in donated else inputs[name]
            for name in names
            if name in inputs
        }
        leaves, structure = jax.tree.flatten(kept)
        # A loader may fill the same buffer again.
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
        nbytes = _size(leaves) if self._names is None else self._nbytes
        return Kept(leaves, structure, nbytes)

    def learn(self, anatomy: Anatomy, inputs: Named) -> None:
        """Looks at the first call's arguments, after the call."""
        self._donated = {name for name, x in inputs.items() if holds(x, _is_deleted)}
        batch = [name for name in inputs if name not in anatomy.carried]
        batch = self._fitting(inputs, batch, self._bound // 2)
        cheap = [
            name
            for name in anatomy.returned.values()
            if name in inputs
            and not holds(inputs[name], is_variable)
            and (name not in self._donated or _size(inputs[name]) <= _CHEAP_COPY)
        ]
        room = self._bound // _CALLS_IN_BOUND - _size([inputs[x] for x in batch])
        self._names = batch + self._fitting(inputs, cheap, room)
        self._nbytes = _size([inputs[x] for x in self._names])

    @staticmethod
    def _fitting(inputs: Named, names: list[str], room: int) -> list[str]:
        """The smallest of these arguments, as far as there is room."""
        sizes = {name: _size(inputs[name]) for name in names}
        fitting = []
        for name in sorted(names, key=sizes.__getitem__):
            if (room := room - sizes[name]) >= 0:
                fitting.append(name)
        return fitting


def _plain(leaf: jax.Array | np.ndarray) -> np.ndarray:
    """NumPy's files cannot hold keys, or JAX's narrow floats."""
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def _arrays(batch: Named) -> Iterator[tuple[str, np.ndarray]]:
    spell = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    for path, leaf in jax.tree.leaves_with_path(batch):
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            for shard in leaf.addressable_shards:
                start = ",".join(str(x.start or 0) for x in shard.index)
                yield f"{spell(path)}[{start}]", _plain(shard.data)
        elif isinstance(leaf, jax.Array):
            yield spell(path), _plain(leaf)
        elif np.asarray(leaf).dtype != object:
            array = np.asarray(leaf)
            yield spell(path), array if array.dtype.kind in "SU" else _plain(array)


def save(batch: Named, path: pathlib.Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **dict(_arrays(batch)))  # type: ignore[arg-type]
