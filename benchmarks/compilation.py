"""Tracing and compiling the guard with per-layer rows, against unchecked clip + AdamW."""

from collections.abc import Iterator
from typing import Any

import jax
import optax

import jaxstats as js
from benchmarks.guard import ADAMW, CLIPPED
from benchmarks.harness import Row, gpt_shapes, race, random_tree, ratio


def _compile(tx: Any, params: Any) -> None:
    def step(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    jax.clear_caches()
    jax.jit(step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params), params).compile()


def run() -> Iterator[Row]:
    guarded = js.guard(ADAMW, max_grad_norm=1.0, scaler=js.GradScaler(), layers=True)
    trees = [("GPT-shaped", gpt_shapes(128, depth, 1024)) for depth in (8, 83)]
    for label, shapes in [*trees, *(("alike", [(256, 256)] * leaves) for leaves in (100, 1000))]:
        params = random_tree(shapes)
        leaves = len(jax.tree.leaves(params))
        rounds = 5 if leaves < 500 else 1
        contenders = {"ours": guarded, "unchecked": CLIPPED}
        times = race({k: lambda tx=tx, p=params: _compile(tx, p) for k, tx in contenders.items()}, rounds, warm_up=0)
        yield ratio(f"{leaves} leaves, {label}", times["ours"], times["unchecked"], 2.0)
