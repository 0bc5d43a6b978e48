"""Reads of textures, reads and writes of surfaces, and queries of their sizes.

Where a GPU silently gives zeros or nonsense, as it does for the wrong kind of object, these raise a fault.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from rawcuda import raw
from rawcuda.cpu import filtering
from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, is_pair, lowers
from rawcuda.cpu.executor.errors import FaultError, InvalidPtxError, UnsupportedError
from rawcuda.cpu.executor.threads import ActiveThreads, Reader
from rawcuda.cpu.executor.types import DTYPES
from rawcuda.cpu.memory import Lanes
from rawcuda.cpu.texels import Surface, Texels, Texture
from rawcuda.ptx.syntax import Memory, Name, Operand
from rawcuda.text import counted

_Object = TypeVar("_Object", Texture, Surface)

_GEOMETRIES = ("1d", "2d", "3d")
_SIDES = ("width", "height", "depth")


@lowers("tex tld4")
def _read_texture(decoder: Decoder) -> Step:
    dimensions = _decode_geometry(decoder)
    component = decoder.choice(*"rgba") if decoder.opcode == "tld4" else None
    # A texture has only one level here, so the level and the gradients change nothing.
    level_operands = {"level": 1, "grad": 2}.get(decoder.option("base", "level", "grad") or "", 0)
    target, source, *rest = decoder.instruction.operands or decoder.operands(2)
    if len(rest) > level_operands or is_pair(target) or {"f16", "f16x2"}.intersection(decoder.unread):
        raise UnsupportedError  # These are offsets, depth comparisons, sparse arrays and results in halves.
    decoder.choice("v4")
    result_type, coordinate_type = decoder.choice("u32", "s32", "f32"), decoder.choice("s32", "f32")
    is_fetch = coordinate_type == "s32"
    if is_fetch and dimensions > 1:
        raise UnsupportedError
    read_handle, readers = _decode_place(decoder, source, dimensions, coordinate_type)
    writers = [decoder.write(register, result_type) for register in decoder.elements(target, 4)]

    def step(threads: ActiveThreads) -> None:
        results = np.zeros((4, len(threads.lanes)), np.uint32)
        for texture, users, positions in _by_object(threads, read_handle, Texture):
            if problem := _why_unreadable(texture, dimensions, is_fetch, result_type):
                raise FaultError(users.lanes[0], problem, raw.CUDA_ERROR_ILLEGAL_INSTRUCTION)
            coordinates = [users.broadcast(read(users)) for read in readers]
            fetch = partial(_fetch, users, texture.texels)
            if is_fetch:
                values = filtering.fetch_by_index(texture, fetch, coordinates[0].astype(np.int64))
            elif component:
                values = filtering.gather(texture, fetch, coordinates)
                channel = "rgba".index(component)
                values = values[:, channel] if channel < texture.texels.channels else values[:0, 0]
            else:
                # The hardware reads one dimension as two, with a y of 0.
                coordinates += [np.zeros_like(coordinates[0])] * (dimensions == 1)
                values = filtering.sample(texture, fetch, coordinates)
            results[: len(values), positions] = values.view(np.uint32)
        for write, values in zip(writers, results, strict=True):
            write(threads, values)

    return step


@lowers("suld")
def _load_surface(decoder: Decoder) -> Step:
    target, source = decoder.operands(2)
    ptx_type, reading, locate = _decode_surface_access(decoder, "read", source)
    registers = decoder.elements(target, reading.vector_length)
    writers = [decoder.write(register, ptx_type, wider=True) for register in registers]

    def step(threads: ActiveThreads) -> None:
        results = np.zeros((len(writers), len(threads.lanes)), DTYPES[ptx_type])
        addresses, inside = locate(threads)
        if len(inside):
            results[:, inside] = access.load(threads.subset(inside), reading, addresses[inside])
        for write, values in zip(writers, results, strict=True):
            write(threads, values)

    return step


@lowers("sust")
def _store_surface(decoder: Decoder) -> Step:
    target, source = decoder.operands(2)
    ptx_type, writing, locate = _decode_surface_access(decoder, "write", target)
    values = decoder.elements(source, writing.vector_length)
    readers = [decoder.read(value, ptx_type, wider=True) for value in values]
    decoder.block.writes_memory = True

    def step(threads: ActiveThreads) -> None:
        addresses, inside = locate(threads)
        if len(inside):
            writers = threads.subset(inside)
            access.store(writers, writing, addresses[inside], 0, [read(writers) for read in readers])

    return step


@lowers("txq suq")
def _query_size(decoder: Decoder) -> Step:
    if (side := decoder.option(*_SIDES)) is None or decoder.flag("level"):
        raise UnsupportedError
    target, source = decoder.operands(2)
    read_handle, _ = _decode_place(decoder, source, 0, "s32")
    write, axis = decoder.write(target, decoder.choice("b32")), _SIDES.index(side)
    kind: Any = Texture if decoder.opcode == "txq" else Surface

    def step(threads: ActiveThreads) -> None:
        results = np.zeros(len(threads.lanes), np.uint32)
        for found, _, positions in _by_object(threads, read_handle, kind):
            size = found.texels.size
            # A missing dimension counts as 0, but a texture in a 1-dimensional array has one row.
            has_one_row = isinstance(found, Texture) and len(size) == 1 and not found.is_linear_memory
            results[positions] = (*size, int(has_one_row), 0)[axis]
        write(threads, results)

    return step


def _decode_geometry(decoder: Decoder) -> int:
    """Consume a modifier such as `.2d`, and return the number of dimensions."""
    if decoder.option("a1d", "a2d", "cube", "acube", "2dms", "a2dms"):
        raise UnsupportedError
    return int(decoder.choice(*_GEOMETRIES)[0])


def _decode_place(
    decoder: Decoder, operand: Operand, dimensions: int, coordinate_type: str
) -> tuple[Reader, Sequence[Reader]]:
    """Return the readers of the handle and of the coordinates in an operand such as `[%rd1, {%f1, %f2}]`."""
    if not isinstance(operand, Memory) or operand.base is None or bool(operand.further) != bool(dimensions):
        raise InvalidPtxError(
            f"'{decoder.opcode}' needs a handle{' and coordinates' * bool(dimensions)} in brackets"
        )
    if len(operand.further) > 1:
        raise UnsupportedError  # This is a separate sampler.
    # A vector of three has a fourth element, which is ignored.
    count = 4 if dimensions == 3 else dimensions
    coordinates = decoder.elements(operand.further[0], count)[:dimensions] if dimensions else []
    return decoder.read(Name(operand.base), "u64"), [decoder.read(x, coordinate_type) for x in coordinates]


def _decode_surface_access(
    decoder: Decoder, verb: str, operand: Operand
) -> tuple[str, Access, Callable[[ActiveThreads], tuple[Lanes, Lanes]]]:
    """Return the type, the access, and a function that gives the addresses and which threads use theirs."""
    if decoder.flag("p"):
        raise UnsupportedError
    decoder.choice("b")
    decoder.option("ca", "cg", "cs", "cv", "wb", "wt")
    dimensions, mode = _decode_geometry(decoder), decoder.choice("trap", "clamp", "zero")
    ptx_type = decoder.choice("b8", "b16", "b32", "b64")
    how = Access("global", verb, DTYPES[ptx_type].itemsize, decoder.vector_length())
    read_handle, readers = _decode_place(decoder, operand, dimensions, "s32")

    def locate(threads: ActiveThreads) -> tuple[Lanes, Lanes]:
        addresses, is_inside = np.zeros(len(threads.lanes), np.uint64), np.zeros(len(threads.lanes), bool)
        for surface, users, positions in _by_object(threads, read_handle, Surface):
            coordinates = np.array([users.broadcast(read(users)) for read in readers], np.int64)
            addresses[positions], is_inside[positions] = _locate(
                users, surface.texels, how, coordinates, mode
            )
        return addresses, np.flatnonzero(is_inside)

    return ptx_type, how, locate


def _locate(
    threads: ActiveThreads, texels: Texels, how: Access, place: Lanes, mode: str
) -> tuple[Lanes, Lanes]:
    """Return the addresses of a surface's coordinates, and whether each is used. The x is in bytes."""

    def fault(is_wrong: Lanes, problem: str, status: int) -> None:
        if is_wrong.any():
            first = int(is_wrong.argmax())
            subject = f"the {how.nbytes}-byte {how.verb} of a surface at {tuple(place[:, first].tolist())}"
            raise FaultError(threads.lanes[first], f"{subject} {problem}", status)

    if len(place) != len(texels.size):
        problem = f"has the wrong number of coordinates for its {counted(len(texels.size), 'dimension')}"
        fault(np.True_, problem, raw.CUDA_ERROR_ILLEGAL_INSTRUCTION)
    fault(place[0] % how.nbytes != 0, "is misaligned; x counts bytes", raw.CUDA_ERROR_MISALIGNED_ADDRESS)
    last_x = texels.row_bytes // how.nbytes * how.nbytes - how.nbytes
    clamped = place.clip(0, np.array([last_x, *(length - 1 for length in texels.size[1:])])[:, None])
    is_outside = (clamped != place).any(axis=0) | (last_x < 0)
    if mode == "trap":
        problem = f"is outside its size of {(texels.row_bytes, *texels.size[1:])}, in which x counts bytes"
        fault(is_outside, problem, raw.CUDA_ERROR_ILLEGAL_ADDRESS)
    return texels.address_of(*clamped), ~is_outside | (mode == "clamp" and last_x >= 0)


