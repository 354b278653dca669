"""What a training step needs from the guard besides `update`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxstats._core.leaves import select
from jaxstats._core.scaler import multiply
from jaxstats._optim.placement import find_guards
from jaxstats._optim.state import Outcome


def _loss_scale(opt_state: Any) -> jax.Array:
    guards = find_guards(opt_state)
    scaling = [guard for guard in guards if "scaler" in guard.parts]
    if len(scaling) > 1:
        names = [guard.name for guard in scaling]
        raise ValueError(f"One loss cannot have the scales of {names}. Put one guard with a scaler around them all.")
    for guard in guards:
        if guard.misplaced and ("scaler" in guard.parts or "MultiSteps" in guard.misplaced):
            raise ValueError(f"The guard {guard.name!r} stands {guard.misplaced}. Wrap the whole optimizer in it.")
    return jax.lax.stop_gradient(scaling[0].parts["scaler"].loss_scale) if scaling else jnp.ones((), jnp.float32)


def scale_loss(loss: Any, opt_state: Any) -> Any:
    """Multiplies `loss` by the guard's loss scale, in float32 or wider. Without a scaler that is 1."""
    return multiply(loss, _loss_scale(opt_state))


def value_and_grad(
    fn: Callable[..., Any], opt_state: Any, *, transform: Callable[..., Any] = jax.value_and_grad, **kwargs: Any
) -> Callable[..., Any]:
    """Like `jax.value_and_grad`: gives the unscaled loss, and the scaled gradients that the guard expects.

    Args:
      fn: the loss function.
      opt_state: the *current* state of the guarded optimizer, so call this inside the step.
      transform: for example `nnx.value_and_grad` or `eqx.filter_value_and_grad`.
      **kwargs: go to `transform`, such as `has_aux` and `argnums`.
    """
    scale, has_aux = _loss_scale(opt_state), kwargs.pop("has_aux", False)

    @functools.wraps(fn)
    def scaled(*args: Any, **keywords: Any) -> tuple[Any, Any]:
        result = fn(*args, **keywords)
        if has_aux != isinstance(result, (tuple, list)):
            raise TypeError(f"has_aux={has_aux}, but the loss function returned a {type(result).__name__}.")
        return multiply(result[0] if has_aux else result, scale), result

    differentiated = transform(scaled, has_aux=True, **kwargs)

    def unscaled(*args: Any, **keywords: Any) -> tuple[Any, Any]:
        (_, result), grads = differentiated(*args, **keywords)
        return result, grads

    return unscaled


def unless_skipped(opt_state: Any, new: Any, old: Any) -> Any:
    """Returns `new`, or `old` if the update that made `opt_state` met a bad step.

    This keeps BatchNorm statistics and the like clean. While a guard accumulates, `new` is
    kept as long as its window is finite. With several guards, any one can refuse.
    """
    ok: Any = True
    for guard in find_guards(opt_state):
        window = guard.parts.get("accumulation")
        ok &= (guard.parts["steps"].outcome < Outcome.OVERFLOW.value) & (window.window_is_clean if window else True)
    return select(ok, new, old)
