"""What a trainer printed, by one rule: a name, and then a number."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import TextIO

from jaxstats._analysis.json_logs import add_rows
from jaxstats._analysis.keys import rank
from jaxstats._analysis.table import Table

_NOISE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\b(DEBUG|INFO|WARNING)\b")
_PAIR = re.compile(
    r"""
    (?<![\w/.-]) (?!(?:nan|inf)\b)
    (?P<name> [A-Za-z_][\w/.-]*+ (?:\ (?!(?:nan|inf)\b)[A-Za-z_][\w/.-]*+){0,3} )
    (?: ['"]?\ *+[:=]\ *+ | \ ++ ) (?:\w+\(|['"\[])? \ *+
    (?P<number> [-+]? (?> nan | inf(?:inity)? | \.?\d(?:[.,]?\d)*\.?(?:e[-+]?\d+)? ) )
    (?! \w | [:-]\d | %\| )  # No unit, time, date or progress bar.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def _row(line: str) -> dict[str, object]:
    line = _NOISE.sub("|", line)
    row: dict[str, object] = {}
    if (start := line.find('{"')) >= 0:
        with contextlib.suppress(ValueError, RecursionError):  # This keeps its nesting.
            row, line = json.loads(line[start:]), line[:start]
    for match in _PAIR.finditer(line):
        row.setdefault(match["name"], match["number"])
    return row


def _is_record(row: dict[str, object]) -> bool:
    """A sentence may well have one number in it."""
    nested = any(isinstance(value, dict) for value in row.values())
    return (
        nested
        or len(row) > 1
        or any(rank(key, "norm") or rank(key, "loss") for key in row)
    )


def read_console(table: Table, file: TextIO) -> Table:
    def rows() -> Iterator[tuple[int, dict[str, object]]]:
        passed_over = 0
        for number, line in enumerate(file, 1):
            if _is_record(row := _row(line)):
                yield number, row
            else:
                passed_over += not line.isspace()
        table.notes.append(
            f"Read as console text; {passed_over} other line(s) were passed over."
        )

    return add_rows(table, rows())
