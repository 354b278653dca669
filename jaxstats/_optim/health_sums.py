"""The sums over each layer from which its health follows."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstats._core import exponents
from jaxstats._core.accelerator import first_axes
from jaxstats._core.axes import Axes, owned, replicated
from jaxstats._core.layers import Rows
from jaxstats._core.leaves import widen


class Leaf(NamedTuple):
    """One parameter's arrays. The last two are there only with a second moment."""

    param: jax.Array
    raw_gradient: jax.Array  # As the backward pass made it.
    gradient: jax.Array  # As the optimizer gets it.
    update: jax.Array
    state: list[jax.Array]
    second_moment: jax.Array | None
    responses: list[jax.Array]


class Sums(NamedTuple):
    """Each has a row for each slice, or for each layer."""

    size: jax.Array
    num_narrow: jax.Array
    param_squares: jax.Array
    change_squares: jax.Array
    num_updated: jax.Array
    num_moved: jax.Array
    num_broken: jax.Array
    num_with_moment: jax.Array
    moments: jax.Array
    ratios: jax.Array
    response_squares: jax.Array
    damped_response_squares: jax.Array
    num_reaching: jax.Array  # Gradients above zero, and then at or above each edge.


def _squared(x: jax.Array) -> jax.Array:
    return jnp.square(jnp.abs(widen(x)))


def _surviving_change(param: jax.Array, update: jax.Array) -> jax.Array:
    new = (param + update).astype(param.dtype)
    if param.dtype.itemsize < 4:  # XLA may skip a rounding, unless the bits are used.
        bits, old_bits = (x.view(f"uint{8 * x.dtype.itemsize}") for x in (new, param))
        new = jnp.where(update == 0, old_bits, bits).view(param.dtype)
    return widen(new) - widen(param)


def _summed(terms: Sequence[jax.Array], slices: int) -> list[jax.Array]:
    """In one reduction, so that XLA computes the terms without writing them out."""
    terms = [x.astype(jnp.int32) if x.dtype == bool else x for x in terms]
    zeros = [jnp.zeros((), x.dtype) for x in terms]
    add = functools.partial(jax.tree.map, operator.add)
    partials = jnp.stack(
        [
            x.astype(jnp.float32)
            for x in lax.reduce(terms, zeros, add, first_axes(terms[0], slices))
        ]
    )
    totals = partials.sum(range(1 + (slices > 1), partials.ndim))
    return list(replicated(totals).reshape(len(terms), slices))


@functools.partial(jax.jit, static_argnums=1)
def _of_leaf(leaf: Leaf, slices: int) -> jax.Array:
    """A row for each slice, with the fields of `Sums` as its columns."""
    change = _surviving_change(leaf.param, leaf.update)
    alike = [x for x in leaf.state if x.shape == leaf.param.shape]
    is_broken = functools.reduce(
        operator.or_, [~jnp.isfinite(x) for x in alike], jnp.zeros_like(change, bool)
    )
    terms = [
        _squared(leaf.param),
        _squared(change),
        leaf.update != 0,
        change != 0,
        is_broken,
    ]
    if leaf.second_moment is not None:
        moment = jnp.abs(widen(leaf.second_moment))
        is_known = (moment > 0) & jnp.isfinite(moment)
        ratio = _squared(leaf.gradient) / jnp.where(is_known, moment, 1)
        terms += [
            is_known,
            *(
                jnp.where(is_known, x, 0)
                for x in (moment, ratio, *map(_squared, leaf.responses))
            ),
        ]
    found = _summed(terms, slices)
    found += [jnp.zeros(slices, jnp.float32)] * (len(Sums._fields) - 3 - len(found))
    for x in leaf.state:
        if x.shape != leaf.param.shape:  # Such as a factored moment.
            found[Sums._fields.index("num_broken") - 2] += ~jnp.isfinite(x).all()
    size = jnp.abs(widen(leaf.raw_gradient))
    reaching = _summed(
        [size > 0, *(size >= 2.0**edge for edge in exponents.EDGES.tolist())], slices
    )
    count = jnp.full(slices, math.prod(leaf.param.shape) / slices, jnp.float32)
    return jnp.stack(
        [count, count * (leaf.param.dtype.itemsize < 4), *found, *reaching], 1
    )


def by_layer(
    leaves: Sequence[Leaf | None], rows: Rows, splits: Sequence[Axes], axes: Axes
) -> jax.Array:
    """None stands for a frozen leaf. `as_sums` names the columns of the result."""
    width = len(Sums._fields) + len(exponents.EDGES)
    parts = [
        _of_leaf(leaf, n)
        if leaf and leaf.param.size
        else jnp.zeros((n, width), jnp.float32)
        for leaf, n in zip(leaves, rows.slices, strict=True)
    ]
    table = jnp.concatenate(parts)
    if axes:
        mine = owned(
            [
                split
                for split, n in zip(splits, rows.slices, strict=True)
                for _ in range(n)
            ],
            axes,
        )
        table = lax.psum(jnp.where(mine[:, None], table, 0), axes)
    members = np.array([member for group in rows.members for member in group])
    layers = np.repeat(np.arange(len(rows.members)), list(map(len, rows.members)))
    return jax.ops.segment_sum(table[members], layers, len(rows.members))


def as_sums(table: jax.Array) -> Sums:
    singles = len(Sums._fields) - 1
    return Sums._make(
        [*jnp.unstack(table[..., :singles], axis=-1), table[..., singles:]]
    )
