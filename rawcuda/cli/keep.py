"""List, store, fetch and remove the keeper's entries, which stay on the device between processes."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

import rawcuda
from rawcuda import atomic_file
from rawcuda.cli import npy, options
from rawcuda.core.extension import resource_of
from rawcuda.keeper import files, models
from rawcuda.keeper.checkpoint import INDEX_SUFFIX, PICKLE_SUFFIXES, Checkpoint
from rawcuda.keeper.client import attach
from rawcuda.keeper.connection import Connection, NotRunningError, listing
from rawcuda.keeper.entry import Entry, checked_name, find_device, layout_of
from rawcuda.keeper.file_copy import Progress
from rawcuda.keeper.holding import describe_with_index
from rawcuda.keeper.mapping import KeptMapping
from rawcuda.keeper.mapping_index import Member, layout_of_member
from rawcuda.keeper.startup import socket_path, start_daemon

JSON_FORMAT = 1

_BAR_WIDTH = 30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "RAWCUDA_KEEPER chooses the daemon's socket."
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(action: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        # The function's name without its underscore is the action's name, and its docstring is the help.
        subparser = actions.add_parser(action.__name__[1:], help=action.__doc__, description=action.__doc__)
        subparser.set_defaults(action=action)
        return subparser

    ls, put, get, rm, _, stop = map(add, (_ls, _put, _get, _rm, _restart, _stop))
    for subparser in (put, get):
        subparser.add_argument("name", metavar="NAME")
        subparser.add_argument(
            "file", metavar="PATH", type=Path, help="a .npy file, a .safetensors file or a model's folder"
        )
    ls.add_argument("name", metavar="NAME", nargs="?", help="show only this entry, and its tensors")
    ls.add_argument("--tensors", action="store_true", help="show the tensors of every model")
    get.add_argument("--tensor", metavar="KEY", help="save this one tensor of a model, to a .npy file")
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
            state: dict[str, Any] = {"daemon": connection.process, "standby": connection.standby_process}
            state |= listing(connection)
            if arguments.name is not None:
                connection.describe(name := checked_name(arguments.name))  # This refuses an unknown name.
                state["entries"] = [entry for entry in state["entries"] if entry["name"] == name]
            for entry in state["entries"]:
                if entry.get("is_mapping") and (arguments.tensors or arguments.name):
                    entry["tensors"] = _members(connection, entry)
    except NotRunningError:
        if arguments.name is not None:
            raise
        state = {"daemon": None, "standby": None, "entries": [], "quota_bytes": None}
    entries = state["entries"]
    total = sum(entry["mapped_bytes"] for entry in entries if not entry.get("offloaded"))
    if arguments.json:
        print(json.dumps({"format": JSON_FORMAT, **state, "total_bytes": total}, indent=2))
        return
    if entries:
        rows: list[tuple[str, ...]] = [("NAME", "CONTENT", "SIZE", "ADDRESS", "AGE", "HOLDERS")]
        for entry in entries:
            rows += [_row(entry), *(_tensor_row(entry, member) for member in entry.get("tensors", ()))]
        options.print_table(rows)
    quota = "" if state["quota_bytes"] is None else f", of a quota of {npy.shown_size(state['quota_bytes'])}"
    if state["daemon"]:
        print(f"total {npy.shown_size(total)} of device memory{quota}")
    else:
        print("no keeper is running")


def _put(arguments: argparse.Namespace) -> None:
    """Store an array or a model as an entry."""
    name = checked_name(arguments.name)
    if _is_model(arguments.file):
        checkpoint = Checkpoint(arguments.file)
        with (
            options.open_context(arguments) as ctx,
            closing(Connection(socket_path(None), may_start=True)) as connection,
            _progress_bar(name) as progress,
        ):
            models.load(resource_of(ctx), connection, name, checkpoint, arguments.replace, progress)
        return
    array, order = npy.open_array(arguments.file)
    with (
        options.open_context(arguments) as ctx,
        rawcuda.Keeper(ctx) as keeper,
        keeper.create(name, array.shape, array.dtype, replace=arguments.replace, order=order) as entry,
    ):
        npy.upload(entry, array, options.printable(name))


def _get(arguments: argparse.Namespace) -> None:
    """Save an array or a model to a file."""
    name, path, key = checked_name(arguments.name), arguments.file, arguments.tensor
    with _connect_if_running() as connection:
        entry = connection.describe(name)
        is_whole_model = entry.get("is_mapping") and key is None
        if key is not None and (not entry.get("is_mapping") or path.suffix.lower() == ".safetensors"):
            raise rawcuda.ArgumentError("--tensor saves one tensor of a model to a .npy file")
        device = find_device(name, entry["device"], options.chosen_driver(arguments))
        if path.suffix.lower() == ".safetensors" or is_whole_model:
            with _model_file(name, path) as path, rawcuda.Context(device) as ctx, _progress_bar(name) as bar:
                models.save(resource_of(ctx), connection, name, path, bar)
            return
        if entry["is_tree"]:
            raise rawcuda.ArgumentError(f"kept entry {name!r} is a tree, which a .npy file cannot hold")
        with atomic_file.replacing(path) as file, rawcuda.Context(device) as ctx:
            kept = attach(resource_of(ctx), connection, name, generation=entry["generation"], read_only=True)
            npy.download(kept[key] if isinstance(kept, KeptMapping) else kept, file, options.printable(name))


def _rm(arguments: argparse.Namespace) -> None:
    """Drop entries. Their memory stays valid in the processes that have it mapped."""
    with _connect_if_running() as connection:
        names = [checked_name(name) for name in dict.fromkeys(arguments.names)]
        for name in names:  # We check them all first, so that a misspelled name drops nothing.
            connection.describe(name)
        for name in names:
            connection.ask("drop", name=name)


def _restart(_arguments: argparse.Namespace) -> None:
    """Replace the daemon with this version's, and keep every entry. If none is running, start one."""
    path = socket_path(None)
    with files.name_lock(path, ""):  # No entry has this name, so this waits only for another restart.
        with suppress(NotRunningError), _connect_if_running():
            start_daemon(path, replace=True)
        with closing(Connection(path, may_start=True)) as connection:
            count = sum(entry["state"] == "kept" for entry in listing(connection)["entries"])
    entries = "1 entry" if count == 1 else f"{count:,} entries"
    print(f"the keeper's daemon is now process {connection.process}, with {entries}")


