"""What the guard and the logger add to the demo's whole step."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import char_model as model
import jax
import optax
import train_char_lm as demo

import jaxstats as js
from benchmarks.harness import Row, carrying, race, ratio

UNCHECKED = optax.chain(optax.clip_by_global_norm(1.0), demo.OPTIMIZER)
SCALE = 2.0**16  # Without it float16 gradients underflow, which changes the work.


def unchecked_step(carry: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
    params, state = carry
    loss, grads = jax.value_and_grad(lambda p: model.loss(p, batch) * SCALE)(params)
    updates, state = UNCHECKED.update(optax.tree.scale(1 / SCALE, grads), state, params)
    return (optax.apply_updates(params, updates), state), loss


def _chunk(step: Any, carry: Any, batches: Any) -> Any:
    """A contender whose carry also holds the records, so that none of their work is dropped."""
    records = jax.jit(functools.partial(jax.lax.scan, step))(carry, batches)[1]
    return carrying(lambda both, batches: jax.lax.scan(step, both[0], batches), (carry, records), batches)


def run() -> Iterator[Row]:
    text = model.read_text()
    params, batches = model.init(text.vocabulary), model.sample(text.train, demo.CHUNK, 0)
    progress, recorder = js.Progress(10**6, 1000), js.FlightRecorder(js.layer_names(params))
    step, carry = demo.make_step(progress, recorder), (params, demo.TX.init(params), progress.init(), recorder.init())
    contenders = {
        "ours": _chunk(step, carry, batches[:5]),
        "unchecked": _chunk(unchecked_step, (params, UNCHECKED.init(params)), batches[:5]),
    }
    times = race(contenders, 150)
    yield ratio("5 steps, guarded and recorded against unchecked", times["ours"], times["unchecked"], 1.03)

    train = jax.jit(functools.partial(jax.lax.scan, step))
    carry = train(carry, batches)[0]
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:

        def logged(name: str, *writers: Any) -> Any:
            clock, names = js.Clock(), recorder.layer_names
            logger = stack.enter_context(js.RunLogger(f"{out}/{name}", writers=writers, clock=clock, layer_names=names))
            # All of the writing counts, though in a real run it overlaps the next chunk.
            return lambda: (logger.log(clock.time(train)(carry, batches)[1]), logger.flush())

        everything = logged("all", js.TensorBoardWriter(f"{out}/events"), js.CsvWriter(f"{out}/log.csv"))
        times = race({"store": logged("store"), "all": everything, "silent": lambda: train(carry, batches)}, 40)
    yield ratio("25 steps, each timed and logged, against silent", times["store"], times["silent"], 1.02)
    yield ratio("the same with TensorBoard and CSV too", times["all"], times["silent"], 1.02)
