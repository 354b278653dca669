"""Fills each ```py block of reference.md with the signatures of the names in the tables above it."""

import dataclasses
import inspect
import pathlib
import pkgutil
import re
import textwrap
from collections.abc import Callable, Iterator

import jaxstats as js

REFERENCE = pathlib.Path(__file__).with_name("reference.md")
# Users read these, and do not make them.
RESULTS = (js.Count, js.Run, js.Finding, js.Incident, js.Explanation, js.Outcome)


def _default(value: object) -> str:
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}()"
    return getattr(value, "__name__", None) or repr(value)


def _signature(name: str, fn: Callable[..., object], indent: str = "") -> str:
    parameters = [x for x in inspect.signature(fn).parameters.values() if x.name != "self"]
    bare = inspect.Signature([x.replace(annotation=x.empty, default=x.empty) for x in parameters])
    defaults = {x.name: f"={_default(x.default)}" for x in parameters if x.default is not x.empty}
    text = name + re.sub(r"\w+", lambda word: word[0] + defaults.get(word[0], ""), str(bare))
    return textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=indent + " " * (len(name) + 1))


def _is_own_method(cls: type, name: str) -> bool:
    """It is public, and not listed with a base class."""
    method, inherited = getattr(cls, name, None), getattr(cls.__base__, name, None)
    if name.startswith(("_", "tree_")) or not inspect.isroutine(method):
        return False
    return inherited is None or _signature(name, inherited) != _signature(name, method)


def _lines(name: str) -> Iterator[str]:
    found = pkgutil.resolve_name(f"jaxstats.{name}")
    if not inspect.isclass(found):
        yield _signature(name, found)
        return
    is_result = issubclass(found, (tuple, *RESULTS))
    methods = [_signature(f".{x}", getattr(found, x), "    ") for x in vars(found) if _is_own_method(found, x)]
    if methods or not is_result:
        yield name if is_result else _signature(name, found)
        yield from methods


def _names(section: str) -> Iterator[str]:
    """In a row like `plot.overview`, `compare`, the first name's module holds for all."""
    for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE):
        first, *others = re.findall(r"`(.*?)`", cell)
        module = first[: first.rfind(".") + 1]
        yield from (first, *(module + name for name in others))


def filled(reference: str) -> str:
    def fill(section: str) -> str:
        if "```py\n" not in section:
            return section
        tables = section.partition("```py\n")[0]
        lines = (line for name in _names(tables) for line in _lines(name))
        return f"{tables}```py\n" + "\n".join(lines) + "\n```\n"

    return "\n## ".join(map(fill, reference.split("\n## ")))


if __name__ == "__main__":
    REFERENCE.write_text(filled(REFERENCE.read_text()))
