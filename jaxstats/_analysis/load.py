"""Opening any log as a `Run`."""

import os
import pathlib

import numpy as np

from jaxstats._analysis.csv_logs import read_csv
from jaxstats._analysis.event_logs import read_event_files
from jaxstats._analysis.json_logs import read_json
from jaxstats._analysis.keys import candidates
from jaxstats._analysis.own_logs import read_run_directory
from jaxstats._analysis.run import Column, Run
from jaxstats._analysis.table import Table
from jaxstats._host.store import MANIFEST, segments
from jaxstats.metrics._catalog import define

MAX_BYTES = 2**30


def _read(path: pathlib.Path) -> Table:
    files = sorted(path.glob("*tfevents*")) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path}: holds neither {MANIFEST} nor TensorBoard events. Name a log file inside it.")
    size = sum(file.stat().st_size for file in files)
    if size > MAX_BYTES:
        raise ValueError(f"{path}: {size:,} bytes is over the limit of 1 GiB. Export fewer columns, or split it.")
    if not size:
        raise ValueError(f"{path}: is empty, or not a regular file. Name a saved log.")
    with files[0].open("rb") as binary:
        head = binary.read(4096)
    if path.is_dir() or b"\x1a\rbrain.Event" in head[:64]:
        return read_event_files(str(path), files)
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.read(4096).split()
            file.seek(0)
            is_json = bool(lines) and (lines[0][0] in "[{" or b'\n{"' in head)
            return (read_json if is_json else read_csv)(str(path), file)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: is not UTF-8 text ({error.reason}). Save it as UTF-8 CSV or JSON.") from None


def _steps(table: Table, key: str, column: Column, size: int, places: np.ndarray) -> np.ndarray:
    """A row without a step takes that of the row above."""
    if column.fault:
        raise ValueError(column.fault)
    with np.errstate(invalid="ignore"):
        steps = column.values.astype(np.int64)
    if len(wrong := np.flatnonzero(steps != column.values)):
        where, value = table.at(places[column.rows[wrong[0]]]), column.values[wrong[0]]
        raise ValueError(f"{where}: the step {key!r} is {value}, not a whole number. Mend it, or rename that column.")
    return steps[np.maximum(np.searchsorted(column.rows, np.arange(size), "right") - 1, 0)]


def _as_run(table: Table) -> Run:
    columns = table.columns()
    distinct = {id(column.rows): column.rows for column in columns.values()}
    places = np.unique(np.concatenate([np.zeros(0, int), *distinct.values()]))
    rows = {identity: np.searchsorted(places, own) for identity, own in distinct.items()}
    columns = {key: column._replace(rows=rows[id(column.rows)]) for key, column in columns.items()}
    step_key = max(candidates(columns, "step"), key=lambda key: len(columns[key].rows), default=None)
    steps = np.arange(len(places)) + 1
    if step_key is not None:
        steps = _steps(table, step_key, columns[step_key], len(places), places)
    if len(back := np.flatnonzero(np.diff(steps) < 0)):
        first = f"from {steps[back[0]]} to {steps[back[0] + 1]} at {table.unit} {places[back[0] + 1]}"
        table.notes.append(f"The steps go back in {len(back)} place(s), first {first}. Rows are kept in file order.")
    definitions = {key: define(key, {}) for key in columns if key}
    columns = {key: columns[key] for key in definitions}
    return Run(table.source, steps, columns, definitions, notes=tuple(table.notes), step_key=step_key)


def load(source: str | os.PathLike[str]) -> Run:
    """Reads a run directory, or another trainer's log: JSON, JSON Lines, CSV, TSV or TensorBoard events."""
    path = pathlib.Path(source)
    path = path.parent if path.name == MANIFEST and segments(path.parent) else path
    return read_run_directory(path) if (path / MANIFEST).is_file() else _as_run(_read(path))
