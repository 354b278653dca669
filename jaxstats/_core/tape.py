"""A traced function as a flat list of operations, to be run again with changes.

Everything that touches a jaxpr is here, and uses only `jax.extend`.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import chex
import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, primitives

from jaxstats._core.checks import is_traced

Result = TypeVar("Result")
Slot = int  # The number of a value in a tape.
Values = dict[Slot, chex.Numeric]

_ELEMENTWISE = {
    *(
        "add",
        "add_any",
        "sub",
        "mul",
        "div",
        "neg",
        "abs",
        "sign",
        "max",
        "min",
        "clamp",
    ),
    *("square", "sqrt", "rsqrt", "pow", "integer_pow", "exp", "expm1", "log", "log1p"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite", "select_n"),
    *("convert_element_type", "real", "imag", "conj", "copy", "stop_gradient"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("pvary", "reshard", "sharding_constraint"),
}


def _is_elementwise(equation: JaxprEqn) -> bool:
    if equation.primitive is primitives.jit_p:
        return all(map(_is_elementwise, equation.params["jaxpr"].eqns))
    return equation.primitive.name in _ELEMENTWISE


def _is_opened(equation: JaxprEqn) -> bool:
    """Whether this is a `jit` with several results, and no settings to lose."""
    if equation.primitive is not primitives.jit_p or len(equation.outvars) < 2:
        return False
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings)


class Operation(NamedTuple):
    equation: JaxprEqn
    scope: source_info_util.NameStack
    inputs: list[Slot]
    outputs: list[Slot]

    @property
    def is_elementwise(self) -> bool:
        """Whether XLA fuses it into its neighbours, so that it is cheap to repeat."""
        return _is_elementwise(self.equation)

    def run(self, values: Values) -> Values:
        """Gives the outputs, under the source line and the scope that it first had."""
        primitive = self.equation.primitive
        operands = [values[slot] for slot in self.inputs]
        scope = source_info_util.current_name_stack() + self.scope
        traceback = self.equation.source_info.traceback
        with (
            source_info_util.user_context(traceback, name_stack=scope),
            self.equation.ctx.manager,
        ):
            found = primitive.bind(
                *operands, **primitive.get_bind_params(self.equation.params)
            )
        results = found if primitive.multiple_results else [found]
        return dict(zip(self.outputs, results, strict=True))


class Tape(Generic[Result]):
    """Traces a function of no arguments. What it closes over are its `constants`.

    Attributes:
      constants: the values that no operation makes.
      operations: in the order in which they run.
      slots: the function's result, with a slot in place of each leaf.
    """

    def __init__(self, fn: Callable[[], Result]) -> None:
        self.constants: Values = {}
        self.operations: list[Operation] = []
        self._new_slots = itertools.count()
        results: list[Result] = []

        def traced_leaves() -> list[jax.Array]:
            results.append(fn())
            return list(filter(is_traced, jax.tree.leaves(results)))

        program = jax.make_jaxpr(traced_leaves)()
        traced = iter(self._add(program, [], source_info_util.new_name_stack()))
        self.slots: Result = jax.tree.map(
            lambda leaf: next(traced) if is_traced(leaf) else self._constant(leaf),
            results[0],
        )

    def result(self, values: Values) -> Result:
        return jax.tree.map(values.__getitem__, self.slots)

    def _constant(self, value: chex.Numeric) -> Slot:
        slot = next(self._new_slots)
        self.constants[slot] = value
        return slot

    def _add(
        self,
        program: ClosedJaxpr,
        inputs: Sequence[Slot],
        scope: source_info_util.NameStack,
    ) -> list[Slot]:
        slots = dict(zip(program.invars, inputs, strict=True))
        slots.update(
            zip(program.constvars, map(self._constant, program.consts), strict=True)
        )

        def read(atoms: Iterable[Var | Literal]) -> list[Slot]:
            return [
                self._constant(x.val) if isinstance(x, Literal) else slots[x]
                for x in atoms
            ]

        for equation in program.eqns:
            operands = read(equation.invars)
            own_scope = scope + equation.source_info.name_stack
            if _is_opened(equation):
                own_scope = own_scope.extend(equation.params["name"])
                outputs = self._add(equation.params["jaxpr"], operands, own_scope)
            else:
                outputs = [next(self._new_slots) for _ in equation.outvars]
                self.operations.append(
                    Operation(equation, own_scope, operands, outputs)
                )
            slots.update(zip(equation.outvars, outputs, strict=True))
        return read(program.outvars)
