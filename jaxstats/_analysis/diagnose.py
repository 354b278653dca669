"""Plain findings about a run. docs/explaining.md gives each rule."""

import dataclasses
import html
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxstats._analysis.run import Run, members
from jaxstats._analysis.signals import Signals
from jaxstats._core.display import cell, printable
from jaxstats._optim.state import STALL_STREAK, is_non_finite

_ENOUGH = 30  # Steps, before a trend counts.
_BURST, _BURST_SPAN = 5, 50


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One thing that looks wrong.

    Attributes:
      kind: a stable id, such as "dead_layer".
      title, evidence, advice: sentences for the reader.
      steps: the first and the last step concerned.
    """

    kind: str
    title: str
    steps: tuple[int, int]
    evidence: str
    advice: str

    def _lines(self) -> list[str]:
        first, last = self.steps
        where = f"step {first}" if first == last else f"steps {first} to {last}"
        return [
            printable(line)
            for line in (
                f"{self.title} ({where})",
                self.evidence,
                f"Try: {self.advice}",
            )
        ]

    def __repr__(self) -> str:
        return "\n  ".join(self._lines())

    def _repr_html_(self) -> str:
        return "<p><b>{}</b><br>{}<br>{}</p>".format(*map(html.escape, self._lines()))


Findings = Iterator[Finding]


def _span(steps: np.ndarray) -> tuple[int, int]:
    return int(steps[0]), int(steps[-1])


def _latest_finite(run: Run, key: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The finite values since the steps last went back, as in appended runs."""
    if key is None:
        return np.zeros(0), np.zeros(0)
    steps, values = run.steps(key), run[key].astype(np.float64)
    keep = np.isfinite(values) & (
        np.arange(len(steps)) > np.flatnonzero(np.diff(steps) < 0).max(initial=-1)
    )
    return steps[keep], values[keep]


def _non_finite(s: Signals) -> Findings:
    bad, scale = ~np.isfinite(s.norm), s.at(s.scale_key)
    stuck = np.flatnonzero(bad[1:] & bad[:-1] & (scale[1:] == scale[:-1]))
    if len(stuck) >= STALL_STREAK - 1:
        yield Finding(
            "scale_floor",
            "Stuck at the loss scale's floor",
            _span(s.steps[[stuck[0], stuck[-1] + 1]]),
            f"From step {s.steps[bad][0]} on, {bad.sum()} steps had non-finite "
            f"gradients. The scale stayed at {cell(scale[stuck[-1]])}.",
            "call jaxstats.explain(step, *arguments) on one such step, which names "
            "the line.",
        )
        return
    steps = s.steps[bad | is_non_finite(s.own("guard/outcome"))]
    if s.loss_key:
        steps = np.union1d(
            steps, s.run.steps(s.loss_key)[~np.isfinite(s.run[s.loss_key])]
        )
    if len(steps):
        evidence = (
            "The gradient norm, the loss or the update was NaN or infinite on "
            f"{len(steps)} step(s)."
        )
        advice = (
            "call jaxstats.explain(step, *arguments) on the first such step, which "
            "names the line."
        )
        yield Finding("non_finite", "Non-finite steps", _span(steps), evidence, advice)


def _stalled(s: Signals) -> Findings:
    if len(steps := s.steps[s.own("guard/stalled") == 1]):
        evidence = (
            "The guard skipped up to "
            f"{np.nanmax(s.own('guard/consecutive_skips')):.0f} steps in a row."
        )
        advice = (
            "stop when the guard reports a stall, and go back to an earlier checkpoint "
            "with a lower learning rate."
        )
        yield Finding("stalled", "Training stalled", _span(steps), evidence, advice)


