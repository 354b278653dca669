"""The state of a guard or tracker. Checkpoints hold it, so every name here is a stored format."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstats._core.count import increment

STALL_STREAK = 10

# An option that is off has no entry, so options added later leave old checkpoints loadable.
Parts = dict[str, Any]


class Outcome(enum.IntEnum):
    """What became of one call of `update`. From `OVERFLOW` on, the step was skipped."""

    APPLIED = 0
    ACCUMULATING = 1
    OVERFLOW = 2
    NON_FINITE_GRADIENT = 3
    NON_FINITE_LOSS = 4
    NON_FINITE_UPDATE = 5
    SPIKE = 6


def outcome_name(code: Any) -> str:
    return Outcome(int(code)).name.lower().replace("_", " ").replace("non ", "non-")


def is_non_finite(outcome: Any) -> Any:
    """Whether a step was skipped for a NaN or infinity that a lower loss scale will not mend."""
    return (outcome >= Outcome.NON_FINITE_GRADIENT.value) & (outcome <= Outcome.NON_FINITE_UPDATE.value)


class GuardState(NamedTuple):
    """The wrapped optimizer's state, and under the guard's name everything that it remembers."""

    inner_state: Any
    monitors: dict[str, Parts]


class TrackState(NamedTuple):
    """The state of the tracked clip, and under the tracker's name everything that it remembers."""

    inner_state: Any
    monitors: dict[str, Parts]


class StepCounts(NamedTuple):
    calls_seen: jax.Array
    applied_steps: jax.Array
    skipped_steps: jax.Array
    consecutive_skips: jax.Array
    outcome: jax.Array
    stalled: jax.Array


def no_steps() -> StepCounts:
    counters = [jnp.zeros((), jnp.int32) for _ in range(4)]
    return StepCounts._make([*counters, jnp.asarray(Outcome.ACCUMULATING.value, jnp.int32), jnp.zeros((), bool)])


def count_step(steps: StepCounts, outcome: jax.Array) -> StepCounts:
    applied, skipped = outcome == Outcome.APPLIED.value, outcome >= Outcome.OVERFLOW.value
    streak = jnp.where(applied, 0, increment(steps.consecutive_skips, skipped))
    return StepCounts(
        increment(steps.calls_seen),
        increment(steps.applied_steps, applied),
        increment(steps.skipped_steps, skipped),
        streak,
        outcome,
        # Overflows and spikes end by themselves, as the scale falls or the window moves on.
        jnp.where(applied | skipped, (streak >= STALL_STREAK) & is_non_finite(outcome), steps.stalled),
    )
