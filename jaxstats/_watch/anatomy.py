"""Which of a step's arguments and results are its state, and where its guards are."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, SequenceKey

from jaxstats._core.leaves import is_variable, unbox
from jaxstats._optim.counters import Counters
from jaxstats._optim.state import GuardState, Stored, TrackState
from jaxstats._watch.paths import Path, children, follow, holds, nodes, spelled

Named = Mapping[str, object]  # Arguments, or parts of the state, by name.
Outputs = list[tuple[Path, object]]


def is_monitor(node: object) -> bool:
    return isinstance(node, (GuardState, TrackState))


class Place(NamedTuple):
    """Where a guard or tracker is in the state."""

    path: Path
    name: str
    is_guard: bool
    is_boxed: bool  # In NNX variables. Looking for them on every step would be slow.

    def stored(self, state: Named) -> Stored:
        stored = follow(state, self.path).monitors[self.name]  # type: ignore[attr-defined]
        return unbox(stored) if self.is_boxed else stored


def labelled(names: list[str], paths: list[Path]) -> list[str]:
    """Keys for the logs of guards: none for one, else their names or their places."""
    if len(names) == 1:
        return [""]
    plain = ("opt_state", "inner_state", "inner_states")
    start = int(len({path[:1] for path in paths}) == 1)  # They share an argument.
    words = (spelled(path[start:]) for path in paths)
    places = [
        "/".join(x for x in xs if not (x.isdecimal() or x in plain)) for xs in words
    ]
    for labels in (names, places):
        if len(set(labels)) == len(labels) and all(labels):
            return labels
    return [f"{name}{i}" for i, name in enumerate(names, 1)]


def _outline(tree: object) -> object:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [np.shape(x) for x in leaves]


def _may_be_state(node: object, path: Path, result: object) -> bool:
    """A bare number, or a bare array in last place, is a loss whatever it resembles."""
    if children(node) or jax.dtypes.issubdtype(
        getattr(node, "dtype", float), jax.dtypes.prng_key
    ):
        return True
    is_last = path in ((), (SequenceKey(len(children(result)) - 1),))
    return getattr(node, "ndim", 0) > 0 and not is_last


class Anatomy:
    """What the first call shows. State is what comes back, or is changed in place.

    Attributes:
      returned: the name of the argument that each part of the result takes over from.
      in_place: the arguments that hold NNX variables, and are not returned.
      places: the guards and trackers, by their labels in the log.
      mapped_shape: the shape of their counters, if they are under `vmap` or `pmap`.
    """

    def __init__(self, inputs: Named, result: object) -> None:
        unmatched = {name: _outline(x) for name, x in inputs.items()}
        self.returned = dict(self._matches(result, (), result, unmatched))
        self.in_place = [name for name in unmatched if holds(inputs[name], is_variable)]
        self._spine = {path[:i] for path in self.returned for i in range(len(path))}
        state, _ = self.split(inputs, result)
        found = [
            Place(path, name, isinstance(node, GuardState), holds(node, is_variable))
            for key, part in state.items()
            for path, node in nodes(part, (DictKey(key),))
            if is_monitor(node)
            for name in node.monitors  # type: ignore[attr-defined]
        ]
        counts = [Counters.read(x.stored(state)).calls_seen for x in found]
        self.mapped_shape = max(map(np.shape, counts), default=())
        labels = labelled([x.name for x in found], [x.path for x in found])
        self.places = {} if self.mapped_shape else dict(zip(labels, found, strict=True))

    @property
    def carried(self) -> list[str]:
        return [*self.returned.values(), *self.in_place]

    def split(self, inputs: Named, result: object) -> tuple[Named, Outputs]:
        """The state after a call, and the other results."""
        state, outputs = {name: inputs[name] for name in self.in_place}, []
        for path, part in self._parts(result, ()):
            if path in self.returned:
                state[self.returned[path]] = part
            else:
                outputs.append((path, part))
        return state, outputs

    def _parts(self, node: object, path: Path) -> Iterator[tuple[Path, object]]:
        if path not in self._spine:
            yield path, node
            return
        for key, child in children(node).items():
            yield from self._parts(child, (*path, key))

    def _matches(
        self, node: object, path: Path, result: object, unmatched: dict[str, object]
    ) -> Iterator[tuple[Path, str]]:
        outline = _outline(node) if _may_be_state(node, path, result) else None
        name = next((name for name, x in unmatched.items() if x == outline), None)
        if name is not None:
            del unmatched[name]
            yield path, name
        elif path and holds(node, is_monitor):  # A state that has changed its form.
            yield path, "/".join(["result", *spelled(path)])
        elif len(path) < 2:
            for key, child in children(node).items():
                yield from self._matches(child, (*path, key), result, unmatched)