def _never_scaled(s: Signals) -> Findings:
    usable = np.isfinite(s.norm) & (s.norm > 0) & (s.own("guard/loss_scale") > 0)
    steps, norm, scale = (
        s.steps[usable],
        s.norm[usable],
        s.own("guard/loss_scale")[usable],
    )
    if len(steps) < 10:
        return
    losses = np.abs(_latest_finite(s.run, s.loss_key)[1][:50])
    size, early_scale, loss = (
        np.median(norm[:50]),
        np.median(scale[:50]),
        np.median(losses) if len(losses) else 1.0,
    )
    tiny = (
        early_scale >= 128 and size < 2e-3 * loss and size * early_scale > 1e-2 * loss
    )
    # When the scale moves, the norm of gradients that were never scaled moves the other
    # way.
    changes = [
        i for i in np.flatnonzero(np.diff(scale))[:100] + 1 if 4 <= i <= len(norm) - 4
    ]
    slopes = [
        np.log(np.median(norm[i : i + 4]) / np.median(norm[i - 4 : i]))
        / np.log(scale[i] / scale[i - 1])
        for i in changes
    ]
    if tiny or (len(slopes) >= 4 and np.mean(np.abs(np.add(slopes, 1)) < 0.3) >= 0.75):
        yield Finding(
            "never_scaled",
            "The gradients look as if the loss was never scaled",
            _span(steps),
            f"The norm starts near {cell(size)} at a scale of {cell(early_scale)}"
            + (
                f"; times the scale it would be {cell(size * early_scale)}."
                if tiny
                else ", and moves against it."
            ),
            "take gradients with jaxstats.value_and_grad(loss_fn, opt_state), and do "
            "not unscale them yourself.",
        )


def _always_clipped(s: Signals) -> Findings:
    limit = np.where(np.isnan(s.cap), s.clipped * (1 + 1e-5), s.cap)
    known = np.isfinite(s.norm) & ~np.isnan(limit)
    if (
        known.sum() >= _ENOUGH
        and (share := np.mean(s.norm[known] > limit[known])) >= 0.95
    ):
        yield Finding(
            "always_clipped",
            "Nearly every step is clipped",
            _span(s.steps[known]),
            f"{share:.0%} of the norms were clipped; their median is "
            f"{cell(np.median(s.norm[known]))} against a cap of "
            f"{cell(np.median(limit[known]))}.",
            "raise max_grad_norm above the usual norm, unless you mean to normalise "
            "every gradient.",
        )


