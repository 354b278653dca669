"""A bounded record of what led up to bad steps, kept on the device."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstats._core.checks import as_scalar, check_integer, require
from jaxstats._core.count import Count, increment, to_words, zero_words
from jaxstats._core.display import displayed
from jaxstats._core.gradients import GradientStats
from jaxstats._core.leaves import narrow, select
from jaxstats._optim.incident import Incident, Level, Moment
from jaxstats._optim.state import Outcome, is_non_finite
from jaxstats._optim.telemetry import Telemetry

_LEVEL_STEPS = 16


class Frame(NamedTuple):
    """One step and its surroundings. The trail ends with the step itself."""

    trail_steps: jax.Array  # 0 marks an empty place.
    trail_figures: jax.Array  # Loss, gradient norm and loss scale; a scale of 0 means none.
    frame_outcome: jax.Array
    batch_words: jax.Array
    has_batch_id: jax.Array
    norms: jax.Array  # The global norm, then the layers', then the probes'.
    levels: jax.Array  # Their moving means over the good steps before.


@displayed("num_incidents", "should_stop")
class RecorderState(NamedTuple):
    num_incidents: jax.Array
    should_stop: jax.Array
    good_steps: jax.Array
    current: Frame
    kept: Frame  # The first incident, then the latest ones, oldest first.


def _push(array: jax.Array, value: jax.Array) -> jax.Array:
    return jnp.concatenate([array[1:], value[None]])


@dataclasses.dataclass(frozen=True)
class FlightRecorder:
    """Keeps the first incident of a run and the latest few, each with the steps before it.

    An incident is a spike, or a NaN or infinity other than a routine overflow. Carry the state
    beside the optimizer's. `state.should_stop` is true while the guard is stalled.

    Attributes:
      layer_names: the names of the guard's per-layer rows, from `layer_names`, if it has any.
      probe_names: the names of the activations that `update` gets, in forward order.
      latest: how many of the latest incidents to keep.
      context: how many steps before each.
    """

    layer_names: Sequence[str] = ()
    probe_names: Sequence[str] = ()
    latest: int = 3
    context: int = 8

    def __post_init__(self) -> None:
        check_integer("latest", self.latest, 1, 1024)
        check_integer("context", self.context, 0, 1024)
        for field in ("layer_names", "probe_names"):
            names = getattr(self, field)
            ok = isinstance(names, (list, tuple)) and all(isinstance(name, str) for name in names)
            require(ok and len(set(names)) == len(names), field, names, "a list of distinct names")
            object.__setattr__(self, field, tuple(names))

    def init(self) -> RecorderState:
        def frames(*shape: int) -> Frame:
            trail, width = (*shape, self.context + 1), 1 + len(self.layer_names) + len(self.probe_names)
            return Frame(
                jnp.zeros(trail, jnp.int32),
                jnp.zeros((*trail, 3), jnp.float32),
                jnp.zeros(shape, jnp.int32),
                zero_words(*shape),
                jnp.zeros(shape, bool),
                jnp.zeros((*shape, width), jnp.float32),
                jnp.zeros((*shape, width), jnp.float32),
            )

        zero = jnp.zeros((), jnp.int32)
        return RecorderState(zero, jnp.zeros((), bool), jnp.copy(zero), frames(), frames(1 + self.latest))

    def update(
        self, state: RecorderState, record: Telemetry, loss: Any, *, batch_id: Any = None, probes: Any = None
    ) -> RecorderState:
        """Takes in one step.

        Args:
          state: the recorder's state.
          record: `telemetry(opt_state)`, after the update.
          loss: the unscaled loss.
          batch_id: an integer by which you can find the batch again.
          probes: `gradient_stats` of activations: a dict by `probe_names`, a list in their
            order, or one record with a row for each.
        """
        require(isinstance(record, Telemetry), "record", type(record), "jaxstats.telemetry(opt_state)")
        loss, old = as_scalar("loss", loss), state.current
        norms = self._norms(record, probes)
        if old.norms.shape != norms.shape or state.kept.trail_steps.shape != (1 + self.latest, 1 + self.context):
            raise ValueError("The state was made by a FlightRecorder with other settings. Start anew with init().")
        if np.shape(batch_id) != ():
            raise ValueError(f"batch_id must be one integer, got shape {np.shape(batch_id)}.")
        scale = jnp.zeros_like(loss) if record.loss_scale is None else record.loss_scale
        frame = Frame(
            _push(old.trail_steps, record.step_count),
            _push(old.trail_figures, jnp.stack([loss, norms[0], scale])),
            record.outcome,
            jnp.asarray(to_words(0 if batch_id is None else batch_id)),
            jnp.asarray(batch_id is not None),
            norms,
            old.levels,
        )
        # A tracker skips nothing, and a guard cannot see a loss that it was not given.
        unseen = ~jnp.isfinite(loss) | (record.applied & ~record.gradients.is_healthy)
        incident = is_non_finite(record.outcome) | unseen | (False if record.is_spike is None else record.is_spike)

        def keep(kept: jax.Array, new: jax.Array) -> jax.Array:
            first = jnp.where(state.num_incidents == 0, new, kept[0])
            return jnp.concatenate([first[None], _push(kept[1:], new)])

        good = record.applied & ~incident & jnp.isfinite(norms).all()
        good_steps = increment(state.good_steps, good)
        levels = old.levels + (norms - old.levels) / jnp.clip(good_steps, 1, _LEVEL_STEPS).astype(jnp.float32)
        return RecorderState(
            increment(state.num_incidents, incident),
            jnp.copy(record.stalled),
            good_steps,
            frame._replace(levels=jnp.where(good, levels, old.levels), frame_outcome=jnp.copy(record.outcome)),
            select(incident, jax.tree.map(keep, state.kept, frame), state.kept),
        )

    def _norms(self, record: Telemetry, probes: Any) -> jax.Array:
        if isinstance(probes, Mapping):
            ok = set(probes) == set(self.probe_names)
            require(ok, "The keys of probes", list(probes), f"probe_names={self.probe_names}")
            probes = [probes[name] for name in self.probe_names]
        probes = [probes] if isinstance(probes, GradientStats) else list(probes or ())
        for probe in probes:
            require(isinstance(probe, GradientStats), "A probe", type(probe), "gradient_stats(activation)")
        layers = [] if record.layers is None else [record.layers]
        for field, stats, source in (("layer_names", layers, "guard(layers=...)"), ("probe_names", probes, "probes=")):
            rows, names = sum(x.global_norm.size for x in stats), getattr(self, field)
            if rows != len(names):
                raise ValueError(f"{field} has {len(names)} names, but {source} gave {rows} rows. Make them agree.")
        columns = [narrow(x.global_norm, jnp.float32).ravel() for x in (record.gradients, *layers, *probes)]
        return jax.lax.stop_gradient(jnp.concatenate(columns))

    def incidents(self, state: RecorderState) -> list[Incident]:
        """Reads the kept incidents on the host, oldest first."""
        hint = "Pick one run of a vmapped state with jax.tree.map(lambda x: x[i], state)."
        require(np.ndim(state.num_incidents) == 0, "The state's shape", np.shape(state.num_incidents), "()", hint)
        count, kept = jax.device_get((state.num_incidents, state.kept))
        later = min(int(count) - 1, self.latest)
        slots = [0, *range(1 + self.latest - later, 1 + self.latest)] if count else []
        return [self._incident(Frame(*(x[slot] for x in kept))) for slot in slots]

    def _incident(self, frame: Frame) -> Incident:
        *before, now = (
            Moment(step, loss, norm, scale or None)
            for step, (loss, norm, scale) in zip(frame.trail_steps.tolist(), frame.trail_figures.tolist(), strict=True)
        )
        names = (*self.layer_names, *self.probe_names)
        rows = tuple(map(Level, names, frame.norms[1:].tolist(), frame.levels[1:].tolist()))
        return Incident(
            step=now.step,
            outcome=Outcome(int(frame.frame_outcome)),
            batch_id=int(Count(frame.batch_words)) if frame.has_batch_id else None,
            loss=now.loss,
            norm=now.norm,
            before=tuple(moment for moment in before if moment.step),
            layers=rows[: len(self.layer_names)],
            probes=rows[len(self.layer_names) :],
        )
