"""Figures of a loaded run. Each function takes or makes axes, and returns them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxstats._analysis import figures
from jaxstats._analysis.run import Run, checked, members
from jaxstats._analysis.signals import Signals
from jaxstats._core.checks import require
from jaxstats._core.history import NormHistory
from jaxstats._host.extras import import_extra

__all__ = ["compare", "layer_heatmap", "overview", "throughput", "update_ratio"]


def _new_axes(*heights: float) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    options = {
        "figsize": (9, sum(heights) + 0.5),
        "height_ratios": heights,
        "layout": "constrained",
    }
    return pyplot.subplots(len(heights), sharex=True, squeeze=False, **options)[1][:, 0]


def _step_axes(ax: Any, height: float = 2.8) -> Any:
    ax = _new_axes(height)[0] if ax is None else ax
    ax.set_xlabel("Step")
    return ax


def _needs(found: Any, run: Run, what: str) -> None:
    if not found:
        raise ValueError(f"{run.source} has no {what}.")


def overview(
    run: Run,
    axes: Sequence[Any] | None = None,
    *,
    key: str | None = None,
    max_grad_norm: float | None = None,
    history: NormHistory | None = None,
) -> Any:
    """Draws the loss, the norm with its cap and threshold, the scale and the skips.

    Args:
      run: from `load`.
      axes: one for each of those panels that the log has data for.
      key, max_grad_norm: as in `diagnose`.
      history: replays another spike rule in place of the recorded one.
    """
    signals = Signals(run, key=key, max_grad_norm=max_grad_norm, history=history)
    panels = figures.overview_panels(signals)
    _needs(panels, run, "loss or gradient norm under a usual name. Pass key=")
    axes = _new_axes(*(height for _, height in panels)) if axes is None else axes
    require(
        np.size(axes) >= len(panels),
        "The number of axes",
        np.size(axes),
        f"{len(panels)} for this log",
    )
    for (draw, _), ax in zip(panels, np.ravel(axes), strict=False):
        draw(signals, ax)
    _step_axes(ax)
    return axes


def layer_heatmap(run: Run, ax: Any = None, *, key: str | None = None) -> Any:
    """Draws each layer's gradient norm by step."""
    signals = Signals(run, key=key)
    _needs(
        signals.layers() and len(signals.steps),
        run,
        "per-layer rows. Train with guard(..., layers=True)",
    )
    figures.heatmap(signals, ax := _step_axes(ax, figures.heatmap_height(signals)))
    return ax


def update_ratio(run: Run, ax: Any = None, *, key: str | None = None) -> Any:
    """Draws the norm of each applied update over that of the parameters."""
    signals = Signals(run, key=key)
    watched = signals.own_key("guard/update_norm") and signals.own_key(
        "guard/param_norm"
    )
    _needs(
        watched,
        run,
        "update and parameter norms. Train with guard(..., watch=('updates', "
        "'params'))",
    )
    figures.update_ratio(signals, ax := _step_axes(ax))
    return ax


def throughput(run: Run, ax: Any = None) -> Any:
    """Draws the work done per second of wall time and of device time."""
    _needs(
        figures.timing_prefix(checked(run)) is not None,
        run,
        "timed steps. Log snapshots with RunLogger(..., clock=clock)",
    )
    figures.throughput(next(iter(members(run).values())), ax := _step_axes(ax))
    return ax


def compare(runs: Run | Mapping[str, Run], key: str, ax: Any = None) -> Any:
    """Draws `key` for runs given by name, and for each vmapped run in them."""
    require(
        isinstance(runs, Mapping),
        "runs",
        type(runs),
        "a Run, or a dict of them by name",
    )
    ax, lines = _step_axes(ax), {}
    for name, run in ({"": runs} if isinstance(runs, Run) else runs).items():
        for label, member in members(run).items():
            lines[f"{name} {label}".strip() or run.source] = figures.line(
                ax, member.steps(key), member[key]
            )
        ax.set_ylabel(figures.axis_label(run, key))
    names = [figures.literal(name) for name in lines]
    ax.legend(
        lines.values(),
        names,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize="small",
    )
    return ax
