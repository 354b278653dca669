"""A call of the user's function, as a program from arrays to arrays."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import DictKey, KeyPath, SequenceKey

from jaxstats._core.leaves import is_measured, is_variable
from jaxstats._core.program import Program, own_copy
from jaxstats._core.snapshot import TrainingSnapshot
from jaxstats._optim.counters import Counters
from jaxstats._optim.placement import find_all
from jaxstats._optim.recorder import RecorderState
from jaxstats._optim.state import GuardState, Outcome, TrackState, is_non_finite
from jaxstats._optim.telemetry import Telemetry, read_telemetry

Inputs = tuple[Sequence[object], Mapping[str, object]]
_RECORDS = (
    Telemetry,
    RecorderState,
    TrainingSnapshot,
    GuardState,
    TrackState,
    optax.ApplyIfFiniteState,
)


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "biu" or is_measured(leaf)
    return isinstance(leaf, (jax.Array, jax.Ref)) or (
        isinstance(leaf, float) and np.isnan(leaf)
    )


def _named_leaves(name: str, tree: object) -> Iterator[tuple[str, object]]:
    """Our records may well hold the NaNs of earlier steps, so they are left out."""
    for path, node in jax.tree.leaves_with_path(
        tree, is_leaf=lambda x: isinstance(x, _RECORDS)
    ):
        own = name + jax.tree_util.keystr(path)
        if isinstance(node, optax.ApplyIfFiniteState):  # It hides what it skips, too.
            yield "what apply_if_finite skips", jnp.where(node.last_finite, 0, jnp.nan)
        if isinstance(node, (GuardState, TrackState, optax.ApplyIfFiniteState)):
            yield from _named_leaves(f"{own}.inner_state", node.inner_state)
        elif is_measured(node) and not isinstance(node, jax.Ref):
            yield own, node


def _loss_in(result: object) -> jax.Array | None:
    """A single real number, alone or before an auxiliary result."""
    loss = result[0] if type(result) is tuple and len(result) == 2 else result
    if (
        not is_measured(loss)
        or jnp.iscomplexobj(loss)
        or math.prod(getattr(loss, "shape", ())) != 1
    ):
        return None
    return jnp.asarray(loss).reshape(())


def _has_skipped(tree: object) -> jax.Array:
    """Whether a guard or a record in the tree tells of a non-finite step."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Telemetry))
    outcomes = [x.outcome for x in nodes if isinstance(x, Telemetry)]
    outcomes += [Counters.read(x.stored).outcome for x in find_all(tree)]
    flags = [(is_non_finite(x) | (x == Outcome.OVERFLOW.value)).any() for x in outcomes]
    return jnp.array(flags, bool).any()


def _has_only_applied(tree: object, earlier_skips: Sequence[jax.Array]) -> jax.Array:
    """Whether the guards in the tree are known to have met nothing bad in this call."""
    guards = [x for x in find_all(tree) if x.is_guard][: len(earlier_skips)]
    is_known = jnp.array(len(guards) == len(earlier_skips) > 0)
    for guard, before in zip(guards, earlier_skips, strict=False):
        record = read_telemetry(guard.stored)
        is_known &= record.skipped_steps.sum() == before.sum()
        is_known &= jnp.all(
            True if record.window_is_clean is None else record.window_is_clean
        )
    return is_known


def _first_argument(inputs: Inputs) -> KeyPath[Any]:
    args, kwargs = inputs
    if args or not kwargs:
        return SequenceKey(0), SequenceKey(0)
    return SequenceKey(1), DictKey(next(iter(kwargs)))


class Outcomes(NamedTuple):
    """What became of a run of the program."""

    is_bad: list[bool]  # For each result.
    has_skipped: bool
    has_only_applied: bool


