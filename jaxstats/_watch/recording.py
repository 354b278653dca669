"""Flight recorders on the host, which read each guard's fetched telemetry."""

import collections
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxstats._optim.incident import Incident
from jaxstats._optim.recorder import FlightRecorder, RecorderState
from jaxstats._optim.telemetry import Telemetry
from jaxstats._watch.host_scan import blocks, on_host, scan_block

_STORED = 20  # Of spikes, and of non-finite steps. The log itself shows them all.


def _update(
    recorder: FlightRecorder, state: RecorderState, step: tuple[Telemetry, jax.Array]
) -> tuple[RecorderState, None]:
    return recorder.update(state, *step), None


class Recording:
    """`non_finite` has the latest incidents that were no mere spikes."""

    def __init__(self, layer_names: dict[str, tuple[str, ...]]) -> None:
        self.non_finite: collections.deque[Incident] = collections.deque(maxlen=256)
        self._recorders = {
            label: FlightRecorder(names, latest=7)
            for label, names in layer_names.items()
        }
        self._states: dict[str, RecorderState] = {}
        self._counts: collections.Counter[bool] = collections.Counter()

    def add(
        self, steps: np.ndarray, losses: np.ndarray, guards: dict[str, Telemetry]
    ) -> list[Incident]:
        """The new incidents that are worth storing."""
        stored = []
        for label, record in guards.items():
            record = record._replace(step_count=steps.astype(np.int32), health=None)  # type: ignore[arg-type]
            for incident in self._incidents(label, record, losses):
                if label:
                    incident = dataclasses.replace(incident, note=f"Seen by {label}.")
                if incident.is_non_finite:
                    self.non_finite.append(incident)
                self._counts[incident.is_non_finite] += 1
                if self._counts[incident.is_non_finite] <= _STORED:
                    stored.append(incident)
        return stored

    def forget(self) -> None:
        self._states.clear()
        self.non_finite.clear()

    def _incidents(
        self, label: str, record: Telemetry, losses: np.ndarray
    ) -> Iterator[Incident]:
        recorder = self._recorders[label]
        state = self._states.get(label) or on_host(recorder.init)
        for block in blocks((record, losses)):
            # So it keeps the first incident of each block.
            state = state._replace(num_incidents=np.zeros((), np.int32))  # type: ignore[arg-type]
            state, _ = scan_block(_update, recorder, state, block)
            if state.num_incidents:
                yield from recorder.incidents(state)
        self._states[label] = state
