"""Keeping the norms of the updates and of the parameters."""

import dataclasses
from typing import ClassVar

import jax

from jaxstats._core.axes import AxisName
from jaxstats._core.quantity import Catalog, Quantity
from jaxstats._core.tally import norm_of
from jaxstats._optim.part import Scalar, latest
from jaxstats._optim.step import Step


class UpdateNorm(Scalar):
    """The guard measures it before it applies a step, to skip one that is not finite."""

    key = "update_norm"
    logged: ClassVar[Catalog] = {"guard": {key: Quantity("Update norm", "L2 norm of the optimizer's updates")}}

    def update(self, state: jax.Array, step: Step) -> jax.Array:
        assert step.update_norm is not None
        return latest(step, step.update_norm, state)


@dataclasses.dataclass(frozen=True)
class ParamNorm(Scalar):
    key = "param_norm"
    logged: ClassVar[Catalog] = {
        "guard": {key: Quantity("Parameter norm", "L2 norm of the parameters before the update")}
    }
    axis_name: AxisName

    def update(self, state: jax.Array, step: Step) -> jax.Array:
        if step.params is None:
            raise ValueError("watch includes 'params', so pass them: tx.update(grads, state, params).")
        return latest(step, norm_of(step.params, self.axis_name), state)
