"""The scalars in TensorBoard event files."""

import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxstats._analysis.json_logs import add_rows
from jaxstats._analysis.table import Table
from jaxstats._host.events import read_events
from jaxstats._host.extras import import_extra
from jaxstats._host.rows import STEP

_NUMERIC = {1, 2, 3, 9, 19}  # TensorFlow's codes for float32, float64, int32, int64 and float16.


def _rows(paths: Sequence[pathlib.Path]) -> Iterator[dict[str, Any]]:
    """Joins the events of one step, since most writers make one for each tag."""
    to_array = import_extra("tensorboard.util.tensor_util", "tensorboard").make_ndarray
    row: dict[str, Any] = {}
    for event in (event for path in paths for event in read_events(path)):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                number = value.simple_value
            elif value.tensor.dtype in _NUMERIC and not value.tensor.tensor_shape.dim:
                number = to_array(value.tensor).item()
            else:
                continue
            if row and (row[STEP] != event.step or value.tag in row) and value.tag != STEP:
                yield row
                row = {}
            row[value.tag], row[STEP] = number, event.step
    yield row


def read_event_files(source: str, paths: Sequence[pathlib.Path]) -> Table:
    return add_rows(Table(source, "row"), enumerate(_rows(paths), 1))
