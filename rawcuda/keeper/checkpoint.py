"""Finds the safetensors files of a model, from a file, an index of shards or a folder."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rawcuda.errors import ArgumentError
from rawcuda.keeper.safetensors_format import (
    MAX_HEADER_BYTES,
    PICKLE_ADVICE,
    FormatError,
    Header,
    parse_object,
    read_header,
)

INDEX_SUFFIX = ".safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")
_MAX_NAMES_SHOWN = 4


class Shard(NamedTuple):
    """An open safetensors file."""

    descriptor: int
    header: Header


class Checkpoint:
    """The files of one model. Making this reads the index, if there is one, and no safetensors file."""

    def __init__(self, path: Path) -> None:
        """Raise OSError if the path cannot be read, and ArgumentError if it is not one model."""
        self.path = _choose_file(path) if path.is_dir() else path
        # This has the files, and the tensors that the index says each one has.
        self._files: dict[Path, list[str]] = {self.path: []}
        _require_regular_file(self.path)
        if self.path.suffix.lower() == ".json":
            with _faults_of(self.path, "safetensors index"):
                self._files = _read_index(self.path)

    def location(self) -> str:
        """Return the model's absolute path. The file may be a link, whose target changes with the model."""
        return os.fspath(self.path.parent.resolve() / self.path.name)

    def fingerprint(self) -> str:
        """Return a text that changes whenever one of the files does."""
        statuses = [path.stat() for path in sorted(self._files)]
        return digest([(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses])

    def open(self, descriptors: list[int]) -> list[Shard]:
        """Open the files and check their headers. The descriptors are appended to the list."""
        shards, homes = [], dict[str, Path]()
        for path, promised in sorted(self._files.items()):
            descriptors.append(descriptor := os.open(path, os.O_RDONLY))
            with _faults_of(path, "safetensors file"):
                shards.append(Shard(descriptor, header := read_header(descriptor)))
            with _faults_of(self.path, "safetensors index"):
                for name, *_ in header.tensors:
                    if homes.setdefault(name, path) != path:
                        raise FormatError(f"both {homes[name].name!r} and {path.name!r} have {name!r:.200}")
                for name in promised:
                    if homes.get(name) != path:
                        raise FormatError(f"it puts tensor {name!r:.200} in {path.name!r}, which lacks it")
        return shards


def digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _choose_file(folder: Path) -> Path:
    """Return a folder's index, or else its only safetensors file."""
    # Hidden files are left out, because macOS adds a "._" companion to each file that it copies.
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    for suffix in (INDEX_SUFFIX, ".safetensors"):
        found = [name for name in names if name.lower().endswith(suffix)]
        if (usual := f"model{suffix}") in found:
            return folder / usual
        if suffix != INDEX_SUFFIX and any("-of-0" in name for name in found):
            raise ArgumentError(
                f"{str(folder)!r} has shards of a model, but not their index, *{INDEX_SUFFIX}"
            )
        if len(found) > 1:
            shown = ", ".join(map(repr, found[:_MAX_NAMES_SHOWN]))
            raise ArgumentError(f"{str(folder)!r} has {len(found):,} models, such as {shown}; name one")
        if found:
            return folder / found[0]
    pickles = [name for name in names if name.endswith(PICKLE_SUFFIXES)]
    advice = f"; {pickles[0]!r} is {PICKLE_ADVICE}" if pickles else ""
    raise ArgumentError(f"{str(folder)!r} has no .safetensors file and no index of shards{advice}")


def _read_index(path: Path) -> dict[Path, list[str]]:
    if (nbytes := path.stat().st_size) > MAX_HEADER_BYTES:
        raise FormatError(f"it is too large, with {nbytes:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    weight_map = parse_object(path.read_bytes()).get("weight_map")
    if type(weight_map) is not dict or not weight_map:
        raise FormatError('it has no "weight_map" from the names of tensors to those of files')
    shards: dict[str, Path] = {}
    files: dict[Path, list[str]] = {}
    for tensor, file_name in weight_map.items():
        if type(file_name) is not str or not file_name.isprintable():
            raise FormatError(f"the file name of tensor {tensor!r:.200} is {file_name!r:.80}")
        if file_name not in shards:
            shards[file_name] = _find_shard(path.parent, file_name)
        files.setdefault(shards[file_name], []).append(tensor)
    return files


def _find_shard(folder: Path, name: str) -> Path:
    """Return the path of a shard. Raise FormatError if it is missing, or is not in the folder."""
    home, target = folder.resolve(), Path(os.path.realpath(folder / name))
    # In Hugging Face's cache, each file of MODEL/snapshots/REVISION is a link to one in MODEL/blobs.
    blobs = [above.parent / "blobs" for above in home.parents if above.name == "snapshots"]
    is_named_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
    if not (is_named_inside and (target.is_relative_to(home) or target.parent in blobs)):
        raise FormatError(f"the shard {name!r:.200} is outside the folder, at {str(target)!r:.200}")
    if not os.path.isfile(target):  # noqa: PTH113 (Path.is_file raises for a name that is too long.)
        raise FormatError(f"the shard {name!r:.200} is missing")
    return folder / name


def _require_regular_file(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise ArgumentError(f"{str(path)!r} is no regular file")


@contextmanager
def _faults_of(path: Path, kind: str) -> Iterator[None]:
    """Turn a FormatError from the block into an ArgumentError that names the file."""
    try:
        yield
    except FormatError as error:
        raise ArgumentError(f"{str(path)!r} is no valid {kind}: {error}") from None
