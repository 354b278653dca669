"""The mean gradient and loss of several calls."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstats._core.leaves import is_measured, map_measured, widen


class Window(NamedTuple):
    calls_in_window: jax.Array
    mean_gradients: Any  # Unscaled, in float32 or wider.
    mean_loss: jax.Array
    window_is_clean: jax.Array


def empty_window(params: Any) -> Window:
    zeros = jax.tree.map(lambda x: jnp.zeros_like(widen(x)) if is_measured(x) else None, params)
    return Window(jnp.zeros((), jnp.int32), zeros, jnp.zeros((), jnp.float32), jnp.ones((), bool))


def add_to_window(window: Window, size: int, grads: Any, factor: Any, loss: Any) -> tuple[Window, Any, Any, jax.Array]:
    """Returns the next window, the mean gradients and loss so far, and whether the window closed."""
    calls = window.calls_in_window + 1
    closed = calls >= size

    def mean(new: Any, old: jax.Array, factor: Any = factor) -> jax.Array:
        weight = 1 / calls.astype(old.dtype)
        return old * (1 - weight) + jnp.asarray(new, old.dtype) * (weight * jnp.asarray(factor, old.dtype))

    def carried(value: jax.Array) -> jax.Array:
        return jnp.where(closed, jnp.zeros_like(value), value)  # Multiplying by 0 would keep a NaN.

    means = map_measured(mean, grads, window.mean_gradients)
    mean_loss = mean(0.0 if loss is None else loss, window.mean_loss, 1.0)
    kept = jax.tree.map(lambda x: carried(x) if is_measured(x) else None, means)
    window = Window(carried(calls), kept, carried(mean_loss), window.window_is_clean)
    return window, means, None if loss is None else mean_loss, closed
