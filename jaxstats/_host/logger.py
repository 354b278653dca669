"""Logging records from a training loop that does not wait for it."""

import contextlib
import functools
import os
import pathlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np

from jaxstats._core.checks import check_integer, is_traced, require
from jaxstats._core.progress import Progress
from jaxstats._host.clock import Clock
from jaxstats._host.inside import call_every
from jaxstats._host.rows import Rows, arrange, member_label, thinned, with_shared_steps
from jaxstats._host.scalars import flatten
from jaxstats._host.store import Store
from jaxstats._host.transfer import fetch_later
from jaxstats._optim.incident import Incident
from jaxstats.metrics._catalog import define
from jaxstats.metrics._definition import by_id

_QUEUE = 64


def _rows(record: Any, step: Any, axes: Any, layer_names: Any) -> Rows:
    return arrange(flatten(record, layer_names), None if step is None else np.asarray(step), axes)


@functools.lru_cache(256)
def _check_shapes(structure: Any, types: tuple[Any, ...], axes: Any, layer_names: Any) -> None:
    """Tries zeros of the record's shapes, so that a mistake raises at the call and without the device."""
    record, step = structure.unflatten([np.zeros(*kind) if isinstance(kind, tuple) else kind() for kind in types])
    _rows(record, step, axes, layer_names)


def _type_of(leaf: Any) -> Any:
    if isinstance(leaf, (jax.Array, np.ndarray, np.generic)):
        return leaf.shape, leaf.dtype
    return next((kind for kind in (bool, int, float, str) if isinstance(leaf, kind)), object)


def _feed(writer: Any, rows: Rows) -> None:
    columns = {
        f"{member_label(list(rows.axes), index)}/{key}" if index else key: x[:, *index].tolist()
        for index in np.ndindex(*rows.axes.values())
        for key, x in rows.columns.items()
    }
    for step, *values in zip(rows.steps.tolist(), *columns.values(), strict=True):
        writer.write_scalars(step, dict(zip(columns, values, strict=True)))


class RunLogger:
    """Writes records to a run directory, and to other writers, from a thread of its own.

    Opening a directory that holds a run resumes it. Among several processes, only process 0
    writes. A failure in the thread is raised by the next `log`, `flush` or `close`.

    Args:
      directory: where the run is stored.
      writers: objects with `write_scalars(step, scalars)`. The logger flushes and closes them.
      clock: stamps the snapshots among the records.
      progress: gives the rates their units.
      layer_names: the names of per-layer rows, from `jaxstats.layer_names`.
      definitions: metrics or `MetricDefinition`s for your own values.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        writers: Iterable[Any] = (),
        clock: Clock | None = None,
        progress: Progress | None = None,
        layer_names: Sequence[str] | None = None,
        definitions: Iterable[Any] = (),
    ) -> None:
        require(isinstance(writers, Iterable), "writers", writers, "a list of writers")
        self._writers, self._clock = list(writers), clock
        for writer in self._writers:
            ok = hasattr(writer, "write_scalars") and not isinstance(writer, type)
            require(ok, "A writer", writer, "an instance with write_scalars(step, scalars)")
        self._layer_names = None if layer_names is None else tuple(layer_names)
        own, self._store = by_id(definitions), None
        if jax.process_index() == 0:
            self._store = Store(pathlib.Path(directory), own, functools.partial(define, own=own, progress=progress))
        self._thread = ThreadPoolExecutor(1, "jaxstats-logger")
        self._pending: deque[Future[None]] = deque()
        self._queue_lock = threading.Lock()
        self._closed = self._started = False

    def log(self, record: Any, *, step: Any = None, axes: Sequence[str] | None = None, every: int = 1) -> None:
        """Queues one step or a scanned chunk. It waits only if 64 calls are still unwritten.

        Args:
          record: anything that `scalars` flattens.
          step: one integer, or one for each step of a chunk. By default it is the record's.
          axes: for vmapped runs, the names of all axes in order, such as ("seed", "step").
          every: keeps only every n-th step, and all skips, spikes and ends of epochs.
        """
        check_integer("every", every, 1)
        if is_traced(record, step):
            raise TypeError("log runs on the host. Return the record from the compiled function, or use log_inside.")
        step, axes = self._checked(record, step, axes)
        if self._store:
            stamp = self._clock._stamper() if self._clock else lambda record: record
            self._submit(self._write, fetch_later((record, step)), axes, every, stamp)

    def log_inside(self, record: Any, *, every: int, step: Any = None, axes: Sequence[str] = ()) -> None:
        """Logs from inside `jit` or `scan`: every n-th step, and all skips, spikes and ends of epochs.

        This adds a host callback to the program. `axes` names the vmaps around the call, outermost first.
        """
        check_integer("every", every, 1)
        self._checked(record, step, ())
        call_every(functools.partial(self._log_fetched, axes=tuple(axes)), record, step, every, len(axes))

    def log_incidents(self, incidents: Iterable[Incident]) -> None:
        """Stores what `FlightRecorder.incidents` gives, for the report."""
        incidents = list(incidents)
        for incident in incidents:
            require(isinstance(incident, Incident), "An incident", type(incident), "from recorder.incidents(state)")
        if self._store:
            self._submit(self._store.write_incidents, incidents)

    def flush(self) -> None:
        """Waits until everything logged so far is written."""
        jax.effects_barrier()
        self._wait(0)

    def close(self) -> None:
        if self._closed:
            return
        with contextlib.ExitStack() as stack:  # Whatever fails, the rest is closed.
            for part in (self._store, *self._writers):
                if part is not None and hasattr(part, "close"):
                    stack.callback(part.close)
            stack.callback(setattr, self, "_closed", True)
            stack.callback(self._thread.shutdown)
            self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, record: Any, step: Any, axes: Any) -> tuple[Any, Any]:
        if self._closed:
            raise RuntimeError("This RunLogger is closed. Open a new one on the same directory to go on.")
        axes = (axes,) if isinstance(axes, str) else None if axes is None else tuple(axes)
        step = np.asarray(step) if isinstance(step, (range, list)) else step
        leaves, structure = jax.tree.flatten((record, step))
        _check_shapes(structure, tuple(map(_type_of, leaves)), axes, self._layer_names)
        return step, axes

    def _log_fetched(self, record: Any, step: Any, axes: tuple[str, ...]) -> None:
        """Runs in a callback, which must not start computations of its own."""
        record, step = jax.tree.map(np.array, (record, step))
        step, axes = self._checked(record, step, axes)
        if self._store:
            self._submit(self._write, lambda: (record, step), axes, 1, lambda record: record)

    def _submit(self, job: Callable[..., None], *args: Any) -> None:
        self._pending.append(self._thread.submit(job, *args))
        self._wait(_QUEUE)

    def _wait(self, allowed: int) -> None:
        with self._queue_lock:
            while self._pending and (len(self._pending) > allowed or self._pending[0].done()):
                self._pending.popleft().result()

    def _write(self, fetch: Callable[[], Any], axes: Any, every: int, stamp: Callable[[Any], Any]) -> None:
        assert self._store
        record, step = fetch()
        rows = with_shared_steps(_rows(stamp(record), step, axes, self._layer_names))
        # A resumed run supersedes the old one from its first record on, so that one is never thinned.
        rows, self._started = thinned(rows, every, keep_first=not self._started), True
        if not len(rows.steps):
            return
        with contextlib.ExitStack() as stack:  # One writer's failure does not cost the others their records.
            for writer in reversed(self._writers):
                if hasattr(writer, "flush"):
                    stack.callback(writer.flush)
                stack.callback(_feed, writer, rows)
            self._store.write(rows)
