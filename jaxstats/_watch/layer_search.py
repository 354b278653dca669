"""The names of a guard's per-layer rows, which its state does not hold."""

import re
import sys
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxstats._core.layers import Grouping
from jaxstats._core.leaves import is_measured, is_variable, unbox
from jaxstats._watch.anatomy import Named, is_monitor
from jaxstats._watch.paths import Path, children, follow, holds, nodes, spelled

_DEPTHS = (None, 1, 2, 3, 4, 5)
_MOST_TRIES = 300


def _is_optimizers(node: object) -> bool:
    return is_monitor(node) or type(node).__module__.startswith("optax.")


def _shapes(tree: object) -> object:
    def shape(x: object) -> jax.ShapeDtypeStruct | None:
        if hasattr(x, "shape") and is_measured(x):
            return jax.ShapeDtypeStruct(x.shape, np.float32)
        return None

    return jax.tree.map(shape, unbox(tree))


def _parameter_trees(node: object) -> Iterator[object]:
    """The shapes of the largest subtrees that may have the form of the parameters."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(node, nnx.Module):
        yield _shapes(nnx.state(node, nnx.Param))
    if is_monitor(node):
        yield from _parameter_trees(node.inner_state)  # type: ignore[attr-defined]
    elif holds(node, _is_optimizers):
        for child in children(node).values():
            yield from _parameter_trees(child)
    elif not is_variable(node) and jax.tree.leaves(shapes := _shapes(node)):
        yield shapes


def trees_around(state: Named, guard: Path) -> list[list[object]]:
    """What may be a guard's parameters: in its own state, and then ever further out."""
    around = (follow(state, guard[:end]) for end in range(len(guard), 0, -1))
    anywhere = [x for part in state.values() for x in _parameter_trees(part)]
    return [*(list(_parameter_trees(node)) for node in around), anywhere]


def _groupings(tree: object) -> Iterator[Grouping]:
    inner = {x for path, _ in nodes(tree) for x in spelled(path[:-1][:3])}
    for stacked in (None, *(rf"(^|/){re.escape(x)}/" for x in sorted(inner)[:8])):
        yield from (Grouping(depth, stacked=stacked) for depth in _DEPTHS)


def _fit(tree: object, sizes: np.ndarray) -> tuple[str, ...] | None:
    """Frozen layers, and all before the first window closes, have a size of 0."""
    for grouping in _groupings(tree):
        try:
            rows = grouping.rows(tree)  # type: ignore[arg-type]
        except ValueError:  # A scalar cannot be stacked.
            continue
        if len(rows.names) != len(sizes):
            continue
        leaves = np.array([x.size for x in jax.tree.leaves(tree)])
        slices = np.repeat(leaves // rows.slices, rows.slices)
        own = [slices[list(members)].sum() for members in rows.members]
        if np.all((sizes == own) | (sizes == 0)):
            return rows.names
    return None


def find_names(
    choices: Sequence[Sequence[object]], sizes: np.ndarray
) -> tuple[str, ...] | None:
    """The names, from the first list of trees in which any fit, if those all agree."""
    parts = [x for trees in choices for tree in trees for x in children(tree).values()]
    for trees in (*choices, parts[:_MOST_TRIES] if sizes.all() else ()):
        if found := {_fit(tree, sizes) for tree in trees} - {None}:
            return found.pop() if len(found) == 1 else None
    return None
