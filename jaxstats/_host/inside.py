"""Reaching the host from inside compiled code, on the steps that matter."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxstats._core.snapshot import TrainingSnapshot
from jaxstats._optim.state import is_skipped
from jaxstats._optim.telemetry import Telemetry


def _is_due(record: Any, step: Any, every: int) -> jax.Array:
    nodes = jax.tree.leaves(record, is_leaf=lambda x: isinstance(x, (TrainingSnapshot, Telemetry)))
    snapshots = [x for x in nodes if isinstance(x, TrainingSnapshot)]
    guards = [x for x in nodes if isinstance(x, Telemetry)]
    if step is None:
        step = record["step"] if isinstance(record, dict) and "step" in record else None
    if step is None and not snapshots and not guards:
        raise ValueError("log_inside found no step. Pass step=, or log a snapshot or telemetry.")
    flags = [jnp.asarray((snapshots or guards)[0].step_count if step is None else step) % every == 0]
    flags += [x.is_epoch_boundary | x.is_last_step for x in snapshots]
    flags += [is_skipped(x.outcome) | ~x.gradients.is_healthy for x in guards]
    flags += [x.is_spike for x in guards if x.is_spike is not None]
    return jnp.stack([flag.any() for flag in flags]).any()


def call_every(callback: Callable[[Any, Any], None], record: Any, step: Any, every: int, vmaps: int) -> None:
    """Calls back with the record. Under `vmap`, one call takes all runs, so that the `cond` stays one."""

    def at_depth(depth: int) -> Callable[[Any, Any], None]:
        @jax.custom_batching.custom_vmap
        def emit(record: Any, step: Any) -> None:
            lax.cond(_is_due(record, step, every), lambda: jax.debug.callback(callback, record, step), lambda: None)

        @emit.def_vmap
        def _(size: int, batched: Any, *args: Any) -> tuple[None, None]:
            if depth >= vmaps:
                raise ValueError("log_inside is under a vmap that it has no name for. Pass axes=('seed',) or the like.")
            stacked = jax.tree.map(lambda x, has: x if has else lax.broadcast(x, (size,)), list(args), list(batched))
            at_depth(depth + 1)(*stacked)
            return None, None

        return emit

    at_depth(0)(*jax.tree.map(lambda x: lax.stop_gradient(jnp.asarray(x)), (record, step)))
