"""What `watch` costs in time and in memory."""

import contextlib
import functools
import io
import itertools
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import char_model as model
import jax
import jax.numpy as jnp
import numpy as np
import optax
import train_char_lm as demo

import jaxstats as js
from benchmarks.harness import Row, race, ratio

STEPS, ROUNDS = 100, 25
Step = Callable[[demo.State, jax.Array], tuple[demo.State, jax.Array]]


def _watch(step: Step, directory: str, rollback: bool) -> contextlib.AbstractContextManager[Step]:
    return js.watch(step, directory, rollback=rollback, writers=[js.ProgressBar(io.StringIO())])


def _cost(name: str, step: Step, first: demo.State, batches: Callable[[int], np.ndarray]) -> Iterator[Row]:
    """Each round ends when all of its log is written, though in a real run that overlaps the next steps."""
    add_one = jax.jit(lambda x: x + 1)

    def with_one_call(state: demo.State, batch: jax.Array) -> tuple[demo.State, jax.Array]:
        """The least that anything can cost which follows each step."""
        state, loss = step(state, batch)
        return state, add_one(loss)

    def contender(step: Step) -> Callable[[], object]:
        state, seeds = jax.tree.map(jnp.copy, first), itertools.count()

        def train() -> object:
            nonlocal state
            for batch in batches(next(seeds)):
                state, _ = step(state, batch)
            with getattr(step, "pause", contextlib.nullcontext)():
                return state

        return train

    with tempfile.TemporaryDirectory() as out, _watch(step, f"{out}/a", False) as watched:  # noqa: SIM117
        with _watch(step, f"{out}/b", True) as rolling:
            steps = {"bare": step, "loss + 1": with_one_call, "watch": watched, "with rollback": rolling}
            times = race({name: contender(x) for name, x in steps.items()}, ROUNDS)
    for ours, target in (("loss + 1", None), ("watch", 1.02), ("with rollback", 1.03)):
        yield ratio(f"{name}: {ours} / bare", times[ours] / STEPS, times["bare"] / STEPS, target)


def _on_all_cores(batch_size: int) -> Iterator[Row]:
    text, step = model.read_text(), jax.jit(demo.train_step, donate_argnums=0)
    state = (params := model.init(text.vocabulary)), demo.TX.init(params)
    name = f"the demo at a batch of {batch_size}"
    return _cost(name, step, state, lambda seed: model.sample(text.train, STEPS, seed)[:, :batch_size])


def _on_one_core() -> Iterator[Row]:
    """Its arrays are too small to be split, so it leaves the host a core."""
    tiny, state = _tiny()

    def step(state: demo.State, x: jax.Array) -> tuple[demo.State, jax.Array]:
        return tiny(state, x + jax.lax.fori_loop(0, 24_000, lambda _, y: jnp.sin(y + x), x))

    def batches(seed: int) -> np.ndarray:
        return np.random.default_rng(seed).standard_normal((STEPS, 16, 8), np.float32)

    return _cost("a step on one core", jax.jit(step, donate_argnums=0), state, batches)


def _tiny() -> tuple[Step, demo.State]:
    tx, params = js.guard(optax.adam(1e-3), max_grad_norm=1.0, layers=True), {"weights": jnp.ones(8)}

    def step(state: demo.State, x: jax.Array) -> tuple[demo.State, jax.Array]:
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((x @ p["weights"] - 1) ** 2))(state[0])
        updates, opt_state = tx.update(grads, state[1], state[0], value=loss)
        return (optax.apply_updates(state[0], updates), opt_state), loss

    return jax.jit(step, donate_argnums=0), (params, tx.init(params))


def _lead() -> Row:
    """How much of the time of a few long steps has passed when the loop has dispatched them all."""
    tiny, state = _tiny()

    @functools.partial(jax.jit, donate_argnums=0)
    def long_step(state: demo.State, x: jax.Array) -> tuple[demo.State, jax.Array]:
        return tiny(state, jax.lax.fori_loop(0, 40, lambda _, x: jnp.tanh(x @ x), x)[:, :8])

    x, shares = jnp.ones((512, 512)), []
    with tempfile.TemporaryDirectory() as out, _watch(long_step, out, True) as step:
        for _ in range(8):
            start = time.perf_counter()
            for _ in range(6):
                state, loss = step(state, x)
            dispatched = time.perf_counter() - start
            loss.block_until_ready()
            shares.append(dispatched / (time.perf_counter() - start))
    return Row("share of 6 long steps that passes while they are dispatched", float(np.median(shares)), at_most=0.2)


def _print_peaks() -> None:
    (step, state), rng = _tiny(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as out, _watch(step, out, True) as step:
        for i in range(1, 100_001):
            state, _ = step(state, rng.standard_normal((64, 8), np.float32))
            if i in (20_000, 100_000):
                # Not ru_maxrss, which starts at the parent process's.
                status = pathlib.Path("/proc/self/status").read_text()
                print(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024)


def _memory() -> Row:
    command = [sys.executable, "-c", "from benchmarks.watch import _print_peaks; _print_peaks()"]
    printed = subprocess.check_output(command, cwd=pathlib.Path(__file__).parent.parent, text=True)
    early, late = map(float, printed.split())
    return Row("peak memory at 100 000 steps / at 20 000", late / early, f"{late:.0f} / {early:.0f} MB", 1.02)


def run() -> Iterator[Row]:
    for batch_size in (model.BATCH // 2, model.BATCH):
        yield from _on_all_cores(batch_size)
    yield from _on_one_core()
    yield _lead()
    yield _memory()
