"""Writing and reading long logs."""

import json
import pathlib
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxstats as js
from benchmarks.harness import Row, race, ratio
from jaxstats import cli

CHUNK = 1000


def _record(*names: str) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {name: jnp.asarray(rng.lognormal(size=CHUNK), "float32") for name in names}


def _log(directory: Any, record: dict[str, Any], steps: int) -> None:
    with js.RunLogger(directory) as logger:
        for start in range(0, steps, CHUNK):
            logger.log(record, step=np.arange(start, start + CHUNK))


def _dump(path: Any, record: dict[str, Any], steps: int) -> None:
    with open(path, "w") as file:
        for start in range(0, steps, CHUNK):
            columns = [np.asarray(x).tolist() for x in record.values()]
            for step, values in enumerate(zip(*columns, strict=True), start):
                file.write(json.dumps(dict(zip(record, values, strict=True), step=step)) + "\n")


def _peak(job: Callable[..., Any], *args: Any) -> float:
    tracemalloc.start()
    job(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        out, wide = pathlib.Path(name), _record(*(f"group/value_{i}" for i in range(30)))
        contenders = {"ours": lambda: _log(out / "w", wide, 20_000), "plain": lambda: _dump(out / "p", wide, 20_000)}
        times = race(contenders, 7)
        yield ratio("20 000 records of 30 scalars against a json.dumps loop", times["ours"], times["plain"], 1.0)

        record, sizes = _record("grad_norm", "loss", "a", "b", "c"), (100_000, 1_000_000)
        short, long = (_peak(_log, out / str(size), record, size) for size in sizes)
        yield Row(
            "logger's peak memory, a million steps against 100 000", long / short, f"{long:.1f} / {short:.1f} MB", 1.5
        )
        times = race({str(size): lambda size=size: js.load(out / str(size)) for size in sizes}, 3, warm_up=0)
        yield ratio("load time, a million steps against 100 000", times["1000000"], times["100000"], 12)
        short, long = (_peak(js.load, out / str(size)) for size in sizes)
        yield Row(
            "load's peak memory, a million steps against 100 000", long / short, f"{long:.0f} / {short:.0f} MB", 12
        )

        _dump(out / "foreign.jsonl", record, sizes[1])
        np.savetxt(
            out / "foreign.csv",
            np.tile(np.array([*record.values()]).T, (1000, 1)),
            "%.6g",
            ",",
            header=",".join(record),
        )
        for log in ("foreign.jsonl", "foreign.csv"):
            start = time.perf_counter()
            js.diagnose(js.load(out / log))
            yield Row(f"seconds to load and diagnose a million rows of {log}", time.perf_counter() - start)
        start = time.perf_counter()
        cli.main(["report", str(out / "1000000"), "-o", str(out / "report.html")])
        yield Row("seconds to load a million steps and write their report", time.perf_counter() - start)
