"""From flat arrays to rows of a log: which axis is the step, and which rows thinning keeps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxstats._core.checks import require
from jaxstats._optim.state import is_skipped

STEP = "step"
_STEP_KEYS = ("/progress/step_count", "/guard/step_count")
_NOTABLE = {
    "/guard/outcome": is_skipped,
    "/guard/is_spike": lambda x: x,
    "/grads/global_norm": lambda x: ~np.isfinite(x),
    "/progress/is_epoch_boundary": lambda x: x,
    "/progress/is_last_step": lambda x: x,
}
_NAME_AXES = "For vmapped runs, name the axes in order, as in axes=('seed', 'step')."


class Rows(NamedTuple):
    """Every column has the shape (steps, *axes.values())."""

    steps: np.ndarray
    columns: dict[str, np.ndarray]
    axes: dict[str, int]


def arrange(flat: dict[str, np.ndarray], step: np.ndarray | None, axes: Sequence[str] | None) -> Rows:
    """Checks the shapes, and puts the step axis first. `steps` still has the other axes."""
    own = [flat[key] for end in _STEP_KEYS for key in flat if f"/{key}".endswith(end)]
    candidates = [x for x in (step, flat.get(STEP), *own) if x is not None]
    if not candidates:
        raise ValueError("This record has no step. Pass step=, or log it together with a snapshot or telemetry.")
    steps, columns = candidates[0], {key: x for key, x in flat.items() if key != STEP}
    require(steps.dtype.kind in "iu", "The type of step", steps.dtype, "an integer type")
    shape = steps.shape
    if axes is None:
        require(steps.ndim <= 1, "The shape of the step", shape, "() or (steps,)", _NAME_AXES)
        axes = [STEP] * steps.ndim
    else:
        ok = all(isinstance(name, str) and name not in columns for name in axes) and len(set(axes)) == len(axes)
        require(ok, "axes", axes, "distinct names that no value has")
        shape = next((x.shape for x in (steps, *columns.values()) if x.ndim == len(axes)), shape)
        require(len(shape) == len(axes), "axes", axes, f"one name for each axis of the shape {shape}")
        if steps.shape != shape:
            along = tuple(n for name, n in zip(axes, shape, strict=True) if name == STEP)
            require(steps.shape == along, "The shape of step", steps.shape, f"{along} or {shape}")
            steps = np.broadcast_to(steps.reshape([-1 if name == STEP else 1 for name in axes]), shape)
    for key, x in columns.items():
        if x.shape != shape:
            raise ValueError(
                f"{key!r} has shape {x.shape}, but the step has shape {shape}. Give one step for each value with "
                f"step=, log other values in a call of their own, and put layer_stats under 'layers'. {_NAME_AXES}"
            )

    order = sorted(range(len(axes)), key=lambda i: axes[i] != STEP)

    def step_first(x: np.ndarray) -> np.ndarray:
        return x.transpose(order) if STEP in axes else x[None]

    others = {name: n for name, n in zip(axes, shape, strict=True) if name != STEP}
    return Rows(step_first(steps), {key: step_first(x) for key, x in columns.items()}, others)


def with_shared_steps(rows: Rows) -> Rows:
    steps = rows.steps.astype(np.int64).reshape(len(rows.steps), -1 if rows.steps.size else 1)
    if np.any(steps != steps[:, :1]):
        raise ValueError(f"The steps differ along the axes {list(rows.axes)}. Check their order, or pass step=.")
    if np.any(np.diff(steps[:, 0]) <= 0):
        raise ValueError(f"The steps of a stacked record must rise, got {steps[:6, 0].tolist()}. {_NAME_AXES}")
    return rows._replace(steps=steps[:, 0])


def thinned(rows: Rows, every: int, keep_first: bool) -> Rows:
    """Every n-th step, and all that are skipped, spike, are not finite or end an epoch."""
    if every == 1:
        return rows
    keep = rows.steps % every == 0
    keep[:1] |= keep_first
    for key, x in rows.columns.items():
        for end, is_notable in _NOTABLE.items():
            if f"/{key}".endswith(end):
                keep |= is_notable(x).any(tuple(range(1, x.ndim)))
    return Rows(rows.steps[keep], {key: x[keep] for key, x in rows.columns.items()}, rows.axes)


def member_label(axes: Sequence[str], index: Sequence[int]) -> str:
    return ",".join(f"{name}={i}" for name, i in zip(axes, index, strict=True))
