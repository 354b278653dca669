"""Which named axes each leaf is split on, inside `shard_map`, `pmap` or `vmap`."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxstats._core.checks import is_traced
from jaxstats._core.leaves import is_measured, unbox

Axes = tuple[Hashable, ...]


def _is_spec(node: Any) -> bool:
    return isinstance(node, PartitionSpec)


def _names(entries: Any) -> Axes:
    return tuple(dict.fromkeys(jax.tree.leaves([tuple(x) if _is_spec(x) else x for x in entries])))


def all_axes(axis_name: Any) -> Axes:
    """Every axis that `axis_name` mentions: it is a name, several, or a tree of PartitionSpecs."""
    return _names(jax.tree.leaves(axis_name, is_leaf=_is_spec))


def _varying(value: Any) -> frozenset[Hashable]:
    return jax.typeof(value).manual_axis_type.varying


def split_axes(tree: Any, axis_name: Any) -> tuple[Axes, ...]:
    """For each measured leaf, the axes along which devices hold different parts of it."""
    if any(map(_is_spec, jax.tree.leaves(axis_name, is_leaf=_is_spec))):

        def spread(spec: Any, subtree: Any) -> list[PartitionSpec]:
            return [PartitionSpec() if spec is None else spec for x in jax.tree.leaves(subtree) if is_measured(x)]

        spread_specs = jax.tree.map(spread, unbox(axis_name), unbox(tree), is_leaf=lambda x: x is None or _is_spec(x))
        return tuple(_names([spec]) for spec in jax.tree.leaves(spread_specs, is_leaf=_is_spec))
    axes = all_axes(axis_name)
    # Without check_vma, not even the device's own index is known to vary.
    untracked = {axis for axis in axes if axis not in _varying(lax.axis_index(axis))}
    leaves = filter(is_measured, jax.tree.leaves(tree))
    return tuple(tuple(axis for axis in axes if axis in untracked or axis in _varying(x)) for x in leaves)


def may_be_partitioned(arrays: list[Any]) -> bool:
    """Whether the compiler may split one of `arrays` over several devices. A tracer does not tell."""
    if not is_traced(arrays):
        return any(isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 for x in arrays)
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() > 1 and not (mesh.axis_names and mesh.are_all_axes_manual)


def replicated(value: jax.Array) -> jax.Array:
    """Gathers a small array on an Explicit mesh, where it could not be joined to others."""
    sharding = jax.typeof(value).sharding
    return jax.sharding.reshard(value, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else value
