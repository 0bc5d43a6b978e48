"""Pins every public name. `python -m tests.test_public_surface` rewrites the list."""

import argparse
import contextlib
import difflib
import importlib
import inspect
import os
import re
from pathlib import Path
from unittest import mock

import pytest

from rawcuda import cli, trees
from rawcuda.debug.mode.options import Options
from rawcuda.server.session import METHODS
from tests.support import ROOT
from tools import surface

PINNED = Path(__file__).with_name("public_surface.txt")


def python_lines(prefix, entries):
    for entry in entries:
        name, words = f"{prefix}.{entry.name}", entry.parameter_list(annotated=False)
        parameters = "" if entry.parameters is None else f"({', '.join(words)})"
        bases = f" extends {', '.join(entry.bases)}" if entry.bases else ""
        fields = f" of {', '.join(entry.fields)}" if entry.fields else ""
        yield name + parameters + bases + fields
        yield from python_lines(name, entry.members)


def main_parser():
    with (
        mock.patch.dict(os.environ, RAWCUDA_DRIVER=""),  # it is the default of --driver
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse,
        contextlib.suppress(SystemExit),
    ):
        parse.side_effect = SystemExit
        cli.main([])
    return parse.call_args.args[0]


def command_lines(command, parser):
    positionals = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from command_lines(f"{command} {name}", subparser)
            continue
        value = f"{{{','.join(sorted(action.choices))}}}" if action.choices else action.dest.upper()
        value = {0: "", None: value, "?": f"[{value}]", "+": f"{value}..."}.get(action.nargs, f"[{value}...]")
        if action.nargs != 0 and action.default not in (None, []):
            value += f" (default {action.default})"
        if not action.option_strings:
            positionals.append(value)
        elif action.dest != "help":
            required = "(required)" if action.required else ""
            yield " ".join(filter(None, [command, "/".join(action.option_strings), value, required]))
    yield " ".join([command, *positionals])


def server_lines():
    for name, method in METHODS.items():
        _, *parameters = inspect.signature(method).parameters.values()
        yield f"JSON-RPC {name}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})"


def other_lines():
    """Names that are reached by no import: settings, the pytest plugin, vector types, and the clients."""
    package = ROOT / "rawcuda"
    sources = "".join(path.read_text() for pattern in ("*.py", "*.m") for path in package.rglob(pattern))
    plugin, header = (
        (package / "pytest_plugin.py").read_text(),
        (package / "include/rawcuda_keeper.h").read_text(),
    )
    octave = (package / "octave/+rawcuda/Gpu.m").read_text().partition("methods (Access = private)")[0]
    scalars = [sign + name for name in ("char", "short", "int", "long", "longlong") for sign in ("", "u")]
    vectors = [f"{name}{lanes}" for name in (*scalars, "half", "float", "double") for lanes in range(1, 5)]
    vectors += [f"{name}4_{n}a" for name in (*scalars, "float", "double") for n in (16, 32)]
    names = {
        "environment": re.findall(r"\bRAWCUDA_[A-Z_]+", sources),
        "debug option": Options._fields,
        "pytest": re.findall(r"--rawcuda-\w+|(?<=def )rawcuda_\w+", plugin),
        "vector types": [" ".join(name for name in vectors if hasattr(trees, name))],
        "Octave": re.findall(r"function (?:\w+ = )?(\w+ \(.*\))", octave),
        "C": re.findall(r"(?m)^(?:static inline )?(\w+ rawcuda_\w+\(.*\)|enum .*[A-Z] = \d+ });$", header),
        "C rawcuda_entry": re.findall(
            r"(?m)^    (\S+ [a-z_]*[a-z](?:\[\d+\])?);", header.partition("} rawcuda_entry")[0]
        ),
    }
    return [f"{kind}: {name}" for kind, found in names.items() for name in dict.fromkeys(found)]


def current_lines():
    python = [line for module, entries in surface.walk() for line in python_lines(module.__name__, entries)]
    modules = [f"import {name}" for name in surface.MODULES]
    return [
        *modules,
        *sorted(python),
        *sorted(command_lines("$ rawcuda", main_parser())),
        *sorted(server_lines()),
        *sorted(other_lines()),
    ]


def test_the_public_surface_is_as_pinned():
    pinned, current = PINNED.read_text().splitlines(), current_lines()
    assert current == pinned, "\n".join(
        [
            *difflib.unified_diff(pinned, current, PINNED.name, "the code", n=0, lineterm=""),
            "If users are meant to see this change, run python -m tests.test_public_surface",
        ]
    )


@pytest.mark.parametrize("module", surface.MODULES)
def test_the_walk_misses_nothing_that_a_class_has(module):
    """It reads the source, so it cannot see a member that is added at run time."""
    home = importlib.import_module(module)
    for entry in dict(surface.walk())[home]:
        members = vars(value) if inspect.isclass(value := getattr(home, entry.name)) else ()
        found = {name for name in members if not name.startswith("_")}
        assert found <= {member.name for member in entry.members}, entry.name


if __name__ == "__main__":
    PINNED.write_text("\n".join(current_lines()) + "\n", newline="\n")
