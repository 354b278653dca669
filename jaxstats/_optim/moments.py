"""Finding each parameter's arrays in the state of any optax optimizer."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxstats._core.leaves import is_measured, map_measured, zeros_like

# The names that optax gives to a moving mean or a sum of the gradient's squares.
_SECOND_MOMENTS = {"nu", "nu_max", "sum_of_squares"}
Step = Callable[
    [optax.Updates, optax.OptState, optax.Params], tuple[optax.Updates, optax.OptState]
]


class Owned(NamedTuple):
    """The places among the state's leaves of what belongs to one parameter."""

    arrays: list[int]
    second_moments: list[int]


def owned_by(params: optax.Params, state: optax.OptState) -> list[Owned]:
    """For each float parameter, the arrays whose paths end in its path."""
    leaves = [
        (path, x) for path, x in jax.tree.leaves_with_path(params) if is_measured(x)
    ]
    numbers = {path: i for i, (path, _) in enumerate(leaves)}
    found = [Owned([], []) for _ in leaves]
    for place, (path, x) in enumerate(jax.tree.leaves_with_path(state)):
        start = next((n for n in range(len(path) + 1) if path[n:] in numbers), None)
        if start is None or not is_measured(x):
            continue
        owner = numbers[path[start:]]
        is_alike = jnp.shape(x) == jnp.shape(leaves[owner][1])
        if is_alike or path[start:]:  # A lone array has no path to be known by.
            found[owner].arrays.append(place)
        if (
            is_alike
            and start
            and getattr(path[start - 1], "name", None) in _SECOND_MOMENTS
        ):
            found[owner].second_moments.append(place)
    return found


def responses(
    step: Step,
    grads: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    owned: list[Owned],
) -> list[optax.Updates]:
    """The updates for a faint gradient, with the second moment as it is and times 4.

    With no momentum and no parameters to decay, an update is in proportion to
    1 / (sqrt(moment) + eps). So the second is half of the first unless eps matters.
    """
    leaves, structure = jax.tree.flatten(state)
    moments = {place for x in owned for place in x.second_moments}
    others = {place for x in owned for place in x.arrays} - moments
    owners = iter(owned)

    def faint_like(gradient: jax.Array) -> jax.Array:
        places = next(owners).second_moments
        usual = jnp.sqrt(leaves[places[0]]) if places else zeros_like(gradient)
        return jnp.where(jnp.isfinite(usual), usual / 64, 0).astype(gradient.dtype)

    faint = map_measured(faint_like, grads)

    def response(factor: int) -> optax.Updates:
        probe = [
            x * factor if i in moments else zeros_like(x) if i in others else x
            for i, x in enumerate(leaves)
        ]
        return step(
            faint,
            jax.tree.unflatten(structure, probe),
            map_measured(zeros_like, params),
        )[0]

    return [response(1), response(4)]