def _by_object(
    threads: ActiveThreads, read_handle: Reader, kind: type[_Object]
) -> Iterator[tuple[_Object, ActiveThreads, Lanes]]:
    """Yield each object that some threads use, those threads, and their positions in `threads.lanes`."""
    handles, objects = read_handle(threads), threads.batch.launch.context.texel_objects
    for handle in np.unique(handles).tolist():
        positions = np.flatnonzero(threads.broadcast(handles == handle))
        if not isinstance(found := objects.get(handle), kind):
            actual = (
                "no live object of this context" if found is None else f"a {type(found).__name__.lower()}"
            )
            problem = f"the handle {handle:#x} is used as a {kind.__name__.lower()}, and is {actual}"
            raise FaultError(threads.lanes[positions[0]], problem)
        yield found, threads if len(positions) == len(threads.lanes) else threads.subset(positions), positions


def _why_unreadable(texture: Texture, dimensions: int, is_fetch: bool, result_type: str) -> str | None:
    texels = texture.texels
    if texture.is_linear_memory and not is_fetch:
        return "a texture over a 1-dimensional buffer can be read only with tex1Dfetch"
    if is_fetch and not texture.is_linear_memory:
        return "tex1Dfetch can read only a texture over a 1-dimensional buffer; use tex1D"
    if (dimensions == 3) != (len(texels.size) == 3):
        return f"a {len(texels.size)}-dimensional texture is read with {counted(dimensions, 'coordinate')}"
    if (
        result_type == "f32"
        and texture.reads_integers
        and texels.dtype.kind != "f"
        and texels.dtype.itemsize < 4
    ):
        return f"a texture of {texels.dtype} is read as floats, which it gives only with as_float=True"
    return None


def _fetch(threads: ActiveThreads, texels: Texels, indices: list[Lanes]) -> Lanes:
    reading = Access("global", "read", texels.dtype.itemsize, texels.channels)
    addresses = texels.address_of(indices[0] * texels.texel_bytes, *indices[1:])
    return np.array(access.load(threads, reading, addresses.astype(np.uint64))).view(texels.dtype)
