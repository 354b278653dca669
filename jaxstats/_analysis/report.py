"""One self-contained HTML page about a run."""

import base64
import html
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxstats._analysis import figures
from jaxstats._analysis.audit import Audit, audit
from jaxstats._analysis.diagnose import findings_of, unchecked
from jaxstats._analysis.diagnosis import verdict_of
from jaxstats._analysis.run import Run
from jaxstats._analysis.signals import Signals
from jaxstats._core.display import html_table, printable
from jaxstats._host.extras import import_extra

_SHOWN = 200
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222;
  max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ddd; margin-top: 2rem }
img { max-width: 100% } ul { padding-left: 1.2rem } summary { cursor: pointer }
table { border-collapse: collapse; margin: .7rem 0; font-size: 13px;
  font-variant-numeric: tabular-nums }
td, th { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #eee }
td:first-child, th:first-child { text-align: left; overflow-wrap: anywhere }
.findings p { border-left: 4px solid #e08a1e; background: #fdf6ec;
  padding: .5rem .8rem }
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def _items(lines: Sequence[str]) -> str:
    return (
        "<ul>" + "".join(f"<li>{_text(line)}</li>" for line in lines) + "</ul>"
        if lines
        else ""
    )


def _figure(
    title: str, source: Any, panels: Sequence[tuple[Callable[[Any, Any], None], float]]
) -> str:
    heights = [height for _, height in panels]
    figure = import_extra("matplotlib.figure", "plot").Figure(
        (9.6, sum(heights) + 0.5), layout="constrained"
    )
    axes = figure.subplots(
        len(panels), sharex=True, squeeze=False, height_ratios=heights
    )[:, 0]
    for (draw, _), ax in zip(panels, axes, strict=True):
        draw(source, ax)
    axes[-1].set_xlabel("Step")
    figure.savefig(
        png := io.BytesIO(), format="png", dpi=130, metadata={"Software": None}
    )
    data = base64.b64encode(png.getvalue()).decode()
    return f'<h3>{title}</h3><img alt="{title}" src="data:image/png;base64,{data}">'


def _figures(s: Signals) -> Iterator[str]:
    if panels := figures.overview_panels(s):
        yield _figure("Overview", s, panels)
    if s.layers() and len(s.steps):
        yield _figure("Layers", s, [(figures.heatmap, figures.heatmap_height(s))])
    if s.own_key("guard/update_norm") and s.own_key("guard/param_norm"):
        yield _figure("Update-to-parameter ratio", s, [(figures.update_ratio, 2.0)])
    if figures.timing_prefix(s.run) is not None:
        yield _figure("Throughput", s.run, [(figures.throughput, 2.0)])


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{_text(summary)}</summary>{content}</details>"


def _incidents(s: Signals) -> str:
    parts = [_folded(x.summary, x._html_details()) for x in s.run.incidents]
    for name, steps in figures.bad_steps(s).items():
        if name not in ("overflow", "spike"):
            shown = ", ".join(f"step {step}" for step in steps[:_SHOWN]) + ", ..." * (
                len(steps) > _SHOWN
            )
            parts.append(
                _folded(
                    f"{name}: {len(steps)} in all, first on step {steps[0]}",
                    f"<p>{shown}</p>",
                )
            )
    return "".join(parts)


def _section(label: str, s: Signals) -> Iterator[str]:
    checked: Audit | None = audit(s) if s.key else None
    findings = checked.findings if checked else findings_of(s)
    yield f"<h1>{_text(label)}</h1>" if label else ""
    found = "".join(finding._repr_html_() for finding in findings)
    yield f"<h2>Findings</h2><p><b>{_text(verdict_of(findings, [s]))}</b></p>"
    yield f'<div class="findings">{found}</div>'
    if missing := list(unchecked(s)):
        yield f"<p>Not checked:</p>{_items(missing)}"
    if checked:
        yield f"<h2>Incidents</h2>{_incidents(s) or '<p>None.</p>'}"
        yield f"<h2>Spikes</h2>{_items(checked.spike_lines(_SHOWN)) or '<p>None.</p>'}"
    yield "<h2>Figures</h2>" + "".join(_figures(s))
    yield "<h2>Summary</h2>"
    if checked:
        yield _items(checked.preamble()) + html_table(*checked.report_table())
    else:
        yield _items(
            [
                *s.run.notes,
                "The log has no gradient norm under a usual name; --key names one.",
            ]
        )
    yield _folded("All logged values", html_table(*s.run._summary()))


def page(run: Run, signals: dict[str, Signals]) -> str:
    body = "\n".join(
        part for label, s in signals.items() for part in _section(label, s)
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src "
        f"'unsafe-inline'\"><title>{_text(run.source)}</title>"
        f"<style>{_STYLE}</style></head>\n"
        f"<body><h1>{_text(run._title())}</h1>\n{body}\n</body></html>\n"
    )
