"""The optimizer wrapper that measures, unscales, judges, clips and skips."""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxstats._core.axes import AxisName, all_axes, check_reduced
from jaxstats._core.checks import as_scalar, check_choice, check_integer, require
from jaxstats._core.history import NormHistory
from jaxstats._core.leaves import map_measured, widen
from jaxstats._core.scaler import GradScaler
from jaxstats._core.norm import norm_of
from jaxstats._optim import placement, slips
from jaxstats._optim.accumulation import Accumulation, checked_weight, only_when_due
from jaxstats._optim.clipping import Cap, ClippedNorm, MaxNorm, clip_factors, clipped_norm, rescale
from jaxstats._optim.inner import Optimizer, Result, step_if, with_extra_args
from jaxstats._optim.mask import Mask, counted_leaves, without_frozen
from jaxstats._optim.monitor import Monitor
from jaxstats._optim.scaling import ScaleUsed, Scaling
from jaxstats._optim.spikes import History
from jaxstats._optim.state import GuardState, Outcome, Stored
from jaxstats._optim.statistics import LayerOptions, Layers
from jaxstats._optim.step import Applied, Batch, Clip, Measurement, Step, Verdict
from jaxstats._optim.watched import ParamNorm, UpdateNorm


@dataclasses.dataclass(frozen=True, eq=False)
class _Guard:
    inner: optax.GradientTransformationExtraArgs
    monitor: Monitor
    accumulation: Accumulation | None
    scaling: Scaling | None
    history: History | None
    cap: Cap | None
    on_spike: str
    watch: tuple[str, ...]
    mask: Mask

    def init(self, params: optax.Params) -> GuardState:
        inner_state = self.inner.init(self.in_inner_types(params))
        placement.check_inner(inner_state, has_scaler=bool(self.scaling))
        trained = placement.trained(params, inner_state)
        counted_leaves(self.mask, trained)  # Refuses a mask that does not fit.
        return GuardState(inner_state, self.monitor.init(trained))

    def update(
        self,
        grads: optax.Updates,
        state: GuardState,
        params: optax.Params | None = None,
        *,
        value: chex.Numeric | None = None,
        weight: chex.Numeric | None = None,
        **extra: object,
    ) -> tuple[optax.Updates, GuardState]:
        stored = self.monitor.open(state, GuardState)
        counted = counted_leaves(self.mask, grads)
        slips.check_update(value, extra, has_scaler=bool(self.scaling))

        batch = self.accumulate(stored, grads, value, weight)
        unfrozen = without_frozen(batch.grads, counted)
        measurement = self.monitor.measure(stored, batch, unfrozen)
        verdict = self.decide(stored, batch, measurement)
        clip = self.clip(stored, batch, unfrozen, measurement, verdict)

        ok = verdict.outcome == Outcome.APPLIED.value
        given = {"value": batch.loss, "weight": weight}
        extra |= {name: x for name, x in given.items() if x is not None}

        def optimize() -> Result:
            clipped = rescale(batch, clip, ok, counted, like=self.in_inner_types(grads))
            return self.inner.update(clipped, state.inner_state, params, **extra)

        def apply() -> Applied:
            return self.apply(ok, optimize, state.inner_state, params, counted)

        batch, applied = only_when_due(batch, apply, state.inner_state)
        outcome = _final_outcome(verdict, applied, state.inner_state)
        step = Step(batch, measurement, clip, outcome, applied.norms)
        return applied.updates, GuardState(applied.inner_state, self.monitor.record(stored, step))

    def accumulate(
        self, stored: Stored, grads: optax.Updates, value: chex.Numeric | None, weight: chex.Numeric | None
    ) -> Batch:
        """The gradients and the loss to judge: this call's, or its window's means."""
        map_measured(check_reduced, grads)
        share = None if weight is None or not self.accumulation else checked_weight(weight)
        loss, share = _across_devices(value, share, self.monitor.axis_name)
        scale = Scaling.scale(stored)
        call = Batch(grads, loss, scale, unscale=1 / scale)
        return self.accumulation.add(stored, call, share) if self.accumulation else call

    def decide(self, stored: Stored, batch: Batch, measurement: Measurement) -> Verdict:
        bad_gradient = ~measurement.stats.is_healthy
        can_back_off = self.scaling.can_back_off(batch.scale) if self.scaling else False
        limit = None
        if self.history and self.on_spike != "record":
            limit = self.history.spike_limit(History.read(stored), measurement.stats.global_norm)
        skips_spike = limit is not None and self.on_spike == "skip" and jnp.isfinite(limit)
        outcome = _first_that_holds(
            (jnp.logical_not(batch.is_due), Outcome.ACCUMULATING),
            (~batch.has_finite_loss, Outcome.NON_FINITE_LOSS),
            (bad_gradient & can_back_off, Outcome.OVERFLOW),
            (bad_gradient, Outcome.NON_FINITE_GRADIENT),
            (skips_spike, Outcome.SPIKE),
        )
        return Verdict(outcome, limit if self.on_spike == "clip" else None)

    def clip(
        self, stored: Stored, batch: Batch, unfrozen: optax.Updates, measurement: Measurement, verdict: Verdict
    ) -> Clip:
        """Clips to the cap, or to a spike's threshold if that is lower."""
        cap = self.cap.current(stored) if self.cap else None
        limits = [limit for limit in (cap, verdict.spike_limit) if limit is not None]
        if not limits:
            return Clip(cap=None, norm=None, factors=(batch.unscale, 1))
        limit = functools.reduce(jnp.minimum, limits)
        factors = clip_factors(unfrozen, measurement.total, batch.unscale, limit, self.monitor.axis_name)
        return Clip(cap, clipped_norm(measurement.stats.global_norm, limit), factors)

    def apply(
        self,
        ok: jax.Array,
        optimize: Callable[[], Result],
        inner_state: optax.OptState,
        params: optax.Params | None,
        counted: chex.ArrayTree,
    ) -> Applied:
        """Runs the optimizer, and keeps its work if all is well."""

        def norm(tree: chex.ArrayTree) -> jax.Array:
            return norm_of(placement.trained(tree, inner_state), self.monitor.axis_name)

        param_norm = None
        if "params" in self.watch:
            if params is None:
                raise ValueError("watch includes 'params', so pass them: tx.update(grads, state, params).")
            params = placement.trained(params, inner_state)
            param_norm = norm(params if self.mask is None else without_frozen(params, counted))
        return step_if(ok, optimize, inner_state, norm if "updates" in self.watch else None, param_norm)

    def in_inner_types(self, tree: chex.ArrayTree) -> chex.ArrayTree:
        """Unscaled gradients would flush to zero in float16."""
        return map_measured(widen, tree) if self.scaling else tree