def _layers(s: Signals) -> Findings:
    usable = np.isfinite(s.norm) & (s.norm > 0)
    if usable.sum() < _ENOUGH:
        return
    steps, whole, part = s.steps[usable], s.norm[usable], max(10, usable.sum() // 10)
    whole_size, whole_early, whole_late = (
        s.own("grads/num_parameters")[usable][-1],
        *_ends(whole, part),
    )
    found: dict[str, list[tuple[str, int, str]]] = {
        "dead": [],
        "vanishing": [],
        "exploding": [],
    }
    for name, key in s.layers().items():
        norm, size = (
            s.at(key)[usable],
            s.at(key.removesuffix("global_norm") + "num_parameters")[usable][-1],
        )
        if not size > 0:  # Frozen by the guard's mask.
            continue
        (early, late), silent_from = (
            _ends(norm, part),
            np.flatnonzero(norm).max(initial=-1) + 1,
        )
        relative = late / whole_late * np.sqrt(whole_size / size)
        if len(norm) - silent_from >= max(20, part):
            found["dead"].append((name, silent_from, "exactly 0"))
        # A bias before a normalisation or a softmax has no gradient by construction.
        elif 0 < relative < 1e-4 and not re.search(
            r"(^|[/_])(b|bias)(\[\d+\])?$", name
        ):
            found["vanishing"].append(
                (name, -part, f"{cell(relative)} of the model's size per element")
            )
        elif (
            late > 100 * early > 0
            and late > 0.3 * whole_late
            and whole_late > 10 * whole_early
        ):
            found["exploding"].append(
                (
                    name,
                    int(np.argmax(norm > 10 * early)),
                    f"from {cell(early)} to {cell(late)}",
                )
            )
    advice = {
        "dead": "look for dead units, a stop_gradient or an unused parameter; "
        "mask what is frozen on purpose.",
        "vanishing": "check the initialisation and saturating activations; "
        "add normalisation or a residual path.",
        "exploding": "lower the learning rate, "
        "or add normalisation or weight decay there.",
    }
    for kind, layers in found.items():
        if layers:
            named = "; ".join(f"{name}: {detail}" for name, _, detail in layers[:5])
            evidence = f"Gradients of {named}" + (
                f"; and {len(layers) - 5} more." if len(layers) > 5 else "."
            )
            first = min(steps[start] for _, start, _ in layers)
            yield Finding(
                f"{kind}_layer",
                f"{kind.capitalize()} layer",
                (int(first), int(steps[-1])),
                evidence,
                advice[kind],
            )


def _ends(values: np.ndarray, part: int) -> tuple[Any, Any]:
    return np.median(values[:part]), np.median(values[-part:])


def _diverging(s: Signals) -> Findings:
    advice = (
        "lower the learning rate or lengthen its warm-up, and go back to a checkpoint "
        "from before the rise."
    )
    steps, loss = _latest_finite(s.run, s.loss_key)
    if len(loss) >= _ENOUGH:
        blocks = np.array_split(np.arange(len(loss)), min(20, len(loss) // 6))
        levels = np.array([np.median(loss[block]) for block in blocks])
        best = int(np.argmin(levels))
        rise, noise = (
            levels[-1] - levels[best],
            np.median(np.abs(np.diff(loss[blocks[best]]))),
        )
        # A loss that starts at 0 or goes below it, as a policy's does, has no level to
        # rise from.
        if loss[0] > 0 and levels[best] > 0 and rise > max(0.5 * levels[0], 6 * noise):
            evidence = (
                f"The median loss rose from {cell(levels[best])} to {cell(levels[-1])}."
            )
            yield Finding(
                "diverging_loss",
                "The loss is diverging",
                _span(steps[blocks[best][-1] :]),
                evidence,
                advice,
            )
    steps, norm = _latest_finite(s.run, s.own_key("guard/param_norm"))
    # Steady growth from 0 makes a norm 4 times larger over the last three quarters.
    if len(norm) >= _ENOUGH and norm[-1] > 10 * norm[(start := len(norm) // 4)] > 0:
        evidence = f"It grew from {cell(norm[start])} to {cell(norm[-1])}."
        title, advice = (
            "The parameter norm is diverging",
            f"add weight decay, or {advice}",
        )
        yield Finding(
            "diverging_parameters", title, _span(steps[start:]), evidence, advice
        )


def _bursts(s: Signals) -> Findings:
    spikes = np.flatnonzero(s.is_spike)
    gaps = (
        s.steps[spikes[_BURST - 1 :]]
        - s.steps[spikes[: max(len(spikes) - _BURST + 1, 0)]]
    )
    # Others log every n-th step.
    pace = np.median(np.diff(s.steps)) if s.prefix is None and len(gaps) else 1
    starts = np.flatnonzero((gaps >= 0) & (gaps < _BURST_SPAN * max(pace, 1)))
    if len(starts):
        inside = spikes[np.unique(starts[:, None] + np.arange(_BURST))]
        yield Finding(
            "spike_burst",
            "Spikes come in bursts",
            _span(s.steps[inside]),
            f"{len(inside)} spikes came {_BURST} or more at a time; the highest norm "
            f"was {cell(s.norm[inside].max())}.",
            "inspect the batches of those steps, and lower the learning rate if they "
            "are ordinary.",
        )


def _idle(s: Signals) -> Findings:
    prefix = next(
        (
            key.removesuffix("device/mean_ms")
            for key in s.run
            if key.endswith("device/mean_ms")
        ),
        "",
    )
    keys = [
        prefix + key
        for key in ("device/count", "device/mean_ms", "time/wall_ms_per_step")
    ]
    if all(key in s.run for key in keys):
        count, device, wall = (s.run[key][-1] for key in keys)
        if count >= 20 and count * wall > 500 and device < 0.5 * wall:
            yield Finding(
                "idle_device",
                "The device is idle much of the time",
                _span(s.run.steps(keys[0])),
                f"A step takes {cell(wall)} ms, of which the device works "
                f"{cell(device)} ms ({device / wall:.0%}).",
                "prefetch batches, scan several steps in one call, and do not fetch "
                "values on every step.",
            )


def findings_of(s: Signals) -> list[Finding]:
    rules = (
        _stalled,
        _non_finite,
        _never_scaled,
        _always_clipped,
        _layers,
        _diverging,
        _bursts,
        _idle,
    )
    with np.errstate(all="ignore"):
        return list(itertools.chain.from_iterable(rule(s) for rule in rules))


def diagnose(
    run: Run,
    *,
    key: str | None = None,
    max_grad_norm: float | None = None,
    loss_key: str | None = None,
) -> list[Finding]:
    """Lists what looks wrong with a run, as far as its log can tell.

    Args:
      run: from `load`. The findings of vmapped runs have the run in their title.
      key, loss_key: the keys of the gradient norm and the loss, if names do not tell.
      max_grad_norm: the cap, for a log that does not hold it.
    """
    return [
        dataclasses.replace(finding, title=f"{label}: {finding.title}")
        if label
        else finding
        for label, member in members(run).items()
        for finding in findings_of(
            Signals(member, key=key, max_grad_norm=max_grad_norm, loss_key=loss_key)
        )
    ]
