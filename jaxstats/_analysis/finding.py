"""One thing that looks wrong with a run, and what the rules share in wording it."""

import dataclasses
import html
from collections.abc import Iterator, Sequence

import numpy as np

from jaxstats._core.display import printable

ENOUGH = 30  # Logged steps, before a trend counts.
_NAMED = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Finding:
    """One thing that looks wrong.

    Attributes:
      kind: a stable id, such as "dead_layer".
      title, evidence, advice: sentences for the reader.
      steps: the first and the last step concerned.
      serious: whether it spoils the run.
      layers: the names of all the layers concerned, the worst first.
    """

    kind: str
    title: str
    steps: tuple[int, int]
    evidence: str
    advice: str
    serious: bool = False
    layers: tuple[str, ...] = ()

    def _lines(self) -> list[str]:
        first, last = self.steps
        where = f"step {first}" if first == last else f"steps {first} to {last}"
        title = f"{'Serious: ' * self.serious}{self.title} ({where})"
        return list(map(printable, (title, self.evidence, f"Try: {self.advice}")))

    def __repr__(self) -> str:
        return "\n  ".join(self._lines())

    def _repr_html_(self) -> str:
        return "<p><b>{}</b><br>{}<br>{}</p>".format(*map(html.escape, self._lines()))


Findings = Iterator[Finding]


def span(steps: np.ndarray) -> tuple[int, int]:
    return int(steps[0]), int(steps[-1])


def some_of(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + rest


def number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}"