def _across_devices(
    value: chex.Numeric | None, weight: jax.Array | None, axis_name: AxisName
) -> tuple[jax.Array | None, jax.Array | None]:
    """The mean loss and weight of all devices, so that all of them decide alike."""
    if value is not None:
        as_scalar("value", value)
    if not (axes := all_axes(axis_name)):
        return value, weight  # type: ignore[return-value]
    share = 1 / lax.axis_size(axes)
    if weight is not None:
        total = lax.psum(weight, axes)
        share, weight = weight / jnp.where(total == 0, 1, total), total * share
    if value is None:
        return None, weight
    return lax.psum(jnp.where(share == 0, 0, widen(value) * share), axes), weight


def _first_that_holds(*cases: tuple[jax.Array | bool, Outcome]) -> jax.Array:
    outcome = jnp.asarray(Outcome.APPLIED.value, jnp.int32)
    for holds, code in reversed(cases):
        outcome = jnp.where(holds, code.value, outcome)
    return outcome


def _final_outcome(verdict: Verdict, applied: Applied, old_state: optax.OptState) -> jax.Array:
    """The verdict, unless the optimizer failed on a good batch or held its step back."""
    failed = applied.norms.updates is not None and ~jnp.isfinite(applied.norms.updates)
    own = _first_that_holds(
        (failed, Outcome.NON_FINITE_UPDATE),
        (placement.held_back(old_state, applied.inner_state), Outcome.ACCUMULATING),
    )
    return jnp.where(verdict.outcome == Outcome.APPLIED.value, own, verdict.outcome)


def guard(
    inner: Optimizer,
    *,
    max_grad_norm: MaxNorm | None = None,
    scaler: GradScaler | None = None,
    accumulate: int = 1,
    history: NormHistory | None = NormHistory(),
    on_spike: str = "record",
    layers: LayerOptions = False,
    watch: Iterable[str] = (),
    mask: Mask = None,
    axis_name: AxisName = None,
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
      accumulate: judges, clips and applies the mean of this many calls. Where they differ
        in size, pass each one's tokens or samples as `tx.update(..., weight=n)`.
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
        check_choice("watch", watched, ("updates", "params"))

    accumulation = Accumulation(int(accumulate)) if accumulate > 1 else None
    scaling = Scaling(scaler) if scaler and scaler.enabled else None
    spikes = None if history is None else History(history)
    cap = None if max_grad_norm is None else Cap(max_grad_norm)
    options = [
        *(accumulation, scaling, spikes, cap),
        ScaleUsed(scaling.scaler) if scaling else None,
        ClippedNorm() if cap or on_spike == "clip" else None,
        UpdateNorm() if "updates" in watch else None,
        ParamNorm() if "params" in watch else None,
    ]
    monitor = Monitor(name, axis_name, Layers.from_options(layers), options)
    optimizer = with_extra_args("inner", inner)
    stages = _Guard(optimizer, monitor, accumulation, scaling, spikes, cap, on_spike, watch, mask)
    return optax.GradientTransformationExtraArgs(stages.init, stages.update)
