"""Running our pure updates over fetched steps, away from the accelerator's queue."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import numpy as np

from jaxstats._core.leaves import select

Settings = TypeVar("Settings")
State = TypeVar("State")
Step = TypeVar("Step")
Result = TypeVar("Result")
_BLOCK = 64  # Any number of steps is padded to blocks of this, so it compiles once.


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scan(
    update: Callable[[Settings, State, Step], tuple[State, Result]],
    settings: Settings,
    state: State,
    steps: tuple[np.ndarray, Step],
) -> tuple[State, Result]:
    def masked(state: State, step: tuple[jax.Array, Step]) -> tuple[State, Result]:
        new, result = update(settings, state, step[1])
        return select(step[0], new, state), result

    return jax.lax.scan(masked, state, steps)  # type: ignore[arg-type]


@functools.cache
def _host() -> jax.Device:  # type: ignore[name-defined]
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return jax.local_devices()[0]


def on_host(fn: Callable[..., Result], *args: object) -> Result:
    with jax.set_mesh(None), jax.default_device(_host()):
        return jax.tree.map(np.asarray, fn(*args))


def blocks(steps: Step) -> Iterator[tuple[np.ndarray, Step]]:
    """Equal blocks of stacked steps, each with flags for those that are no padding."""
    count = len(jax.tree.leaves(steps)[0])
    for start in range(0, count, _BLOCK):
        rows = np.arange(start, start + _BLOCK)
        take = functools.partial(np.take, indices=rows, axis=0, mode="clip")
        yield rows < count, jax.tree.map(take, steps)


def scan_block(
    update: Callable[[Settings, State, Step], tuple[State, Result]],
    settings: Settings,
    state: State,
    block: tuple[np.ndarray, object],
) -> tuple[State, Result]:
    """`block` is one of `blocks`: steps for `update`, but as NumPy arrays."""
    return on_host(_scan, update, settings, state, block)
