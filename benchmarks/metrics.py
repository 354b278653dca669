"""Five metrics over batches of 1024 in a scan, against clu."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from clu import metrics as clu

from benchmarks.harness import Row, race, ratio
from jaxstats import metrics

OURS = metrics.Collection(
    [metrics.Mean("loss"), metrics.Std("spread"), metrics.Mean("reward"), metrics.Last("rate"), metrics.Accuracy()]
)
THEIRS = clu.Collection.create(
    loss=clu.Average.from_output("loss"),
    spread=clu.Std.from_output("spread"),
    reward=clu.Average.from_output("reward"),
    rate=clu.LastValue.from_output("rate"),
    accuracy=clu.Accuracy,
)


def _scanned(update: Any, state: Any) -> Any:
    return jax.jit(lambda batches: jax.lax.scan(lambda s, batch: (update(s, batch), None), state, batches)[0])


def _compare(steps: int, classes: int) -> Iterator[Row]:
    rng, shape = np.random.default_rng(0), (steps, 1024)
    batches = {
        name: jnp.asarray(rng.normal(2.3, 0.1, shape), "float32") for name in ("loss", "spread", "reward", "rate")
    }
    batches["logits"] = jnp.asarray(rng.normal(size=(*shape, classes)), "float32")
    batches["labels"] = jnp.asarray(rng.integers(classes, size=shape), "int32")
    ours = _scanned(lambda state, batch: OURS.update(state, **batch), OURS.init())
    theirs = _scanned(lambda state, batch: state.merge(THEIRS.single_from_model_output(**batch)), THEIRS.empty())
    times = race({"ours": lambda: ours(batches), "clu": lambda: theirs(batches)}, 31)
    yield ratio(f"{steps} updates with {classes} classes against clu", times["ours"], times["clu"], 1.2)
    exact = np.asarray(batches["spread"], np.float64).std()
    yield Row("relative error of our deviation", abs(float(OURS.compute(ours(batches))["spread"]) / exact - 1))


def run() -> Iterator[Row]:
    yield from _compare(2000, 10)
    yield from _compare(500, 100)
