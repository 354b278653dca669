"""Writing a run directory, in the format of docs/run-logs.md."""

import dataclasses
import json
import math
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import filelock
import numpy as np

from jaxstats._host.rows import STEP, Rows
from jaxstats._optim.incident import Incident
from jaxstats.metrics._definition import MetricDefinition

FORMAT_VERSION = 1
MANIFEST = "run.json"
_BLOCK_VALUES = 2**18


def read_manifest(directory: pathlib.Path) -> dict[str, Any]:
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_text("utf-8-sig"))
        version = manifest["format_version"]
        if version <= FORMAT_VERSION:
            return manifest | {key: dict(manifest[key]) for key in ("axes", "dtypes", "definitions", "incidents")}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: not the manifest of a jaxstats run ({error!r}). Use another directory.") from None
    raise ValueError(f"{path}: format version {version} is newer than {FORMAT_VERSION}. Upgrade jaxstats to open it.")


def segments(directory: pathlib.Path) -> dict[int, pathlib.Path]:
    """The record files by number, one for each time that the run was started."""
    numbers = {path: path.stem.removeprefix("records-") for path in directory.glob("records-*.jsonl")}
    return dict(sorted((int(number), path) for path, number in numbers.items() if number.isdecimal()))


def strict(value: Any) -> Any:
    """Spells NaN and the infinities as strings, which strict JSON has no numbers for."""
    if isinstance(value, dict):
        return {key: strict(x) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return [strict(x) for x in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _cells(column: np.ndarray) -> tuple[str, list[Any] | None]:
    """A %-format for a column and its arguments. A column that does not change is formatted once."""
    values: list[Any] = column.tolist()
    form = "%d" if column.dtype.kind in "iu" else "%.9g" if column.dtype == np.float32 else "%r"
    if column.dtype == bool:
        form, values = "%s", ["true" if x else "false" for x in values]
    elif not np.isfinite(column).all():
        form, values = "%s", [form % x if math.isfinite(x) else json.dumps(strict(x)) for x in values]
    return (form % values[0], None) if values.count(values[0]) == len(values) else (form, values)


def _lines(columns: dict[str, np.ndarray]) -> str:
    cells = {key: _cells(column) for key, column in columns.items()}
    template = (
        "{" + ",".join(f"{json.dumps(key).replace('%', '%%')}:{form}" for key, (form, _) in cells.items()) + "}\n"
    )
    varying = [values for _, values in cells.values() if values is not None]
    return "".join([template % row for row in (zip(*varying, strict=True) if varying else [()])])


class Store:
    """The one live writer of a run directory."""

    def __init__(self, directory: pathlib.Path, own: dict[str, MetricDefinition], define: Callable[[str], Any]) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._define, self._file = directory, define, None
        # The system lets go of this lock when a process dies, however it dies.
        self._lock = filelock.FileLock(directory / "writer.lock", timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(f"Another RunLogger is writing to {directory}. Close it, or log elsewhere.") from None
        try:
            self._open(own)
        except BaseException:
            self._lock.release()
            raise

    def _open(self, own: dict[str, MetricDefinition]) -> None:
        self._number = max(segments(self._directory), default=0) + 1
        self._path = self._directory / f"records-{self._number:04}.jsonl"
        self._manifest: dict[str, Any] = {"axes": {}, "dtypes": {}, "definitions": {}, "incidents": {}}
        if (self._directory / MANIFEST).exists():
            self._manifest = read_manifest(self._directory)
        for key, definition in own.items():
            new, old = dataclasses.asdict(definition), self._manifest["definitions"].get(key, {}).get("attributes")
            if old and new["attributes"] and old != new["attributes"]:
                raise ValueError(f"{key!r} has {old} in {self._directory}, not {new['attributes']}. Use another id.")
            self._manifest["definitions"][key] = new
        self._save(self._manifest)

    def _save(self, manifest: dict[str, Any]) -> None:
        draft = self._directory / f"{MANIFEST}.new"
        draft.write_text(json.dumps(strict({"format_version": FORMAT_VERSION} | manifest), indent=1), "utf-8")
        draft.replace(self._directory / MANIFEST)
        self._manifest = manifest

    def _describe(self, rows: Rows) -> None:
        """The manifest names each key before any line uses it."""
        axes, dtypes, definitions = (self._manifest[key] for key in ("axes", "dtypes", "definitions"))
        if axes and rows.axes and list(axes.items()) != list(rows.axes.items()):
            raise ValueError(f"This run has the axes {axes}, not {rows.axes}. Log these records to another directory.")
        if clash := set(axes or rows.axes) & {*dtypes, *rows.columns}:
            raise ValueError(f"{sorted(clash)} would name both an axis and a value. Rename one of them.")
        changed = {
            key: wider.name
            for key, x in rows.columns.items()
            if (wider := np.promote_types(x.dtype, dtypes.get(key, x.dtype))) != dtypes.get(key, "V")
        }
        if changed or (rows.axes and not axes):
            added = {key: dataclasses.asdict(self._define(key)) for key in changed if key not in definitions}
            self._save(
                self._manifest
                | {"axes": axes or rows.axes, "dtypes": dtypes | changed, "definitions": definitions | added}
            )

    def write(self, rows: Rows) -> None:
        self._describe(rows)
        indices = np.indices((len(rows.steps), *rows.axes.values()))
        columns = {STEP: rows.steps[indices[0]], **dict(zip(rows.axes, indices[1:], strict=True)), **rows.columns}
        columns = {key: x.ravel() for key, x in columns.items()}
        block = max(1, _BLOCK_VALUES // len(columns))
        for start in range(0, indices[0].size, block):
            self._append(_lines({key: x[start : start + block] for key, x in columns.items()}).encode())

    def _append(self, data: bytes) -> None:
        file = self._file = self._file or self._path.open("ab", buffering=0)  # type: ignore[assignment]
        end, left = file.tell(), memoryview(data)
        try:
            while left:
                left = left[file.write(left) :]
        except OSError:
            file.seek(file.truncate(end))  # Half a line would spoil the next one.
            raise

    def write_incidents(self, incidents: Iterable[Incident]) -> None:
        added = {str(x.step): dataclasses.asdict(x) | {"segment": self._number} for x in incidents}
        self._save(self._manifest | {"incidents": self._manifest["incidents"] | added})

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._lock.release()
