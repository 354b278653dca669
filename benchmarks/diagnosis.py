"""Whether the first finding is the fault that was planted, and whether healthy runs get none.

The faults, and so the labels, are model-labelled. The rules' thresholds were chosen on the
transformer and the convolution. The policy was held out.
"""

import pathlib
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import jaxstats as js
from benchmarks.harness import Row
from benchmarks.planted import OPTIMIZERS, TASKS, Build, Knobs, train

SEEDS = range(3)


class Trial(NamedTuple):
    kind: str | None  # None for a healthy run.
    build: Build
    knobs: Knobs


def trials(task: str) -> Iterator[Trial]:
    adamw, half = Build(task), Build(task, computed="float16")
    for optimizer in OPTIMIZERS:
        build = Build(task, optimizer)
        yield from (Trial(None, build, Knobs(rate=rate)) for rate in (0.3, 1.0, 3.0))
        yield Trial("learning_rate_high", build, Knobs(rate=100.0))
        yield Trial("bad_init", build, Knobs(init_of_up=100.0))
        yield Trial("not_learning", build, Knobs(rate=0.0))
        if optimizer != "sgd":
            yield Trial("eps_dominates", build, Knobs(eps=0.1))
            yield Trial("broken_optimizer", build, Knobs(shock=1e24, cap=1e38))
    yield Trial(None, half, Knobs())
    yield Trial("underflow", half, Knobs(loss_weight=2.0**-14))
    yield Trial("bad_init", adamw, Knobs(init=100.0))
    yield Trial("rounded_updates", Build(task, stored="bfloat16"), Knobs(rate=0.05))
    yield Trial("loss_jump", adamw, Knobs(junk_steps=25))
    yield Trial("non_finite", adamw, Knobs(bias_norm=1.0))
    if task != "policy":  # It has no data to overfit.
        yield Trial("overfitting", adamw, Knobs(num_examples=64))


def scores(task: str, directory: pathlib.Path) -> Iterator[Row]:
    right, alarms, missed, healthy = [], [], [], 0
    for i, (kind, build, knobs) in enumerate(trials(task)):
        for seed in SEEDS:
            kinds = [x.kind for x in js.diagnose(train(directory / f"{task}-{i}-{seed}", build, knobs, seed))]
            if kind is None:
                healthy, alarms = healthy + 1, alarms + kinds[:1]
            else:
                (right if kinds[:1] == [kind] else missed).append(kind)
    total = len(right) + len(missed)
    detail = f"{len(right)} of {total}; missed: " + ", ".join(f"{missed.count(x)} {x}" for x in sorted(set(missed)))
    yield Row(f"{task}: share of faults whose first finding is the cause", len(right) / total, detail, at_least=0.85)
    yield Row(f"{task}: healthy runs with a finding, of {healthy}", len(alarms), ", ".join(alarms), at_most=0)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        for task in TASKS:
            yield from scores(task, pathlib.Path(name))
