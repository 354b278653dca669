"""Unscaling and clipping, in one multiplication of the gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstats._core.axes import Axes, split_axes
from jaxstats._core.leaves import is_measured, map_measured, widen
from jaxstats._core.tally import Tally

_HUGE = 2.0**64


def counted_leaves(mask: Any, grads: Any) -> Any:
    """Spreads an optax mask to one flag for each leaf of `grads`."""
    # A callable tree of flags, such as an Equinox module, is a mask and not a function.
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
    mask = True if mask is None else mask(grads) if is_function else mask
    try:
        return jax.tree.map(lambda flag, subtree: jax.tree.map(lambda _: bool(flag), subtree), mask, grads)
    except (TypeError, ValueError) as error:
        raise ValueError(f"mask must be a tree of fixed booleans that is a prefix of the parameters. {error}") from None


def without_frozen(tree: Any, counted: Any) -> Any:
    """Empties the frozen leaves, so that they keep their rows and add nothing to them."""
    return map_measured(lambda x, flag: x if flag else np.zeros(0, jnp.result_type(x)), tree, counted)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _norm_of(splits: tuple[Axes, ...], leaves: list[jax.Array], factor: jax.Array, norm: jax.Array) -> jax.Array:
    """Returns `norm`, already measured, with the derivative of the norm of `leaves` times `factor`."""
    return norm


@_norm_of.defjvp
def _norm_of_jvp(splits: tuple[Axes, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    leaves, factor, _ = primals
    norm = _norm_of(splits, *primals)
    change = jnp.zeros_like(norm)
    for x, dx, axes in zip(leaves, tangents[0], splits, strict=True):
        x = widen(x)
        direction = jnp.where(jnp.isfinite(x), x, 0) * factor.astype(x.dtype) / norm.astype(x.dtype)
        change += lax.psum(jnp.sum(jnp.conj(direction) * widen(dx)).real, axes).astype(norm.dtype) * factor
    return norm, change


def clip_factors(
    grads: Any, tally: Tally, unscale: jax.Array, cap: jax.Array, axis_name: Any
) -> tuple[jax.Array, jax.Array]:
    """Two factors whose product unscales `grads` and clips them. As one, it could flush to zero."""
    dtype = tally.sums.dtype
    unscale, cap = unscale.astype(dtype), cap.astype(dtype)
    norm = tally.norm(unscale)
    clips = jnp.isfinite(norm) & (norm > cap)
    shrink = jnp.where(clips & (norm > _HUGE), 1 / _HUGE, jnp.ones_like(norm))
    first = unscale * shrink
    leaves = [jnp.asarray(x) for x in jax.tree.leaves(grads) if is_measured(x)]
    norm = _norm_of(split_axes(grads, axis_name), leaves, first, jnp.where(clips, tally.norm(first), 1))
    return first, jnp.where(clips, jnp.where(clips, cap, 1) / norm, 1)


def rescale(grads: Any, counted: Any, ok: jax.Array, unscale: Any, factors: tuple[Any, Any], like: Any) -> Any:
    """The gradients for the optimizer, in the types of `like`. They are always finite."""

    def one(x: Any, flag: bool, like: Any) -> jax.Array:
        x = widen(x)
        first, second = (jnp.asarray(factor, x.dtype) for factor in (factors if flag else (unscale, 1)))
        x = jnp.where(ok if flag else ok & jnp.isfinite(x), x, 0) * first
        # The selection keeps XLA from multiplying the two factors first.
        return (jnp.where(ok, x, 0) * second).astype(jnp.result_type(like))

    return map_measured(one, grads, counted, like)
