"""Finding guards and trackers in an optimizer state, and judging where they stand."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax

from jaxstats._core.leaves import unbox
from jaxstats._optim.state import GuardState, Parts, TrackState

_SEES_A_PART = "inside optax.masked or optax.partition, so the other gradients would stay scaled"
_WRAPPERS = {
    optax.MultiStepsState: "inside optax.MultiSteps, which keeps a NaN for good (use accumulate=k)",
    optax.MaskedState: _SEES_A_PART,
    optax.ApplyIfFiniteState: "inside optax.apply_if_finite, which hides overflows from it",
    GuardState: "inside another guard, which would measure scaled gradients",
}
_LINE_SEARCHES = (optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState)


class Found(NamedTuple):
    name: str
    parts: Parts
    is_guard: bool
    misplaced: str  # Why a scaler could not work here, if it could not.


def _nodes(node: Any, misplaced: str = "") -> Iterator[tuple[Any, str]]:
    yield node, misplaced
    is_chain = type(node) in (tuple, OrderedDict)
    for i, child in enumerate(jax.tree.leaves(node, is_leaf=lambda x: x is not node)):
        if child is not node and not isinstance(child, jax.Array):
            late = "after another link of a chain, which would see scaled gradients" if is_chain and i else ""
            yield from _nodes(child, misplaced or _WRAPPERS.get(type(node), late))


def find_all(opt_state: Any) -> list[Found]:
    return [
        Found(name, unbox(parts), isinstance(node, GuardState), misplaced)
        for node, misplaced in _nodes(opt_state)
        if isinstance(node, (GuardState, TrackState))
        for name, parts in node.monitors.items()
    ]


def nothing_found(what: str, opt_state: Any) -> ValueError:
    if callable(getattr(opt_state, "init", None)):
        return ValueError("Got the transformation itself. Pass its state, from tx.init(params) or tx.update(...).")
    return ValueError(
        f"Found no {what} in this {type(opt_state).__name__}. "
        "Pass the state of an optimizer that is wrapped in jaxstats.guard(...)."
    )


def find_guards(opt_state: Any) -> list[Found]:
    guards = [found for found in find_all(opt_state) if found.is_guard]
    if not guards:
        raise nothing_found("guard", opt_state)
    return guards


def check_inner(inner_state: Any, has_scaler: bool) -> None:
    """Refuses an optimizer that cannot work inside a guard."""
    if any("scaler" in found.parts for found in find_all(inner_state)):
        raise ValueError("A guard with a scaler stands inside another guard. Give the scaler to the outer one.")
    if has_scaler and any(isinstance(node, _LINE_SEARCHES) for node, _ in _nodes(inner_state)):
        raise ValueError("A line search takes gradients of its own, which a scaler cannot check. Use scaler=None.")
