"""Running the wrapped optimizer so that a skipped step leaves no trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Literal

from jaxstats._core.checks import is_traced, require
from jaxstats._core.leaves import select


def with_extra_args(name: str, tx: Any) -> optax.GradientTransformationExtraArgs:
    """Like optax's `with_extra_args_support`, which would hide the arguments from a MultiSteps."""
    ok = callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))
    require(ok, name, tx, "an optax transformation", "Call the function that makes it, as in optax.adam(1e-3).")
    if isinstance(getattr(tx.update, "__self__", None), optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def _zeros_like(x: Any) -> Any:
    return x if getattr(x, "dtype", jax.dtypes.float0) == jax.dtypes.float0 else jnp.zeros_like(x)


def keep_if(ok: jax.Array, updates: Any, new_state: Any, old_state: Any) -> tuple[Any, Any]:
    """The updates and the new state if `ok`; else zeros and the old state."""
    return select(ok, updates, jax.tree.map(_zeros_like, updates)), select(ok, new_state, old_state)


def step_if(ok: jax.Array, step: Callable[[], tuple[Any, Any]], old_state: Any) -> tuple[Any, Any]:
    """Equals `keep_if(ok, *step(), old_state)`, at the speed of `step()` alone.

    Selecting afterwards makes XLA copy the whole old state, because the updates still need the
    unselected moments, and a `cond` writes out the updates and stops all fusion. So `step` is
    traced and replayed with each new state array selected *where it is defined*: the updates
    then read the selected array, and the old one can be overwritten in place.
    """
    if not is_traced(ok):
        return keep_if(ok, *step(), old_state)

    outputs: list[Any] = []
    structure: Any = None

    def traced_outputs() -> list[Any]:
        nonlocal outputs, structure
        outputs, structure = jax.tree.flatten(step())
        return [x for x in outputs if is_traced(x)]

    closed = jax.make_jaxpr(traced_outputs)()
    variables = dict(zip((i for i, x in enumerate(outputs) if is_traced(x)), closed.jaxpr.outvars, strict=True))
    olds = structure.children()[1].flatten_up_to(old_state)
    first = len(outputs) - len(olds)
    places = {var: i for i, var in variables.items() if i >= first and not isinstance(var, Literal)}
    values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    selected = set()

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in closed.jaxpr.eqns:
        with eqn.ctx.manager:
            results = eqn.primitive.bind(*map(read, eqn.invars), **eqn.primitive.get_bind_params(eqn.params))
        for var, result in zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True):
            values[var] = result
            if var in places and jax.typeof(kept := select(ok, result, olds[places[var] - first])) == var.aval:
                values[var] = kept
                selected.add(places[var])

    leaves = [read(variables[i]) if i in variables else x for i, x in enumerate(outputs)]
    leaves[first:] = [
        x if i in selected else select(ok, x, olds[i - first]) for i, x in enumerate(leaves) if i >= first
    ]
    updates, state = structure.unflatten(leaves)
    return keep_if(ok, updates, (), ())[0], state
