"""A chain link that measures gradients and changes nothing."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import lax

from jaxstats._core.history import NormHistory
from jaxstats._optim.inner import with_extra_args
from jaxstats._optim.monitor import Monitor, grouping_of, store
from jaxstats._optim.state import Outcome, TrackState, count_step


def track(
    *,
    clip: optax.GradientTransformation | None = None,
    max_grad_norm: Any = None,
    history: NormHistory | None = NormHistory(),
    layers: bool | dict[str, Any] = False,
    axis_name: Any = None,
    name: str = "grads",
) -> optax.GradientTransformationExtraArgs:
    """Measures what passes through its place in a chain; `telemetry` reads the figures.

    Args:
      clip: your own clipping transformation. It is run, and the norm that comes out is
        measured, so that the history's clipping checks test it.
      max_grad_norm: the cap that `clip` should keep to. `track` itself never clips.
      history, layers, axis_name, name: as in `guard`.

    >>> from jaxstats import telemetry
    >>> tx = optax.chain(track(), optax.sgd(0.1))
    >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
    >>> float(telemetry(state).gradients.global_norm)
    5.0
    """
    norms = () if clip is None else ("clipped_norm",)
    monitor = Monitor(name, max_grad_norm, history, grouping_of(layers), axis_name, norms)
    inner = with_extra_args("clip", optax.identity() if clip is None else clip)

    def init(params: optax.Params) -> TrackState:
        return TrackState(inner.init(params), {name: monitor.init(params)})

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, TrackState]:
        parts, _ = monitor.observe(monitor.open(state, TrackState), grads, grads)
        grads, inner_state = inner.update(grads, state.inner_state, params, **extra)
        clipped, cap = None if clip is None else monitor.norm(grads), lax.stop_gradient(monitor.cap(parts))
        steps = count_step(parts["steps"], jnp.asarray(Outcome.APPLIED.value, jnp.int32))
        parts = store(monitor.remember(parts, True, clipped, cap), clipped_norm=clipped, norm_cap=cap, steps=steps)
        return grads, TrackState(inner_state, {name: parts})

    return optax.GradientTransformationExtraArgs(init, update)
