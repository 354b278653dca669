"""The optimizer wrapper that measures, unscales, judges, clips and skips."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxstats._core.axes import all_axes
from jaxstats._core.checks import as_scalar, check_choice, check_integer, require
from jaxstats._core.history import NormHistory
from jaxstats._core.leaves import map_measured, narrow, select, widen
from jaxstats._core.scaler import GradScaler
from jaxstats._optim.accumulation import add_to_window, empty_window
from jaxstats._optim.clipping import clip_factors, counted_leaves, rescale, without_frozen
from jaxstats._optim.inner import keep_if, step_if, with_extra_args
from jaxstats._optim.monitor import Monitor, grouping_of, store
from jaxstats._optim.placement import check_inner
from jaxstats._optim.state import GuardState, Outcome, Parts, count_step

_WATCHED = {"updates": "update_norm", "params": "param_norm"}


def _first_that_holds(*cases: tuple[Any, Outcome]) -> jax.Array:
    outcome = jnp.asarray(Outcome.APPLIED.value, jnp.int32)
    for holds, code in reversed(cases):
        outcome = jnp.where(holds, code.value, outcome)
    return outcome


@dataclasses.dataclass(frozen=True, eq=False)
class _Guard:
    inner: optax.GradientTransformationExtraArgs
    monitor: Monitor
    scaler: GradScaler | None
    accumulate: int
    on_spike: str
    mask: Any

    def init(self, params: optax.Params) -> GuardState:
        counted_leaves(self.mask, params)
        inner_state = self.inner.init(self.inner_types(params))
        check_inner(inner_state, self.scaler is not None)
        parts = self.monitor.init(params)
        if self.scaler:
            parts |= {"scaler": self.scaler.init(), "scale_used": self.scaler.init().loss_scale}
        if self.accumulate > 1:
            parts["accumulation"] = empty_window(params)
        return GuardState(inner_state, {self.monitor.name: parts})

    def update(
        self, grads: Any, state: Any, params: Any = None, *, value: Any = None, **extra: Any
    ) -> tuple[Any, GuardState]:
        old, like, counted = self.open(state), self.inner_types(grads), counted_leaves(self.mask, grads)
        parts, grads, unscale, value, due = self.gather(old, grads, self.shared(value))
        measured = without_frozen(grads, counted)
        parts, tally = self.monitor.observe(parts, grads, measured, unscale)
        parts, outcome = self.judge(parts, value, due)
        ok = outcome == Outcome.APPLIED.value

        parts, cap = self.limit(parts)
        factors = (unscale, 1) if cap is None else clip_factors(measured, tally, unscale, cap, self.monitor.axis_name)
        grads = rescale(grads, counted, ok, unscale, factors, like)

        extra = extra if value is None else {**extra, "value": value}
        updates, inner_state = step_if(
            ok, lambda: self.inner.update(grads, state.inner_state, params, **extra), state.inner_state
        )
        parts = self.watch(parts, updates, params, counted)
        if "update_norm" in parts:
            sound = jnp.isfinite(parts["update_norm"])
            updates, inner_state = keep_if(sound, updates, inner_state, state.inner_state)
            outcome = jnp.where(sound, outcome, Outcome.NON_FINITE_UPDATE.value)

        parts = self.settle(old, parts, outcome, value, due)
        return updates, GuardState(inner_state, {self.monitor.name: parts})

    def open(self, state: Any) -> Parts:
        extra = ("scaler", "scale_used") * (self.scaler is not None) + ("accumulation",) * (self.accumulate > 1)
        return self.monitor.open(state, GuardState, *extra)

    def inner_types(self, tree: Any) -> Any:
        """Unscaled gradients would flush to zero in float16."""
        return map_measured(widen, tree) if self.scaler else tree

    def shared(self, value: Any) -> Any:
        """The mean loss of all devices, so that a NaN on one makes all skip."""
        if value is None:
            return None
        as_scalar("value", value)
        axes = all_axes(self.monitor.axis_name)
        return lax.psum(widen(value) / lax.axis_size(axes), axes) if axes else value

    def gather(self, parts: Parts, grads: Any, value: Any) -> tuple[Parts, Any, jax.Array, Any, Any]:
        """The gradients to judge, the factor that unscales them, the loss, and whether a step is due."""
        one = jnp.ones((), jnp.float32)
        unscale = 1 / lax.stop_gradient(parts["scaler"].loss_scale) if self.scaler else one
        if self.accumulate == 1:
            return parts, grads, unscale, value, True
        window, grads, value, due = add_to_window(parts["accumulation"], self.accumulate, grads, unscale, value)
        return parts | {"accumulation": window}, grads, one, value, due

    def judge(self, parts: Parts, value: Any, due: Any) -> tuple[Parts, jax.Array]:
        bad_loss, bad_gradient = ~_is_finite(value), ~parts["gradients"].is_healthy
        can_back_off = self.scaler is not None and parts["scaler"].loss_scale > float(self.scaler.min_scale)
        routine = bad_gradient & ~bad_loss & can_back_off
        parts = self.monitor.remember(parts, due & ~routine)
        return parts, _first_that_holds(
            (jnp.logical_not(due), Outcome.ACCUMULATING),
            (bad_loss, Outcome.NON_FINITE_LOSS),
            (routine, Outcome.OVERFLOW),
            (bad_gradient, Outcome.NON_FINITE_GRADIENT),
            (self.on_spike == "skip" and parts["history"].is_spike, Outcome.SPIKE),
        )

    def limit(self, parts: Parts) -> tuple[Parts, jax.Array | None]:
        """The norm to clip to: the cap, or a spike's threshold if that is lower."""
        cap = self.monitor.cap(parts)
        parts = store(parts, norm_cap=lax.stop_gradient(cap))
        if self.on_spike == "clip":
            threshold = jnp.where(parts["history"].is_spike, parts["history"].spike_threshold, jnp.inf)
            cap = threshold if cap is None else jnp.minimum(cap, threshold.astype(cap.dtype))
        if cap is not None:
            norm = parts["gradients"].global_norm
            clipped = jnp.minimum(norm, narrow(lax.stop_gradient(cap), norm.dtype))
            parts = store(parts, clipped_norm=jnp.where(jnp.isfinite(norm), clipped, 0))
        return parts, cap

    def watch(self, parts: Parts, updates: Any, params: Any, counted: Any) -> Parts:
        if "update_norm" in parts:
            parts = store(parts, update_norm=self.monitor.norm(updates))
        if "param_norm" in parts:
            if params is None:
                raise ValueError("watch includes 'params', so pass them: tx.update(grads, state, params).")
            watched = params if self.mask is None else without_frozen(params, counted)
            parts = store(parts, param_norm=self.monitor.norm(watched))
        return parts

    def settle(self, old: Parts, parts: Parts, outcome: jax.Array, value: Any, due: Any) -> Parts:
        """Counts the step and adjusts the scale. Between steps, the last one's figures stand."""
        healthy = parts["gradients"].is_healthy
        if self.scaler:
            # A bad loss with finite gradients says nothing about the scale.
            informative = due & (_is_finite(value) | ~healthy)
            scaler = select(informative, self.scaler.update(old["scaler"], healthy), old["scaler"])
            parts = store(parts, scaler=scaler, scale_used=old["scaler"].loss_scale)
        if self.accumulate > 1:
            window = parts["accumulation"]._replace(window_is_clean=healthy & _is_finite(value))
            standing = {key: old[key] for key in ("gradients", "layers", *self.monitor.norms) if key in old}
            parts = parts | select(due, {key: parts[key] for key in standing}, standing) | {"accumulation": window}
        return parts | {"steps": count_step(old["steps"], outcome)}


