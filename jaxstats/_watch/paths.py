"""Going through a pytree one level at a time, so as not to flatten a whole model."""

from collections.abc import Callable, Hashable, Iterator

import jax

Path = tuple[Hashable, ...]


def children(node: object) -> dict[Hashable, object]:
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return {path[0]: child for path, child in pairs if path}


def follow(node: object, path: Path) -> object:
    for key in path:
        node = children(node)[key]
    return node


def nodes(node: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """Every subtree and leaf, each before its children."""
    yield path, node
    for key, child in children(node).items():
        yield from nodes(child, (*path, key))


def holds(tree: object, is_wanted: Callable[[object], bool]) -> bool:
    return any(map(is_wanted, jax.tree.leaves(tree, is_leaf=is_wanted)))


def spelled(path: Path) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]