def _stop(arguments: argparse.Namespace) -> None:
    """End the daemon and its standby. If there are entries, that needs --force."""
    try:
        with _connect_if_running() as connection:
            connection.ask("stop", force=arguments.force)
            connection.wait_until_closed()
    except NotRunningError as error:
        options.print_error(error)


def _connect_if_running() -> closing[Connection]:
    return closing(Connection(socket_path(None), may_start=False))


def _is_model(path: Path) -> bool:
    """Return whether a path is meant as a model. A file's content counts for more than its name."""
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        start = file.read(9)
    # The header of a safetensors file is a JSON object, which follows its 8-byte length.
    is_likely = start[8:] == b"{" or path.suffix.lower() in (".safetensors", ".json", *PICKLE_SUFFIXES)
    return is_likely and not start.startswith(np.lib.format.MAGIC_PREFIX)


@contextmanager
def _model_file(name: str, path: Path) -> Iterator[Path]:
    """Give the block the file to save a model in. A folder is made if need be, and removed if that fails."""
    if path.suffix.lower() == ".safetensors":
        yield path
        return
    has_name_of_file = path.suffix.lower() in (".npy", ".npz", ".gguf", *PICKLE_SUFFIXES)
    if path.is_file() or (has_name_of_file and not path.is_dir()):
        raise rawcuda.ArgumentError(
            f"kept entry {name!r} is a model; save it to a .safetensors file or a folder, or use --tensor"
        )
    if index := next(path.glob(f"*{INDEX_SUFFIX}"), None):
        raise rawcuda.ArgumentError(f"{str(index)!r} would hide the saved model; choose another folder")
    is_new = not path.exists()
    path.mkdir(exist_ok=True)
    try:
        yield path / "model.safetensors"
    except BaseException:
        if is_new:
            path.rmdir()
        raise


@contextmanager
def _progress_bar(name: str) -> Iterator[Progress | None]:
    """Give the block a function that draws a long transfer's progress, if standard error is a terminal."""
    title, start, shown = options.printable(name), time.monotonic(), ""

    def draw(done: int, total: int) -> None:
        nonlocal shown
        bar = "#" * (_BAR_WIDTH * done // total)
        line = f"{title:.20} [{bar:{_BAR_WIDTH}}] {done / total:4.0%} of {npy.shown_size(total)}"
        if line != shown and time.monotonic() - start >= npy.QUIET_SECONDS:
            print(f"\r{(shown := line)}", end="", file=sys.stderr, flush=True)

    try:
        yield draw if sys.stderr.isatty() else None
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _members(connection: Connection, entry: Entry) -> list[Member]:
    """Return a listed model's tensors, or none if it is not the one that has its name now."""
    with suppress(rawcuda.SymbolError):
        current, index = describe_with_index(connection, entry["name"])
        if index and current["generation"] == entry["generation"]:
            return list(index.members.values())
    return []


def _tensor_row(entry: Entry, member: Member) -> tuple[str, ...]:
    name, layout = options.printable(member["name"]), options.printable(str(layout_of_member(member)))
    return (
        f"  {name}",
        layout,
        npy.shown_size(member["nbytes"]),
        f"{entry['address'] + member['offset']:#x}",
        "",
        "",
    )


def _row(entry: Entry) -> tuple[str, ...]:
    state = "offloaded" if entry.get("offloaded") and entry["state"] == "kept" else entry["state"]
    content = "mapping" if entry.get("is_mapping") else f"{'tree of ' * entry['is_tree']}{layout_of(entry)}"
    return (
        options.printable(entry["name"]) + ("" if state == "kept" else f" ({state})"),
        options.printable(content),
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
