"""Writes docs/reference.md from the docstrings: `python -m tools.reference`."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from tools import surface
from tools.surface import Entry

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_HEAD = """\
# API reference

This page lists every public name. `python -m tools.reference` writes it from the docstrings. Do not call a
class that is shown without parameters: its objects come from functions and methods. For the names that
`cuda.h` declares, see [The raw C API](raw.md)."""


def render() -> str:
    """Return the text that docs/reference.md should have."""
    modules = list(surface.walk())
    links = (f"[`{module.__name__}`](#{module.__name__.replace('.', '')})" for module, _ in modules)
    blocks = [_HEAD, ", ".join(links)]
    for module, entries in modules:
        blocks += [f"## {module.__name__}", surface.docstring(module)]
        blocks += [block for entry in entries if not _is_exception(entry) for block in _section(entry)]
        if exceptions := [entry for entry in entries if _is_exception(entry)]:
            blocks += [f"### Errors and warnings of {module.__name__}", "\n".join(_table(exceptions))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _is_exception(entry: Entry) -> bool:
    return entry.name.endswith(("Error", "Warning"))


def _signature(entry: Entry) -> str:
    if entry.parameters is None:
        return f"{entry.name}: {entry.type}" if entry.type else entry.name
    result = f" -> {entry.type}" if entry.type not in ("", "None") else ""
    return f"{entry.name}({', '.join(entry.parameter_list(annotated=True))}){result}"


def _section(entry: Entry) -> Iterator[str]:
    yield f"### {entry.name}"
    if entry.parameters is not None:
        yield f"`{_signature(entry)}`"
    # Lines such as `trace=False: print each call` become list items, or Markdown would run them together.
    yield re.sub(r"^(\w+=\S+):", r"- `\1`:", entry.doc, flags=re.MULTILINE)
    if entry.fields:
        yield "It is a named tuple."
    elif entry.bases:
        yield f"It inherits from {_names(entry.bases)}."
    yield "\n".join(map(_item, entry.members))


def _item(member: Entry) -> str:
    if member.name == "__enter__":
        return "- A `with` block closes it."
    # In Markdown, a backslash at the end of a line is a line break.
    doc = "\\\n" + textwrap.indent(member.doc, "  ") if member.doc else ""
    return f"- `{_signature(member)}`{doc}"


def _table(exceptions: list[Entry]) -> Iterator[str]:
    yield "| Name | Bases | Meaning |"
    yield "|---|---|---|"
    for entry in exceptions:
        yield f"| `{entry.name}` | {_names(entry.bases)} | {' '.join(entry.doc.split())} |"


def _names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
