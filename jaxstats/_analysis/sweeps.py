"""The settings of runs, and the values that the members of a sweep stand for."""

import json
import re
from collections.abc import Iterator

import numpy as np

from jaxstats._analysis.keys import rank, users_keys
from jaxstats._analysis.run import Run, members
from jaxstats._host.manifest import Json

Settings = dict[str, str]
_Values = dict[str, list[Json]]  # For some names, the value at each index of an axis.


def _flattened(config: Json, name: str = "") -> Iterator[tuple[str, Json]]:
    if isinstance(config, dict) and config:
        for key, value in config.items():
            yield from _flattened(value, f"{name}.{key}" if name else key)
    elif name or config:
        yield name or "config", config


def _spelled(value: Json, digits: int = 12) -> str:
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _told_apart(values: list[Json]) -> list[str]:
    """With few digits, as long as those that differ still do."""
    spellings = [[_spelled(x, digits) for x in values] for digits in (4, 7, 12)]
    return max(spellings, key=lambda spelled: len(set(spelled)))


def _stem(name: str) -> str:
    """The same for "lr_i", "lrs" and "optimizer.lr"."""
    last = re.split(r"[./]", name.lower())[-1]
    return re.sub(r"(_(i|idx|index|values)|s)$", "", last)


def _is_named_after(name: str, axis: str) -> bool:
    stems = _stem(name), _stem(axis)
    are_rates = all(x == "rate" or rank(x, "rate") for x in stems)
    return stems[0] == stems[1] or are_rates


def _configured(run: Run, axis: str) -> _Values:
    return {
        name: values
        for name, values in _flattened(run.config)
        if isinstance(values, list)
        and len(values) == run.axes[axis]
        and _is_named_after(name, axis)
    }


def _logged(run: Run, axis: str) -> _Values:
    """The keys that change along this axis alone, and not from step to step."""
    place, found = 1 + list(run.axes).index(axis), {}
    caps = [key for key in run if key.endswith("guard/max_grad_norm")]
    for key in users_keys(run) + caps:
        values = np.moveaxis(run[key], place, 0).reshape(run.axes[axis], -1)
        first, is_named = values[:, 0], _is_named_after(key, axis)
        is_setting = (len(run[key]) > 1 or rank(key, "rate")) and "loss" not in key
        is_fixed = (values == first[:, None]).all()
        if is_fixed and (is_named or (is_setting and len(set(first)) > 1)):
            found[key.removeprefix("guard/")] = first.tolist()
    return found


def _values(run: Run, axis: str) -> dict[str, list[str]]:
    """With the index too, if the values do not tell the members apart."""
    found, size = _configured(run, axis) or _logged(run, axis), run.axes[axis]
    values = {name: _told_apart(x) for name, x in found.items()}
    if len(set(zip(*values.values(), strict=True))) == size:
        return values
    return values | {
        f"{axis}#" if axis in values else axis: list(map(str, range(size)))
    }


def named_members(run: Run) -> dict[str, tuple[Run, Settings]]:
    """Each vmapped run and its settings, under a label like "lr=0.01, seed=0"."""
    found, axes = {}, [_values(run, axis) for axis in run.axes]
    shared = settings_of(run)
    indices = np.ndindex(*run.axes.values())
    for index, member in zip(indices, members(run).values(), strict=True):
        own = {
            name: values[i]
            for i, axis in zip(index, axes, strict=True)
            for name, values in axis.items()
        }
        label = ", ".join(f"{name}={value}" for name, value in own.items())
        found[label] = member, shared | own
    return found


def settings_of(run: Run) -> Settings:
    return {name: _spelled(value) for name, value in _flattened(run.config)}
