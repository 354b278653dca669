"""The measuring and remembering that `guard` and `track` share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxstats._core.checks import as_scalar, check_name, check_number, is_traced, require
from jaxstats._core.gradients import blank_stats, summarize
from jaxstats._core.history import NormHistory
from jaxstats._core.layers import Grouping
from jaxstats._core.leaves import narrow, real_dtype, select
from jaxstats._core.tally import Tally, measure
from jaxstats._optim.state import GuardState, Parts, TrackState, no_steps

ADOPT = "Carry a saved state over with jaxstats.adopt(tx.init(params), saved_state)."


def grouping_of(layers: Any) -> Grouping | None:
    if isinstance(layers, bool):
        return Grouping() if layers else None
    ok = isinstance(layers, Mapping) and set(layers) <= {"depth", "include", "stacked"}
    require(ok, "layers", layers, "True, False, or a dict with the keys depth, include or stacked")
    return Grouping(**layers)


def store(parts: Parts, **values: Any) -> Parts:
    """Replaces those of `values` that the state has a place for, keeping its types."""
    kept = {key: value for key, value in values.items() if key in parts}
    return parts | jax.tree.map(lambda new, old: narrow(new, old.dtype), kept, {key: parts[key] for key in kept})


@dataclasses.dataclass(frozen=True)
class Monitor:
    name: str
    max_grad_norm: Any
    history: NormHistory | None
    grouping: Grouping | None
    axis_name: Any
    norms: tuple[str, ...]  # Which norms the state holds besides the gradients'.

    def __post_init__(self) -> None:
        check_name("name", self.name)
        cap, history = self.max_grad_norm, self.history
        if not (cap is None or callable(cap) or is_traced(cap)):
            check_number("max_grad_norm", cap, "above 0, or a schedule", lambda x: x > 0, "None turns clipping off.")
        require(history is None or isinstance(history, NormHistory), "history", history, "a NormHistory() or None")

    def init(self, params: Any) -> Parts:
        dtype = real_dtype(params)
        parts: Parts = {"steps": no_steps(), "gradients": blank_stats((), dtype)}
        parts |= {key: jnp.zeros((), dtype) for key in self.norms}
        if self.max_grad_norm is not None:
            parts["norm_cap"] = jnp.zeros((), dtype)
        if self.history:
            parts["history"] = self.history.init()
        if self.grouping:
            rows = self.grouping.rows(params).names
            require(rows, "layers", True, "False for a tree without float leaves")
            parts["layers"] = blank_stats((len(rows),), dtype)
        return parts

    def open(self, state: Any, kind: type[GuardState | TrackState], *extra: str) -> Parts:
        """Returns the parts of `state`, which must be those that these settings make."""
        if not isinstance(state, kind):
            raise ValueError(f"Expected a {kind.__name__}, got {type(state).__name__}. {ADOPT}")
        optional = {"norm_cap": self.max_grad_norm, "history": self.history, "layers": self.grouping}
        keys = {"steps", "gradients", *self.norms, *extra, *(k for k, v in optional.items() if v is not None)}
        expected, found = {self.name: sorted(keys)}, {name: sorted(p) for name, p in state.monitors.items()}
        if found != expected:
            raise ValueError(f"These settings need a state with {expected}, but it has {found}. {ADOPT}")
        return dict(state.monitors[self.name])

    def cap(self, parts: Parts) -> jax.Array | None:
        """This step's cap. A schedule counts applied steps, like those inside the optimizer."""
        cap = self.max_grad_norm
        if cap is None:
            return None
        cap = cap(parts["steps"].applied_steps) if callable(cap) else cap
        as_scalar("max_grad_norm", cap)
        return jnp.maximum(jnp.asarray(cap, parts["norm_cap"].dtype), 0)

    def observe(self, parts: Parts, grads: Any, counted: Any, factor: Any = 1.0) -> tuple[Parts, Tally]:
        """Stores the statistics of `counted` times `factor`, in the rows that `grads` has."""
        rows = self.grouping.rows(grads) if self.grouping else None
        if rows and (shape := parts["layers"].global_norm.shape) != (len(rows.names),):
            raise ValueError(f"layers gives {len(rows.names)} rows, but the state's have shape {shape}. {ADOPT}")
        total, layers = measure(counted, rows, self.axis_name)
        return store(parts, gradients=summarize(total, factor), layers=layers and summarize(layers, factor)), total

    def norm(self, tree: Any) -> jax.Array:
        return measure(tree, axis_name=self.axis_name)[0].norm()

    def remember(self, parts: Parts, enters: Any = True, clipped: Any = None, cap: Any = None) -> Parts:
        """Adds the stored gradient norm to the history if it `enters`."""
        if self.history is None:
            return parts
        old = parts["history"]
        new = self.history.update(old, parts["gradients"].global_norm, clipped, cap)
        return parts | {"history": select(enters, new, old._replace(is_spike=jnp.zeros_like(old.is_spike)))}
