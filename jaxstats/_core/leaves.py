"""Which leaves of a tree count, and in what precision."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_measured(leaf: Any) -> bool:
    """Whether a leaf is a real or complex float. All others pass through jaxstats untouched."""
    if isinstance(leaf, (float, complex)):
        return True
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def map_measured(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    return jax.tree.map(lambda x, *more: fn(x, *more) if is_measured(x) else x, tree, *rest)


def wide_dtype(leaf: Any) -> np.dtype:
    """`promote_types(dtype, float32)`, which JAX itself refuses to apply to float8."""
    dtype = jnp.result_type(leaf)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(leaf: Any) -> jax.Array:
    return jnp.asarray(leaf, wide_dtype(leaf))


def real_dtype(tree: Any) -> np.dtype:
    """The type of a tree's statistics: float64 if any leaf has that precision, else float32."""
    double = any(jnp.finfo(wide_dtype(x)).bits == 64 for x in jax.tree.leaves(tree) if is_measured(x))
    return np.dtype(np.float64 if double else np.float32)


def narrow(value: Any, dtype: Any) -> jax.Array:
    """Casts to `dtype`; a finite value that is too large for it saturates."""
    value = jnp.asarray(value)
    if jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize > np.dtype(dtype).itemsize:
        largest = float(jnp.finfo(dtype).max)
        value = jnp.where(jnp.isfinite(value), jnp.clip(value, -largest, largest), value)
    return jnp.asarray(value, dtype)


def _is_variable(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # A tree cannot hold a variable unless NNX is loaded.
    return nnx is not None and isinstance(node, nnx.Variable)


def unbox(tree: Any) -> Any:
    """Replaces NNX variables, which are live and add a `value` key, by what they hold."""
    return jax.tree.map(lambda x: x.get_value() if _is_variable(x) else x, tree, is_leaf=_is_variable)


def select(flag: Any, new: Any, old: Any) -> Any:
    """`new` where the scalar `flag` holds and `old` elsewhere, in the types of `old`."""

    def choose(new: Any, old: Any) -> Any:
        dtype = getattr(old, "dtype", None)
        if dtype == jax.dtypes.float0 or not (dtype is not None or isinstance(old, (int, float, complex))):
            return new
        if dtype is None or getattr(new, "dtype", None) != dtype:
            return jnp.where(flag, jnp.asarray(new, dtype), old)
        return jnp.where(flag, new, old)

    return jax.tree.map(choose, new, old)
