"""What `watch` costs in time and in memory."""

import contextlib
import functools
import io
import pathlib
import resource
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


def _cost(batch_size: int) -> Iterator[Row]:
    """Each round ends when all of its log is written, though in a real run that overlaps the next steps."""
    text, step = model.read_text(), jax.jit(demo.train_step, donate_argnums=0)

    def contender(step: Step) -> Callable[[], object]:
        params = model.init(text.vocabulary)
        state, seeds = (params, demo.TX.init(params)), iter(range(10**6))

        def train() -> object:
            nonlocal state
            for batch in model.sample(text.train, STEPS, next(seeds))[:, :batch_size]:
                state, _ = step(state, batch)
            with getattr(step, "pause", contextlib.nullcontext)():
                return state

        return train

    with tempfile.TemporaryDirectory() as out, _watch(step, f"{out}/a", False) as watched:  # noqa: SIM117
        with _watch(step, f"{out}/b", True) as rolling:
            steps = {"bare": step, "watch": watched, "with rollback": rolling}
            times = race({name: contender(x) for name, x in steps.items()}, ROUNDS)
    label = f"the demo's step of {np.median(times['bare']) / STEPS * 1e3:.0f} ms"
    for name, target in (("watch", 1.02), ("with rollback", 1.03)):
        yield ratio(f"{label}: {name} / bare", times[name] / STEPS, times["bare"] / STEPS, target)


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
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def _memory() -> Row:
    command = [sys.executable, "-c", "from benchmarks.watch import _print_peaks; _print_peaks()"]
    printed = subprocess.check_output(command, cwd=pathlib.Path(__file__).parent.parent, text=True)
    early, late = map(float, printed.split())
    return Row("peak memory at 100 000 steps / at 20 000", late / early, f"{late:.0f} / {early:.0f} MB", 1.02)


def run() -> Iterator[Row]:
    for batch_size in (6, model.BATCH):
        yield from _cost(batch_size)
    yield _lead()
    yield _memory()
