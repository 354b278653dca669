"""Whether the guard helps: the demo model's final validation loss when some batches are corrupt."""

import functools
from collections.abc import Iterator
from typing import Any

import char_model as model
import jax
import numpy as np
import optax
from train_char_lm import OPTIMIZER, evaluate

import jaxstats as js
from benchmarks.harness import Row

STEPS, SEEDS, SCALE = 300, 3, 1024.0
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZER)
METHODS = {
    "no protection": OPTIMIZER,
    "clipping alone": CLIPPED,
    "apply_if_finite with clipping": optax.apply_if_finite(CLIPPED, 100),
    **{
        f"guard, on_spike={action}": js.guard(
            OPTIMIZER, max_grad_norm=1.0, history=js.NormHistory.adaptive(), on_spike=action
        )
        for action in ("skip", "clip")
    },
    "guard, skipping loss spikes": js.guard(
        OPTIMIZER, max_grad_norm=1.0, history=None, loss_history=js.NormHistory.adaptive(48, 1.2), on_spike="skip"
    ),
    "guard, skipping update spikes": js.guard(
        OPTIMIZER, max_grad_norm=1.0, history=None, update_history=js.NormHistory.adaptive(), on_spike="skip"
    ),
}


def _data(text: model.Text, seed: int, junk: float, nan: float) -> tuple[np.ndarray, np.ndarray]:
    """Batches, of which some are one character over and over, and loss weights, of which some are NaN."""
    rng, batches = np.random.default_rng(seed), model.sample(text.train, STEPS, seed)
    is_junk = rng.random(STEPS) < junk
    batches[is_junk] = rng.integers(text.vocabulary, size=(is_junk.sum(), 1, 1))
    weights = np.ones(STEPS, np.float32)
    weights[rng.choice(STEPS, round(nan * STEPS), replace=False)] = np.nan
    return batches, weights


@functools.partial(jax.jit, static_argnums=0)
def _train(tx: Any, params: Any, data: Any) -> Any:
    def step(carry: Any, inputs: Any) -> tuple[Any, None]:
        loss, grads = jax.value_and_grad(lambda p: model.loss(p, inputs[0]) * inputs[1] * SCALE)(carry[0])
        grads = optax.tree.scale(1 / SCALE, grads)
        updates, state = tx.update(grads, carry[1], carry[0], value=loss / SCALE)
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), data)[0][0]


def run() -> Iterator[Row]:
    text = model.read_text()
    trials = [("clean data, clipping", CLIPPED, 0.0, 0.0)]
    for faults, nan in (("3% junk", 0.0), ("3% junk and 1% NaN", 0.01)):
        trials += [(f"{faults}: {name}", tx, 0.03, nan) for name, tx in METHODS.items()]
    for label, tx, junk, nan in trials:
        trained = (_train(tx, model.init(text.vocabulary, seed), _data(text, seed, junk, nan)) for seed in range(SEEDS))
        losses = [float(evaluate(params, model.sample(text.valid, 20, 0))["loss"]) for params in trained]
        yield Row(label, float(np.mean(losses)), "seeds: " + ", ".join(f"{loss:.3f}" for loss in losses))
