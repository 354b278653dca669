"""Reading a run directory, in the format of docs/run-logs.md."""

import math
import pathlib
from typing import Any

import numpy as np

from jaxstats._analysis.json_logs import read_json_lines
from jaxstats._analysis.run import Column, Run
from jaxstats._host.rows import STEP
from jaxstats._host.store import MANIFEST, read_manifest, segments
from jaxstats._optim.incident import Incident, Level, Moment
from jaxstats._optim.state import Outcome
from jaxstats.metrics._definition import MetricDefinition, NumericAttributes

_Series = tuple[np.ndarray, np.ndarray]


def _by_step(columns: dict[str, Column], key: str, axes: dict[str, int], dtype: Any) -> _Series:
    """The distinct steps of a key, and its values of shape (steps, *axes). A later line wins."""
    places, values, _ = columns[key]
    steps = columns[STEP].values[np.searchsorted(columns[STEP].rows, places)]
    if not axes and np.all(np.diff(steps) > 0):
        return steps, values.astype(dtype)
    distinct, position = np.unique(steps, return_inverse=True)
    grid = np.zeros((len(distinct), *axes.values()), dtype)
    filled = np.zeros(grid.shape, bool)
    indexed = np.isin(places, columns[next(iter(axes))].rows) if axes and axes.keys() <= columns.keys() else False
    for own in filter(np.any, (np.logical_not(indexed), indexed)):  # A line without axes holds for all runs.
        own = np.broadcast_to(own, places.shape)
        indices = [
            columns[a].values[np.searchsorted(columns[a].rows, places[own])] for a in axes if np.any(own & indexed)
        ]
        where = (position[own], *indices)
        grid[where], filled[where] = values[own].reshape(-1, *[1] * (len(axes) - len(indices))), True
    whole = filled.reshape(len(distinct), -1).all(1)  # A kill may come between the lines of one step.
    return distinct[whole], grid[whole]


def _read_segment(path: pathlib.Path, notes: list[str]) -> dict[str, Column]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        table = read_json_lines(str(path), file)
    columns = table.columns()
    notes += [f"{path.name}: {note}" for note in table.notes]
    for column in columns.values():
        if column.fault:
            raise ValueError(column.fault)
    for rows in {id(column.rows): column.rows for column in columns.values()}.values():
        if len(lacking := rows[~np.isin(rows, columns[STEP].rows)] if STEP in columns else rows):
            raise ValueError(f"{table.at(lacking[0])}: the record has no step. Mend or remove that line.")
    return columns


def _incident(saved: dict[str, Any]) -> Incident:
    layers, probes = (tuple(Level(n, float(a), float(b)) for n, a, b in saved[key]) for key in ("layers", "probes"))
    before = tuple(Moment(step, float(loss), float(norm), scale) for step, loss, norm, scale in saved["before"])
    figures = float(saved["loss"]), float(saved["norm"])
    return Incident(saved["step"], Outcome(saved["outcome"]), saved["batch_id"], *figures, before, layers, probes)


def _definition(key: str, saved: dict[str, Any] | None) -> MetricDefinition:
    if saved is None:
        return MetricDefinition(key, key)
    attributes = saved["attributes"] and NumericAttributes(**saved["attributes"])
    return MetricDefinition(key, saved["name"], saved["description"], attributes)


def read_run_directory(directory: pathlib.Path) -> Run:
    manifest, notes = read_manifest(directory), list[str]()
    parts: dict[str, list[_Series]] = {}
    ends: dict[int, float] = {}
    end = math.inf
    for number, path in reversed(segments(directory).items()):
        columns, ends[number] = _read_segment(path, notes), end
        manifest = read_manifest(directory)  # A live run may have added keys meanwhile.
        if columns and (hidden := len(np.unique(columns[STEP].values[columns[STEP].values >= end]))):
            notes.append(f"{path.name}: a later start at step {end} supersedes {hidden} of its steps.")
        for key in [key for key in columns if key != STEP and key not in manifest["axes"]]:
            steps, values = _by_step(columns, key, manifest["axes"], manifest["dtypes"].get(key, "float64"))
            del columns[key]
            if kept := np.searchsorted(steps, end):
                parts.setdefault(key, []).insert(0, (steps[:kept], values[:kept]))
        end = min(end, columns[STEP].values[0]) if columns else end

    all_steps = np.zeros(0, np.int64)
    for steps, _ in (series for found in parts.values() for series in found):
        all_steps = all_steps if np.array_equal(steps, all_steps) else np.union1d(all_steps, steps)
    every_row, merged = np.arange(len(all_steps)), {}
    for key in list(parts):
        steps, values = map(np.concatenate, zip(*parts.pop(key), strict=True))
        merged[key] = Column(every_row if len(steps) == len(all_steps) else np.searchsorted(all_steps, steps), values)
    try:
        definitions = {key: _definition(key, manifest["definitions"].get(key)) for key in merged}
        incidents = [
            _incident(x) for x in manifest["incidents"].values() if x["step"] < ends.get(x["segment"], math.inf)
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{directory / MANIFEST}: an entry is damaged ({error!r}). Mend or remove it.") from None
    incidents.sort(key=lambda incident: incident.step)
    return Run(str(directory), all_steps, merged, definitions, manifest["axes"], tuple(incidents), tuple(notes))
