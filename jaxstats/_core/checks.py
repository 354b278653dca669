"""Checks of settings, with errors that show the argument and its value."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

INT32_MAX = 2**31 - 1


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def require(ok: Any, name: str, value: Any, expected: str, hint: str = "") -> None:
    if not ok:
        raise ValueError(f"{name} must be {expected}, got {value!r}. {hint}".rstrip())


def _plain(value: Any) -> Any:
    is_scalar_array = isinstance(value, (jax.Array, np.ndarray)) and value.ndim == 0
    return value.item() if is_scalar_array and not is_traced(value) else value


def check_integer(name: str, value: Any, minimum: int, maximum: int = INT32_MAX) -> None:
    hint = "It cannot be traced; under inject_hyperparams, list it in static_args."
    require(not is_traced(value), name, value, "a fixed integer", hint)
    value = _plain(value)
    ok = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    require(ok and minimum <= value <= maximum, name, value, f"an integer from {minimum} to {maximum}")


def check_number(
    name: str,
    value: Any,
    expected: str = "a finite number above 0",
    test: Callable[[float], bool] = lambda x: 0 < x < math.inf,
    hint: str = "",
) -> None:
    value = _plain(value)
    ok = isinstance(value, numbers.Real) and not isinstance(value, bool)
    require(ok and test(value), name, value, expected, hint)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    require(value in choices, name, value, "one of " + ", ".join(map(repr, choices)))


def check_name(name: str, value: Any) -> None:
    require(isinstance(value, str) and value, name, value, "a non-empty string")


def as_scalar(name: str, value: Any, dtype: Any = np.float32) -> jax.Array:
    """Returns `value` as a detached scalar, or raises with its shape."""
    if np.shape(value) != ():
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}. Reduce it first, or use vmap.")
    return jax.lax.stop_gradient(jax.numpy.asarray(value, dtype))
