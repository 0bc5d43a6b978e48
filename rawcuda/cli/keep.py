"""List, store, fetch and remove the keeper's entries, which stay on the device between processes."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import rawcuda
from rawcuda.cli import npy, options
from rawcuda.keeper.client import attach
from rawcuda.keeper.connection import Connection, NotRunningError, listing
from rawcuda.keeper.entry import Entry, checked_name, find_device, layout_of
from rawcuda.keeper.startup import socket_path

JSON_FORMAT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "RAWCUDA_KEEPER chooses the daemon's socket."
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(action: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        # The function's name without its underscore is the action's name, and its docstring is the help.
        subparser = actions.add_parser(action.__name__[1:], help=action.__doc__, description=action.__doc__)
        subparser.set_defaults(action=action)
        return subparser

    ls, put, get, rm, stop = map(add, (_ls, _put, _get, _rm, _stop))
    for subparser in (put, get):
        subparser.add_argument("name", metavar="NAME")
        subparser.add_argument("file", metavar="FILE.npy", type=Path)
    options.add_json(ls)
    options.add_device(put)
    options.add_driver(get)
    put.add_argument("--replace", action="store_true", help="replace an entry of that name")
    rm.add_argument("names", metavar="NAME", nargs="+")
    stop.add_argument("--force", action="store_true", help="stop even if that discards entries")


def run(arguments: argparse.Namespace) -> None:
    arguments.action(arguments)


def _ls(arguments: argparse.Namespace) -> None:
    """Show each entry's size, address, age and the processes that hold it."""
    try:
        with _connect_if_running() as connection:
            state: dict[str, Any] = {"daemon": connection.process, **listing(connection)}
    except NotRunningError:
        state = {"daemon": None, "entries": [], "quota_bytes": None}
    entries = state["entries"]
    total = sum(entry["mapped_bytes"] for entry in entries)
    if arguments.json:
        print(json.dumps({"format": JSON_FORMAT, **state, "total_bytes": total}, indent=2))
        return
    if entries:
        options.print_table([("NAME", "CONTENT", "SIZE", "ADDRESS", "AGE", "HOLDERS"), *map(_row, entries)])
    quota = "" if state["quota_bytes"] is None else f", of a quota of {npy.shown_size(state['quota_bytes'])}"
    if state["daemon"]:
        print(f"total {npy.shown_size(total)} of device memory{quota}")
    else:
        print("no keeper is running")


def _put(arguments: argparse.Namespace) -> None:
    """Store a file's array as an entry."""
    checked_name(arguments.name)
    array, order = npy.open_array(arguments.file)
    with options.open_context(arguments) as ctx:
        keeper = rawcuda.Keeper(ctx)
        with keeper.create(
            arguments.name, array.shape, array.dtype, replace=arguments.replace, order=order
        ) as entry:
            npy.upload(entry, array, options.printable(arguments.name))


def _get(arguments: argparse.Namespace) -> None:
    """Save an entry's array to a file."""
    name = checked_name(arguments.name)
    npy.check_replaceable(arguments.file)
    with _connect_if_running() as connection:
        entry = connection.describe(name)
        if entry["is_tree"]:
            raise rawcuda.ArgumentError(f"kept entry {name!r} is a tree, which a .npy file cannot hold")
        device = find_device(name, entry["device"], options.chosen_driver(arguments))
        with npy.replacing(arguments.file) as file, rawcuda.Context(device) as ctx:
            source = attach(ctx, connection, name, generation=entry["generation"], read_only=True)
            npy.download(source, file, options.printable(name))


def _rm(arguments: argparse.Namespace) -> None:
    """Drop entries. Their memory stays valid in the processes that have it mapped."""
    with _connect_if_running() as connection:
        names = [checked_name(name) for name in dict.fromkeys(arguments.names)]
        for name in names:  # We check them all first, so that a misspelled name drops nothing.
            connection.describe(name)
        for name in names:
            connection.ask("drop", name=name)


def _stop(arguments: argparse.Namespace) -> None:
    """End the daemon. If it has entries, that needs --force."""
    try:
        with _connect_if_running() as connection:
            connection.ask("stop", force=arguments.force)
    except NotRunningError as error:
        options.print_error(error)


def _connect_if_running() -> closing[Connection]:
    return closing(Connection(socket_path(None), may_start=False))


def _row(entry: Entry) -> tuple[str, ...]:
    layout = layout_of(entry)
    return (
        options.printable(entry["name"]) + ("" if entry["state"] == "kept" else f" ({entry['state']})"),
        options.printable(f"tree of {layout}" if entry["is_tree"] else str(layout)),
        npy.shown_size(entry["nbytes"]),
        f"{entry['address']:#x}",
        _shown_age(int(entry["age_seconds"])),
        " ".join(map(str, entry["holders"])) or "-",
    )


def _shown_age(seconds: int) -> str:
    """Return an age in the largest unit of which it has at least two."""
    for unit, unit_seconds in [("d", 86400), ("h", 3600), ("min", 60)]:
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds} {unit}"
    return f"{seconds} s"