def _is_finite(value: Any) -> jax.Array:
    return jnp.isfinite(0.0 if value is None else value)


def guard(
    inner: optax.GradientTransformation | optax.MultiSteps,
    *,
    max_grad_norm: Any = None,
    scaler: GradScaler | None = None,
    accumulate: int = 1,
    history: NormHistory | None = NormHistory(),
    on_spike: str = "record",
    layers: bool | dict[str, Any] = False,
    watch: Iterable[str] = (),
    mask: Any = None,
    axis_name: Any = None,
    name: str = "grads",
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it sees only unscaled, clipped, finite gradients.

    A skipped step gives zero updates and leaves `state.inner_state` bit for bit. Pass the
    unscaled loss as `tx.update(..., value=loss)` to skip on a non-finite loss too.

    Args:
      inner: the whole optimizer. It receives `value` and any other extra arguments.
      max_grad_norm: the global norm to clip to: a number, a traced value, or a schedule
        of the applied steps.
      scaler: scales the loss for float16. Take gradients with `jaxstats.value_and_grad`.
      accumulate: judges, clips and applies the mean of this many calls.
      history: how to find spikes; None keeps no history.
      on_spike: "record", "skip", or "clip" to the spike threshold.
      layers: True, or the options of `layer_stats` in a dict, adds per-layer rows.
      watch: "updates" and "params" add those norms. A non-finite update is then skipped.
      mask: a prefix tree of booleans, or a function that gives one. False marks frozen
        leaves, which stay out of the norm, the clip and the judgement.
      axis_name: as in `gradient_stats`.
      name: tells several guards apart in `telemetry`.

    >>> from jaxstats import telemetry
    >>> tx = guard(optax.adam(0.1), max_grad_norm=1.0)
    >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
    >>> updates.tolist(), int(telemetry(state).skipped_steps)
    ([0.0, 0.0], 1)
    """
    require(scaler is None or isinstance(scaler, GradScaler), "scaler", scaler, "a GradScaler() or None")
    check_integer("accumulate", accumulate, 1)
    check_choice("on_spike", on_spike, ("record", "skip", "clip"))
    require(history is not None or on_spike == "record", "on_spike", on_spike, "'record' when history is None")
    require(isinstance(watch, Iterable), "watch", watch, "a tuple of 'updates' and 'params'")
    watch = (watch,) if isinstance(watch, str) else tuple(watch)
    for watched in watch:
        check_choice("watch", watched, tuple(_WATCHED))
    clips = max_grad_norm is not None or on_spike == "clip"
    norms = ("clipped_norm",) * clips + tuple(_WATCHED[watched] for watched in watch)
    monitor = Monitor(name, max_grad_norm, history, grouping_of(layers), axis_name, norms)
    scaler = scaler if scaler and scaler.enabled else None
    stages = _Guard(with_extra_args("inner", inner), monitor, scaler, int(accumulate), on_spike, mask)
    return optax.GradientTransformationExtraArgs(stages.init, stages.update)
