"""Drawing the signals of a run on matplotlib axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxstats._analysis.run import Run
from jaxstats._analysis.signals import Signals
from jaxstats._core.display import printable
from jaxstats._optim.state import Outcome, is_skipped, outcome_name
from jaxstats.metrics._definition import label

_BUCKETS = 1500
_BLUE, _ORANGE, _RED, _GREY = "#1f6fb2", "#e08a1e", "#c62f2f", "#6b6b6b"


def literal(text: str) -> str:
    """Keeps matplotlib from reading a name as mathematics."""
    return printable(text).replace("$", r"\$")


def axis_label(run: Run, key: str | None) -> str:
    return literal(label(run.definitions[key])) if key in run.definitions else ""


def _buckets(values: np.ndarray, padding: float) -> np.ndarray:
    width = -(-len(values) // _BUCKETS)
    return np.pad(values, (0, -len(values) % width), constant_values=padding).reshape(
        -1, width
    )


def line(ax: Any, steps: np.ndarray, values: np.ndarray, **style: Any) -> Any:
    """Draws a series. A long one keeps the extremes of each stretch."""
    values = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    if len(values) > 4 * _BUCKETS:
        high, low = (
            _buckets(np.nan_to_num(sign * values, nan=-np.inf), -np.inf)
            for sign in (1, -1)
        )
        starts = np.arange(len(high)) * high.shape[1]
        kept = np.unique([starts + high.argmax(1), starts + low.argmax(1)])
        steps, values = steps[kept], values[kept]
    restarts = np.flatnonzero(np.diff(steps) < 0) + 1
    steps, values = (
        np.insert(steps, restarts, steps[restarts]),
        np.insert(values, restarts, np.nan),
    )
    ax.grid(alpha=0.25)
    gap = np.pad(np.isnan(values), 1, constant_values=True)
    alone = gap[:-2] & gap[2:]  # A point between two gaps has no line to show it.
    return ax.plot(
        steps,
        values,
        **{"linewidth": 1, "marker": ".", "markersize": 3, "markevery": alone} | style,
    )[0]


def _log_scale(ax: Any, values: np.ndarray, **options: Any) -> None:
    if np.any(np.isfinite(values) & (values > 0)):
        ax.set_yscale("log", nonpositive="mask", **options)


def _legend(ax: Any) -> None:
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def _loss(s: Signals, ax: Any) -> None:
    assert s.loss_key
    loss = s.run[s.loss_key]
    line(ax, s.run.steps(s.loss_key), loss, color=_BLUE)
    finite = loss[np.isfinite(loss)]
    if len(finite) and finite.max() / 100 > finite.min() > 0:
        _log_scale(ax, finite)
    ax.set_ylabel(axis_label(s.run, s.loss_key))


def _norm(s: Signals, ax: Any) -> None:
    line(ax, s.steps, s.norm, color=_BLUE, label="norm")
    for values, name, color, dashes in (
        (s.cap, "cap", _GREY, "--"),
        (s.threshold, "spike threshold", _ORANGE, "-"),
    ):
        if np.isfinite(values).any():
            line(
                ax,
                s.steps,
                values,
                color=color,
                linestyle=dashes,
                label=name,
                marker="",
            )
    if s.is_spike.any():
        ax.plot(
            s.steps[s.is_spike],
            s.norm[s.is_spike],
            "o",
            color=_RED,
            markersize=4,
            label="spike",
        )
    _log_scale(ax, s.norm)
    ax.set_ylabel(axis_label(s.run, s.key))
    _legend(ax)


def _scale(s: Signals, ax: Any) -> None:
    assert s.scale_key
    line(
        ax,
        s.run.steps(s.scale_key),
        s.run[s.scale_key],
        color=_BLUE,
        drawstyle="steps-post",
    )
    _log_scale(ax, s.run[s.scale_key], base=2)
    ax.set_ylabel(axis_label(s.run, s.scale_key))


def bad_steps(s: Signals) -> dict[str, np.ndarray]:
    """The skipped steps by cause, and those applied with a non-finite norm."""
    found = {}
    if key := s.own_key("guard/outcome"):
        found = {
            outcome_name(code): s.run.steps(key)[s.run[key] == code]
            for code in Outcome
            if is_skipped(code)
        }
    found["non-finite norm"] = s.steps[
        ~np.isfinite(s.norm) & ~is_skipped(s.own("guard/outcome"))
    ]
    return {name: steps for name, steps in found.items() if len(steps)}


def _skips(s: Signals, ax: Any) -> None:
    found = bad_steps(s)
    for row, (name, steps) in enumerate(found.items()):
        ax.plot(
            steps,
            np.full(len(steps), row),
            "|",
            markersize=12,
            color=_GREY if name == "overflow" else _RED,
        )
    ax.set_yticks(
        range(len(found)),
        [name.replace("finite ", "finite\n") for name in found],
        fontsize="small",
    )
    ax.set_ylim(-0.7, max(len(found), 1) - 0.3)
    ax.set_ylabel("Skips" if s.own_key("guard/outcome") else "Bad steps")
    if not found:
        ax.text(
            0.5,
            0.5,
            "none",
            transform=ax.transAxes,
            ha="center",
            va="center",
            color=_GREY,
        )


def overview_panels(s: Signals) -> list[tuple[Callable[[Signals, Any], None], float]]:
    """The panels that a log has data for, with their heights."""
    panels = [
        (_loss, 2.0, s.loss_key),
        (_norm, 2.4, s.key),
        (_scale, 1.2, s.scale_key),
        (_skips, 1.0, s.key),
    ]
    return [(draw, height) for draw, height, key in panels if key]


def heatmap_height(s: Signals) -> float:
    return 1.8 + 0.17 * min(len(s.layers()), 40)


def heatmap(s: Signals, ax: Any) -> None:
    layers = s.layers()
    edges = np.append(s.steps[:: -(-len(s.steps) // _BUCKETS)], s.steps[-1] + 1) - 0.5
    # Each cell shows the highest norm of its steps, or that one was not finite.
    peaks = np.array([_buckets(s.at(key), 0).max(1) for key in layers.values()])
    shown = np.ma.masked_where(~np.isfinite(peaks) | (peaks <= 0), peaks)
    rows = np.arange(len(layers) + 1) - 0.5
    mesh = ax.pcolormesh(
        edges, rows, shown, norm="log" if shown.count() else None, rasterized=True
    )
    bad = np.nonzero(~np.isfinite(peaks))
    ax.vlines(
        (edges[bad[1]] + edges[bad[1] + 1]) / 2,
        rows[bad[0]],
        rows[bad[0] + 1],
        color=_RED,
        linewidth=1.5,
    )
    ax.figure.colorbar(
        mesh, ax=ax, label=f"{axis_label(s.run, s.key)}\n(white: 0, red: not finite)"
    )
    stride = -(-len(layers) // 40)
    ax.set_yticks(
        range(0, len(layers), stride),
        [literal(name[-48:]) for name in layers][::stride],
        fontsize="small",
    )
    ax.set_ylim(rows[-1], rows[0])


def update_ratio(s: Signals, ax: Any) -> None:
    updates, params = s.own("guard/update_norm"), s.own("guard/param_norm")
    moved = (s.own("guard/applied") == 1) & (params > 0)
    line(ax, s.steps[moved], ratio := updates[moved] / params[moved], color=_BLUE)
    _log_scale(ax, ratio)
    ax.set_ylabel(
        " /\n".join(
            axis_label(s.run, s.own_key(f"guard/{x}_norm")) for x in ("update", "param")
        )
    )


def timing_prefix(run: Run) -> str | None:
    """What stands before the timing keys, if a clock timed any step."""
    key = next(
        (key for key in run if key.endswith("time/elapsed") and run[key].any()), None
    )
    return None if key is None else key.removesuffix("time/elapsed")


def throughput(run: Run, ax: Any) -> None:
    prefix = timing_prefix(run)
    work = "units" if run[f"{prefix}time/wall_units_per_second"].any() else "samples"
    wall_key = f"{prefix}time/wall_{work}_per_second"
    steps, wall = run.steps(wall_key), run[f"{prefix}time/elapsed"]
    device = run[f"{prefix}device/mean_ms"] * run[f"{prefix}device/count"] / 1e3
    done = run[wall_key] * wall
    # The log holds means since the start; their differences give the rate of each
    # stretch.
    for name, seconds, color in (
        ("device time", device, _ORANGE),
        ("wall time", wall, _BLUE),
    ):
        timed = np.flatnonzero(np.diff(wall) > 0)
        rate = np.diff(done)[timed] / np.maximum(np.diff(seconds)[timed], 1e-9)
        line(ax, steps[timed + 1], rate, color=color, label=f"over {name}")
    ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
    ax.set_ylabel(axis_label(run, wall_key))
    _legend(ax)
