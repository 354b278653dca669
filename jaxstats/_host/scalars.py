"""Records as flat dicts of named numbers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxstats._core.checks import is_traced, require
from jaxstats._core.count import Count
from jaxstats._core.gradients import GradientStats
from jaxstats._core.history import HistoryReport
from jaxstats._core.scaler import GradScalerStats
from jaxstats._core.snapshot import GpuTimingStats, TrainingSnapshot
from jaxstats._optim.telemetry import Telemetry
from jaxstats.metrics._catalog import CATALOG

Items = Iterator[tuple[str, Any]]
_GROUPS = {GradientStats: "grads", HistoryReport: "history", GradScalerStats: "scaler", GpuTimingStats: "device"}


def _group(prefix: str, group: str, record: Any) -> Items:
    for attribute in CATALOG[group]:
        if (value := getattr(record, attribute)) is not None:
            yield f"{prefix}{group}/{attribute}", value


def _layers(prefix: str, stats: GradientStats, names: Sequence[str] | None) -> Items:
    shape = np.shape(stats.global_norm)
    require(shape, "The shape of layers", shape, "(..., rows), as layer_stats gives")
    names = [str(i) for i in range(shape[-1])] if names is None else names
    hint = "Call layer_names with the options that made the rows."
    require(len(names) == shape[-1], "The length of layer_names", len(names), f"the number of rows, {shape[-1]}", hint)
    columns = {attribute: np.asarray(getattr(stats, attribute)) for attribute in CATALOG["grads"]}
    for i, name in enumerate(names):
        for attribute, column in columns.items():
            yield f"{prefix}{name}/{attribute}", column[..., i]


def _items(prefix: str, node: Any, names: Sequence[str] | None) -> Items:
    if isinstance(node, GradientStats) and f"/{prefix}".endswith("/layers/"):
        yield from _layers(prefix, node, names)
    elif type(node) in _GROUPS:
        yield from _group(prefix, _GROUPS[type(node)], node)
    elif isinstance(node, Telemetry):
        yield from _group(prefix, "guard", node)
        yield from _items(prefix, (node.gradients, node.history, node.scaler, {"layers": node.layers}), names)
    elif isinstance(node, TrainingSnapshot):
        yield from _group(prefix, "progress", node)
        yield from _group(prefix, "time", node)
        yield from _group(prefix, "device", node.gpu_timing_stats)
    elif isinstance(node, Mapping) or hasattr(node, "_asdict"):
        for key, child in (node if isinstance(node, Mapping) else node._asdict()).items():
            yield from _items(f"{prefix}{key}/", child, names)
    elif isinstance(node, (tuple, list)) and not (prefix and all(map(np.isscalar, node))):
        for child in node:
            yield from _items(prefix, child, names)
    elif node is not None:
        if not prefix:
            raise TypeError(f"Cannot name a bare {type(node).__name__}. Put it in a dict, as in {{'loss': loss}}.")
        yield prefix[:-1], node


def _array(key: str, value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.itemsize < 4 and jax.dtypes.issubdtype(array.dtype, np.floating):
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        kind = array.dtype if isinstance(value, (np.ndarray, Count)) else type(value).__name__
        raise TypeError(f"{key!r} must be a real number or an array of them, got {kind}.")
    return array


def flatten(record: Any, layer_names: Sequence[str] | None) -> dict[str, np.ndarray]:
    """Flattens a record whose arrays are already on the host."""
    flat = {}
    for key, value in _items("", record, layer_names):
        if key in flat:
            raise ValueError(f"Two values are named {key!r}. Tell them apart with a dict, as in {{'a': x, 'b': y}}.")
        flat[key] = _array(key, value)
    return flat


def scalars(record: Any, *, layer_names: Sequence[str] | None = None) -> dict[str, Any]:
    """Flattens a record, or dicts and tuples of records and numbers, to "group/name" keys.

    The values are Python numbers, or NumPy arrays for a stacked record. Dict keys become
    prefixes. Per-layer rows go under `layer_names`, or else under their numbers; the result
    of `layer_stats` counts as rows under the key "layers". This waits for the device.

    >>> from jaxstats import gradient_stats
    >>> scalars({"lr": 0.5, "critic": gradient_stats([3.0, 4.0])})
    {'critic/grads/global_norm': 5.0, ..., 'critic/grads/num_nan': 0, 'lr': 0.5}
    """
    if is_traced(record):
        raise TypeError("scalars runs on the host. Return the record from the jitted function and flatten it there.")
    if isinstance(record, GradientStats) and layer_names is not None:
        record = {"layers": record}
    return {key: x if x.ndim else x.item() for key, x in flatten(jax.device_get(record), layer_names).items()}