class Call:
    """The function gets copies of all containers, so it can change none of them.

    Attributes:
      arrays, paths: the arrays among the arguments. All other leaves stay as they are.
      results: the name of each float that it returns or changes in place. The program
        gives these, and then the two flags of `Outcomes`.
      returns_loss: whether the function returns a single float, or a pair with one
        first.
      lacks_callbacks: whether the results of a callback are missing from the program.
    """

    def __init__(
        self, fn: Callable[..., object], inputs: Inputs, gradient: bool = False
    ) -> None:
        self._fn, self._gradient = fn, gradient
        # An NNX variable may stand in several places, and must stay one.
        nodes, self._structure = jax.tree.flatten_with_path(inputs, is_leaf=is_variable)
        self._order = [
            id(node) if is_variable(node) else ~i for i, (_, node) in enumerate(nodes)
        ]
        distinct = dict(reversed(list(zip(self._order, nodes, strict=True))))
        self._nodes = {key: distinct[key] for key in self._order}
        leaves = [
            ((*path, *rest), leaf)
            for path, node in self._nodes.values()
            for rest, leaf in jax.tree.leaves_with_path(node)
        ]
        self._leaves = [leaf for _, leaf in leaves]
        first = _first_argument(inputs)
        in_first = [
            i
            for i, (path, x) in enumerate(leaves)
            if path[:2] == first and is_measured(x)
        ]
        # Beside arrays, Python's floats are settings.
        self._varied = [i for i in in_first if _is_array(self._leaves[i])] or in_first
        self._traced = [
            i
            for i, x in enumerate(self._leaves)
            if _is_array(x) or (gradient and i in self._varied)
        ]
        self._paths = [self._name(path) for path, _ in leaves]
        self.arrays = [self._leaves[i] for i in self._traced]
        self.paths = [self._paths[i] for i in self._traced]
        for path, x in zip(self.paths, self.arrays, strict=True):
            if isinstance(x, jax.Array) and x.is_deleted():
                raise ValueError(
                    f"{path} has been donated. Pass a copy from before the step or, if "
                    "a guard skipped it, the state that it returned."
                )

        self.results: list[str] = []
        self.returns_loss = False
        traced = Program.trace(self._run, *self.arrays)
        self.lacks_callbacks = any(
            x.name == "io_callback" and x.outputs for x in traced.walk()
        )
        self.program = traced.without_callbacks()

    @property
    def is_loss(self) -> bool:
        """A function that takes gradients itself, and returns a pair, is a step."""
        is_step = len(self.results) > 1 and any(
            "transpose(" in x.scope for x in self.program.walk()
        )
        return self.returns_loss and not is_step

    def start_compiling(self) -> Callable[[], Outcomes]:
        """Compiles in the background. The result runs the program as a whole."""
        arrays = list(map(own_copy, self.arrays))
        lowered = jax.jit(self.program.as_function()).lower(*arrays)
        pool = ThreadPoolExecutor(1)
        compiled: Future[jax.stages.Compiled] = pool.submit(lowered.compile)
        pool.shutdown(wait=False)

        def run() -> Outcomes:
            with jax.debug_nans(False), jax.debug_infs(False):
                *results, has_skipped, has_only_applied = compiled.result()(*arrays)
            is_bad = [not np.isfinite(x).all() for x in jax.device_get(results)]
            return Outcomes(is_bad, bool(has_skipped), bool(has_only_applied))

        return run

    def _name(self, path: KeyPath[Any]) -> str:
        kind, argument, *rest = path
        if kind.idx == 1:
            return argument.key + jax.tree_util.keystr(tuple(rest))
        try:
            parameters = inspect.signature(self._fn).parameters.values()
        except (TypeError, ValueError):
            parameters = ()  # type: ignore[assignment]
        names = [
            x.name
            for x in itertools.takewhile(
                lambda x: x.kind < x.VAR_POSITIONAL, parameters
            )
        ]
        name = (
            names[argument.idx]
            if argument.idx < len(names)
            else f"args[{argument.idx}]"
        )
        return name + jax.tree_util.keystr(tuple(rest))

    def _inputs(self, replaced: Mapping[int, object]) -> Inputs:
        leaves = (replaced.get(i, x) for i, x in enumerate(self._leaves))
        nodes = {
            key: jax.tree.map(lambda _: next(leaves), node)
            for key, (_, node) in self._nodes.items()
        }
        return jax.tree.unflatten(self._structure, [nodes[key] for key in self._order])

    def _run(self, *arrays: jax.Array) -> list[jax.Array]:
        traced = dict(zip(self._traced, arrays, strict=True))
        if self._gradient:
            return self._run_backward(traced)
        args, kwargs = inputs = self._inputs(traced)
        skips = [
            Counters.read(x.stored).skipped_steps
            for x in find_all(inputs)
            if x.is_guard
        ]
        given = {id(x) for x in jax.tree.leaves(inputs)}
        result = self._fn(*args, **kwargs)
        self.returns_loss = _loss_in(result) is not None
        named = dict(_named_leaves("result", result))
        named |= {
            path: x
            for path, x in _named_leaves("arguments", args)
            if id(x) not in given
        }
        named |= {
            path: x
            for path, x in _named_leaves("keywords", kwargs)
            if id(x) not in given
        }
        self.results = list(named)
        changed = [
            x
            for x in (*args, *kwargs.values())
            if not given >= set(map(id, jax.tree.leaves(x)))
        ]
        flags = (
            _has_skipped((result, changed)),
            _has_only_applied((result, changed), skips),
        )
        return [*map(jnp.asarray, named.values()), *flags]

    def _run_backward(self, traced: dict[int, jax.Array]) -> list[jax.Array]:
        def loss(varied: dict[int, jax.Array]) -> object:
            args, kwargs = self._inputs(traced | varied)
            return _loss_in(self._fn(*args, **kwargs))

        if not self._varied:
            raise ValueError("The first argument holds no floats.")
        grads = jax.grad(loss)({i: traced[i] for i in self._varied})
        self.results = [f"the gradient for {self._paths[i]}" for i in grads]
        return [*grads.values(), jnp.array(False), jnp.array(False)]
