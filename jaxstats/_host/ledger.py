"""The arithmetic of a clock: from the times of calls to those of their steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstats._core.count import from_words, to_words
from jaxstats._core.snapshot import APART, SOURCE_UNITS, Timing, TrainingSnapshot


def set_apart(timing: Timing, kind: str, nanoseconds: int) -> Timing:
    return timing._replace(
        apart_words=to_words(
            from_words(timing.apart_words) + (np.array(APART) == kind) * nanoseconds
        )
    )


class Call(NamedTuple):
    """One call on the host's books. If not timed, it has no wall or device time."""

    before: TrainingSnapshot  # Stamped.
    last_step: int
    ended: int
    timed: bool = False
    wall: int = 0
    device: int = 0
    step_ms: Any = None

    def timing_of(self, snapshot: TrainingSnapshot) -> Timing:
        """The timing of snapshots from this call, whose steps share its time evenly."""
        old, done = (
            self.before.timing,
            np.asarray(snapshot.step_count - self.before.step_count, np.int64),
        )
        size = max(self.last_step - int(self.before.step_count), 1)

        def share(nanoseconds: int, steps: np.ndarray) -> np.ndarray:
            return np.rint(nanoseconds * (steps / size)).astype(np.int64)

        work = (
            from_words(snapshot.work_words) - from_words(self.before.work_words)
        ) * self.timed
        same_epoch = snapshot.epoch == self.before.epoch
        epoch_wall = share(
            self.wall, np.where(same_epoch, done, snapshot.step_in_epoch)
        )
        epoch_source = np.where(
            same_epoch,
            work[..., SOURCE_UNITS],
            from_words(snapshot.epoch_source_words) * self.timed,
        )
        timing = Timing(
            old.timed_steps + done * self.timed,
            to_words(from_words(old.wall_words) + share(self.wall, done)),
            to_words(from_words(old.device_words) + share(self.device, done)),
            to_words(from_words(old.timed_work_words) + work),
            to_words(from_words(old.epoch_wall_words) * same_epoch + epoch_wall),
            to_words(
                from_words(old.epoch_timed_source_words) * same_epoch + epoch_source
            ),
            old.apart_words,
            to_words(self.ended),
            self.step_ms if self.timed else old.step_ms,
        )
        return Timing._make(
            np.full(like.shape, x, like.dtype)
            for x, like in zip(timing, snapshot.timing, strict=True)
        )


def look_up(calls: Sequence[Any], snapshot: TrainingSnapshot) -> Timing:
    """Times a fetched snapshot by futures of calls. Other steps keep their timing."""
    timing, steps = snapshot.timing, np.asarray(snapshot.step_count)
    open_steps = np.ones(steps.shape, bool)
    for future in reversed(calls):
        call = future.result()
        own = open_steps & (
            ((steps > call.before.step_count) & (steps < call.last_step))
            | (steps == call.last_step)
        )
        if own.any():
            # Transposed, the axes of the steps come last and broadcast.
            timing = Timing._make(
                np.where(own.T, a.T, b.T).T
                for a, b in zip(call.timing_of(snapshot), timing, strict=True)
            )
            open_steps = open_steps & ~own
        if not open_steps.any():
            break
    return timing
