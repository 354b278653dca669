"""Writers for CSV and for Weights & Biases."""

import csv
import os
import pathlib
from collections.abc import Mapping
from typing import Any

from jaxstats._host.extras import import_extra
from jaxstats._host.rows import STEP


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{name}" if name.lstrip()[:1] in "=+-@" or name[:1] in "'\t\r" else name


class CsvWriter:
    """Appends one row for each record. A new name adds a column, by rewriting the file once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = pathlib.Path(path)
        self._header: list[str] = []
        self._names: dict[str, str] = {}
        self._file: Any = None

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        row = {STEP: step, **scalars}
        if self._file is None or not row.keys() <= self._names.keys():
            names = self._names | {key: _as_text(key) for key in row}
            self._reopen(list(names.values()))
            self._names = names
        cells = {self._names[key]: value for key, value in row.items()}
        csv.writer(self._file).writerow([cells.get(name) for name in self._header])

    def _reopen(self, names: list[str]) -> None:
        self.close()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch()
        draft = self._path.with_name(f"{self._path.name}.new")
        with self._path.open(newline="", encoding="utf-8-sig") as source:
            rows = csv.reader(source)
            header = next(rows, [STEP])
            if header[:1] != [STEP]:
                raise ValueError(f"{self._path} does not begin with a {STEP!r} column. Write to another file.")
            self._header = list(dict.fromkeys([*header, *names]))
            with draft.open("w", newline="", encoding="utf-8") as target:
                csv.writer(target).writerow(self._header)
                csv.writer(target).writerows(row + [""] * (len(self._header) - len(row)) for row in rows)
        draft.replace(self._path)
        self._file = self._path.open("a", newline="", encoding="utf-8")

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


class WandbWriter:
    """Logs to your Weights & Biases `run`, or to one that it starts with `settings` and finishes.

    W&B drops a row whose own step goes back, as after a resume. So the step goes in as a value
    called "step", which becomes the x-axis.
    """

    def __init__(self, run: Any = None, **settings: Any) -> None:
        if run is not None and settings:
            raise ValueError(f"{list(settings)} are for starting a run, but run was given. Pass one or the other.")
        self._wandb, self._run, self._settings = import_extra("wandb", "wandb"), run, settings
        self._owns_run = run is None
        self._defined = False

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        if self._run is None:  # Not before the first record, which only process 0 gets.
            self._run = self._wandb.init(**self._settings)
        if not self._defined:
            self._run.define_metric("*", step_metric=STEP)
            self._defined = True
        # W&B does not chart booleans.
        self._run.log({STEP: step} | {key: int(x) if isinstance(x, bool) else x for key, x in scalars.items()})

    def close(self) -> None:
        if self._owns_run and self._run is not None:
            self._run.finish()
