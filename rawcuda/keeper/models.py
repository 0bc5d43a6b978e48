"""Loads safetensors files into an entry, and saves an entry as one."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np

from rawcuda import atomic_file
from rawcuda.core.extension import Resource, read_region, region_of
from rawcuda.core.types.layout import Region
from rawcuda.errors import ArgumentError, KeeperError, NameTakenError, SymbolError
from rawcuda.keeper import files
from rawcuda.keeper.checkpoint import Checkpoint, Shard, digest
from rawcuda.keeper.connection import Connection, descriptors
from rawcuda.keeper.entry import layout_of
from rawcuda.keeper.file_copy import Progress, Segment, read_files, write_at, write_files
from rawcuda.keeper.holding import describe_with_index, mapped_for_reading
from rawcuda.keeper.mapping_index import MappingIndex, Member, aligned, layout_of_member, new_member
from rawcuda.keeper.offloading import hold_on_device
from rawcuda.keeper.publishing import Content, new_entry, wait_for_queued_work
from rawcuda.keeper.safetensors_format import Tensor, tensor_for, write_header


def load(
    context: Resource,
    connection: Connection,
    name: str,
    checkpoint: Checkpoint,
    replace: bool,
    progress: Progress | None = None,
) -> None:
    """Make an entry of a model's files, unless they are kept under that name already."""
    state = context.state
    state.refuse_in_capture("load a model")
    source = digest([checkpoint.location(), state.device.uuid])
    # Whoever has the lock first loads the model. The others then find it kept, or take over.
    with files.name_lock(connection.path, name), descriptors() as opened:
        fingerprint = checkpoint.fingerprint()
        with contextlib.suppress(SymbolError):
            kept = connection.describe(name)
            if kept.get("fingerprint") == fingerprint and kept["device"] == state.device.uuid:
                return
            replace = replace or kept.get("source") == source
            if not replace:
                raise NameTakenError(
                    f"{name!r} is kept already, but not from {str(checkpoint.path)!r} on this device; "
                    "drop it first, or ask to replace it"
                )
        index, segments, nbytes = _lay_out(checkpoint.open(opened))
        fields = {"source": source, "fingerprint": fingerprint}
        content = Content.of_mapping(index, nbytes, **fields)
        with new_entry(context, connection, name, content, replace) as buffer, context.activated():
            start, is_whole = region_of(buffer).address, False
            with contextlib.suppress(EOFError):
                read_files(
                    state, (part._replace(address=start + part.address) for part in segments), progress
                )
                is_whole = True
            if not is_whole or checkpoint.fingerprint() != fingerprint:
                raise KeeperError(f"{str(checkpoint.path)!r} changed while it was being read; load it again")


def save(
    context: Resource, connection: Connection, name: str, path: Path, progress: Progress | None = None
) -> None:
    """Write an array or a mapping as a safetensors file, which replaces the path only once it is whole."""
    wait_for_queued_work(context)
    entry, index = describe_with_index(connection, name)
    if entry["is_tree"]:
        raise ArgumentError(f"kept entry {name!r} is a tree, which a safetensors file cannot hold")
    index = index or MappingIndex({name: new_member(name, 0, layout_of(entry))}, {})
    header, tensors = write_header(map(_tensor_of, index.members.values()), index.metadata)
    with (
        atomic_file.replacing(path) as file,
        context.activated(),
        hold_on_device(context.state, connection, name, entry["generation"]) as held,
        mapped_for_reading(context.state, held) as start,
    ):
        write_at(file.fileno(), memoryview(header), 0)
        segments = []
        for tensor in tensors:
            member = index.members[tensor.name]
            region = Region(start + member["offset"], layout_of_member(member))
            if member["order"] == "C":
                segments.append(Segment(region.address, file.fileno(), tensor.file_offset, tensor.nbytes))
            else:
                in_c_order = read_region(context, region).flatten()
                write_at(file.fileno(), in_c_order.view(np.uint8).data, tensor.file_offset)
        write_files(context.state, segments, progress)


def _lay_out(shards: list[Shard]) -> tuple[MappingIndex, list[Segment], int]:
    """Return the index of a new entry, what to copy to which offset in it, and its size.

    The tensors keep the order that they have in the files, so that neighbours can be read together.
    """
    index, segments, end = MappingIndex({}, {}), [], 0
    for descriptor, header in shards:
        index.metadata.update(header.metadata)
        for tensor in header.tensors:
            offset, layout = aligned(end), tensor.layout
            index.members[tensor.name] = member = new_member(tensor.name, offset, layout)
            if tensor.is_packed:
                member["packed"] = tensor.code, tensor.shape
            segments.append(Segment(offset, descriptor, tensor.file_offset, member["nbytes"]))
            end = offset + member["nbytes"]
    return index, segments, end


def _tensor_of(member: Member) -> Tensor:
    if "packed" in member:
        return Tensor(member["name"], *member["packed"])
    return tensor_for(member["name"], layout_of_member(member))
