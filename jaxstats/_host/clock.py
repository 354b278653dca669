"""Timing compiled calls from the host, without making it wait for them."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstats._core.checks import check_choice, is_traced
from jaxstats._core.count import from_words
from jaxstats._core.snapshot import TrainingSnapshot
from jaxstats._host.ledger import Call, look_up, set_apart
from jaxstats._host.transfer import Copy

P = ParamSpec("P")
T = TypeVar("T")
_CALLS_KEPT = 1024
_EPOCH = time.time() - time.perf_counter()


def _now() -> float:
    """Never jumps within a process, and is comparable between processes."""
    return _EPOCH + time.perf_counter()


class _Compilations(threading.local):
    seen = 0

    def __call__(self, event: str, duration: float, **_: Any) -> None:
        self.seen += event.endswith("backend_compile_duration")


@functools.cache
def _compilations() -> _Compilations:
    jax.monitoring.register_event_duration_secs_listener(counter := _Compilations())  # type: ignore[arg-type]
    return counter


def _is_snapshot(node: Any) -> bool:
    return isinstance(node, TrainingSnapshot)


def _snapshot_in(tree: Any, where: str) -> TrainingSnapshot:
    found = [
        x
        for x in jax.tree.leaves(tree, is_leaf=_is_snapshot)
        if _is_snapshot(x) and not np.ndim(x.step_count)
    ]
    if not found or is_traced(found[0].step_count):
        raise ValueError(
            "A timed function needs a single, unstacked TrainingSnapshot among its "
            f"{where}. Write clock.time(jax.jit(step)), and keep the snapshot in the "
            "carry, outside any vmap."
        )
    return found[0]


def _is_ready(x: Any) -> bool:
    return not hasattr(x, "is_ready") or bool(x.is_ready())


def _median_and_p95(values: Sequence[float]) -> np.ndarray:
    """As `np.percentile`, which would take longer than all the other bookkeeping."""
    return np.interp(
        [0.5 * (len(values) - 1), 0.95 * (len(values) - 1)],
        np.arange(len(values)),
        np.sort(values),
    )


def _placed_like(value: np.ndarray, old: Any) -> Any:
    """Where `old` was, so that a stamped carry does not compile the step again."""
    if isinstance(old, jax.Array) and old.committed:
        return jax.make_array_from_callback(
            old.shape, old.sharding, lambda index: value[index]
        )
    return jnp.asarray(value) if isinstance(old, jax.Array) else value


class Clock:
    """Times a jitted step or a scanned chunk, and stamps the times into snapshots.

    Args:
      time_source: gives the time in seconds. Across restarts it measures the downtime.

    >>> from jaxstats import Progress
    >>> progress, clock = Progress(), Clock()
    >>> step, snapshot = clock.time(jax.jit(progress.update)), progress.init()
    >>> for _ in range(3):
    ...     snapshot = step(snapshot, 1.0)
    >>> int(clock.stamp(snapshot).gpu_timing_stats.count)  # The first call compiled.
    2
    """

    def __init__(self, time_source: Callable[[], float] = _now) -> None:
        self._time_source = time_source
        self._watcher = ThreadPoolExecutor(1, "jaxstats-clock")
        self._calls: deque[Future[Call]] = deque(maxlen=_CALLS_KEPT)
        self._compilations = _compilations()
        self._compiled = self._compilations.seen
        self._paused = False
        # The last snapshot and its copy: usually the next argument.
        self._returned: tuple[Any, Any] = None, None
        # Only the watcher touches these.
        self._latest: TrainingSnapshot | None = None
        self._recent_ms: deque[float] = deque(maxlen=_CALLS_KEPT)
        self._early_pauses: list[tuple[str, int]] = []
        self._mark = 0  # All time up to here is accounted for.

    def time(self, fn: Callable[P, T]) -> Callable[P, T]:
        """Wraps a compiled function that takes and returns a snapshot, in any trees."""

        @functools.wraps(fn, updated=())
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            given = _snapshot_in((args, kwargs), "arguments")
            before = self._returned[1] if given is self._returned[0] else Copy(given)
            compiled_between, called = self._has_compiled(), self._read()
            result = fn(*args, **kwargs)
            returned = _snapshot_in(result, "results")
            ready = self._read() if _is_ready(returned.step_count) else None
            compiled, after = self._has_compiled(), Copy(returned)
            self._returned = returned, after
            if not self._paused:
                job = functools.partial(
                    self._book_call,
                    before,
                    after,
                    called,
                    ready,
                    compiled,
                    compiled_between,
                )
                self._calls.append(self._watcher.submit(job))
            return result

        return timed

    @contextlib.contextmanager
    def pause(self, reason: str = "other") -> Iterator[None]:
        """Keeps a block and its steps out of the rates.

        The `reason` is "evaluation", "checkpoint" or "other".

        It waits for the device on the way in and on the way out.
        """
        check_choice("reason", reason, ("evaluation", "checkpoint", "other"))
        if self._paused:
            yield
            return
        self._watcher.submit(int).result()
        compiled, start, self._paused = self._has_compiled(), self._read(), True
        try:
            yield
            for array in jax.live_arrays():
                # Another thread has deleted it.
                with contextlib.suppress(RuntimeError):
                    array.block_until_ready()
        finally:
            self._paused, self._compiled = False, self._compilations.seen - compiled
            booked = self._watcher.submit(self._book_pause, reason, start, self._read())
            if self._calls:
                self._calls.append(booked)  # type: ignore[arg-type]

    def stamp(self, tree: T) -> T:
        """Returns `tree` with the times filled into its snapshots, stacked ones too.

        It waits for the calls so far, and knows the last 1024. Stamp the carry before
        you save it.
        """
        return self._stamper()(tree)

    def _stamper(self) -> Callable[[T], T]:
        """Stamps by the calls so far, so a logger need not wait for later ones."""
        calls = list(self._calls)

        def stamp(node: Any) -> Any:
            if not _is_snapshot(node):
                return node
            timing = look_up(calls, jax.tree.map(np.asarray, node))
            return node._replace(timing=jax.tree.map(_placed_like, timing, node.timing))

        return lambda tree: jax.tree.map(stamp, tree, is_leaf=_is_snapshot)

    def _read(self) -> int:
        return round(self._time_source() * 1e9)

    def _has_compiled(self) -> bool:
        """Whether this thread compiled anything since it last asked."""
        earlier, self._compiled = self._compiled, self._compilations.seen
        return self._compiled > earlier

    def _book_pause(self, reason: str, start: int, end: int) -> Call | None:
        if self._latest is None:
            self._early_pauses.append((reason, end - start))
            return None
        self._mark += end - start
        self._latest = self._latest._replace(
            timing=set_apart(self._latest.timing, reason, end - start)
        )
        return Call(self._latest, int(self._latest.step_count), end)

    def _book_call(
        self,
        given: Copy[TrainingSnapshot],
        returned: Copy[TrainingSnapshot],
        called: int,
        ready: int | None,
        compiled: bool,
        compiled_between: bool,
    ) -> Call:
        after = returned.tree
        ready, before = self._read() if ready is None else ready, given.tree
        timing = self._timing_before(before, called)
        start = max(called, self._mark)  # The device was free, and had its orders.
        ready = max(ready, start)
        if compiled or compiled_between:
            end = ready if compiled else start
            timing, self._mark = set_apart(timing, "compile", end - self._mark), end
        call = Call(before._replace(timing=timing), int(after.step_count), ready)
        if not compiled and (steps := call.last_step - int(before.step_count)) > 0:
            self._recent_ms.append(ms := (ready - start) / steps / 1e6)
            least, most = timing.step_ms[:2] if timing.timed_steps else (ms, ms)
            step_ms = np.array(
                [min(least, ms), max(most, ms), *_median_and_p95(self._recent_ms), ms]
            )
            call = call._replace(
                timed=True,
                wall=ready - self._mark,
                device=ready - start,
                step_ms=step_ms,
            )
        self._latest, self._mark = after._replace(timing=call.timing_of(after)), ready
        return call

    def _timing_before(self, before: TrainingSnapshot, called: int) -> Any:
        latest = self._latest
        if latest is not None and before.step_count == latest.step_count:
            return latest.timing
        # Steps were made behind our back.
        if latest is not None and before.step_count > latest.step_count:
            timing = Call(latest, int(before.step_count), called).timing_of(before)
            timing, self._mark = (
                set_apart(timing, "other", max(called - self._mark, 0)),
                max(called, self._mark),
            )
            return timing
        # A new run, or one restored from a checkpoint: the snapshot's own times carry
        # on.
        timing, stamped = before.timing, int(from_words(before.timing.stamped_at_words))
        downtime = called - stamped - sum(length for _, length in self._early_pauses)
        for kind, length in [
            *self._early_pauses,
            ("downtime", max(downtime, 0) if stamped else 0),
        ]:
            timing = set_apart(timing, kind, length)
        self._early_pauses, self._mark = [], max(called, self._mark)
        return timing
