"""The instructions that move a warp's matrices between memory and registers, or transpose them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor import access
from rawcuda.cpu.executor.access import Access
from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import Decoder, lowers
from rawcuda.cpu.executor.errors import FaultError
from rawcuda.cpu.executor.fragments import Fragment
from rawcuda.cpu.executor.instructions.memory import decode_space
from rawcuda.cpu.executor.instructions.warp import require_whole_warps
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.executor.types import pack, unpack
from rawcuda.cpu.memory import Lanes


@lowers("ldmatrix stmatrix", converges=True)
def _move_matrices(decoder: Decoder) -> Step:
    """Move 8 x 8 matrices of 16-bit values. Triton uses these to rearrange data, even without tensor cores.

    For each matrix, eight threads supply the addresses of its rows, and every thread of the warp holds two of
    its values in a register.
    """
    count, transposes = int(decoder.choice("x1", "x2", "x4")[1]), decoder.flag("trans")
    is_load = decoder.opcode == "ldmatrix"
    for required in ("sync", "aligned", "m8n8", "b16"):
        decoder.choice(required)
    vector, address = decoder.operands(2)[:: 1 if is_load else -1]
    space, base, offset, pointer = decoder.address(address, decode_space(decoder))
    registers = decoder.elements(vector, count)
    writers = [decoder.write(register, "b32") for register in registers if is_load]
    readers = [decoder.read(register, "b32") for register in registers if not is_load]
    row_access = Access(space, "read" if is_load else "write", 8, 2, pointer=pointer)
    arrange = _transposed if transposes else np.ravel
    decoder.block.writes_memory |= not is_load

    def step(threads: ActiveThreads) -> None:
        require_whole_warps(threads)
        suppliers, addresses = threads, threads.broadcast(base(threads))
        if count < 4:
            positions = np.arange(len(addresses)).reshape(-1, 32)[:, : 8 * count].ravel()
            suppliers, addresses = threads.subset(positions), addresses[positions]
        if is_load:
            rows = np.stack(access.load(suppliers, row_access, addresses, offset), axis=1)
            matrices = rows.view(np.uint32).reshape(-1, count, 32)
            for index, write in enumerate(writers):
                write(threads, arrange(matrices[:, index]))
        else:
            words = [arrange(threads.broadcast(read(threads))).reshape(-1, 32) for read in readers]
            rows = np.stack(words, axis=1).view(np.uint64).reshape(-1, 2)
            access.store(suppliers, row_access, addresses, offset, list(rows.T.copy()))

    return step


@lowers("movmatrix", converges=True)
def _transpose_matrix(decoder: Decoder) -> Step:
    for required in ("sync", "aligned", "m8n8", "trans", "b16"):
        decoder.choice(required)
    target, source = decoder.operands(2)
    read, write = decoder.read(source, "b32"), decoder.write(target, "b32")

    def step(threads: ActiveThreads) -> None:
        require_whole_warps(threads)
        write(threads, _transposed(threads.broadcast(read(threads))))

    return step


def _transposed(words: Lanes) -> Lanes:
    """Transpose the 8 x 8 matrix of 16-bit values that each run of 32 words holds."""
    return np.ravel(words).view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2).ravel().view(np.uint32)


def move_fragment(decoder: Decoder, fragment: Fragment, by_rows: bool, is_load: bool) -> Step:
    """Return the step of a `wmma.load` or a `wmma.store`. Each thread accesses only its own elements."""
    first, second, *stride = decoder.operands(2, 3)
    vector, address = (first, second) if is_load else (second, first)
    space, base, offset, pointer = decoder.address(address, decode_space(decoder))
    registers = decoder.elements(vector, fragment.register_count)
    writers = [decoder.write(register, fragment.register_type) for register in registers if is_load]
    readers = [decoder.read(register, fragment.register_type) for register in registers if not is_load]
    decoder.block.writes_memory |= not is_load

    # A *line* is a row or a column, whichever is contiguous in memory.
    lines, places = (fragment.rows, fragment.columns) if by_rows else (fragment.columns, fragment.rows)
    line_length, bits = fragment.shape[by_rows], fragment.bits
    read_stride = decoder.read(stride[0] if stride else line_length, "u32")
    alignment = min(16, line_length * bits // 8)
    # A register is one access if its elements are neighbours in memory, and else one for each element.
    per_register = lines.shape[1] // len(registers)
    accesses_per_register = 1 if lines[0, 0] == lines[0, per_register - 1] else per_register
    per_access = per_register // accesses_per_register
    moving = Access(space, "read" if is_load else "write", per_access * bits // 8, pointer=pointer)
    starts = np.stack([lines, places * bits // 8])[..., ::per_access].astype(np.uint64)
    # A fragment may repeat itself, and then each element is loaded only once.
    distinct_count = np.unique(starts[:, 0], axis=1).shape[1]

    def addresses_of(threads: ActiveThreads) -> Iterator[Lanes]:
        require_whole_warps(threads)
        start = threads.broadcast(access.add_offset(base(threads), offset)).reshape(-1, 32)
        pitch = threads.broadcast(read_stride(threads).astype(np.uint64) * bits // 8).reshape(-1, 32)
        _require_aligned(threads, start.ravel(), pitch.ravel(), alignment)
        for line, place in starts.T[:distinct_count].swapaxes(1, 2):
            yield (start + line * pitch + place).astype(start.dtype, copy=False).ravel()

    def load(threads: ActiveThreads) -> None:
        parts = [access.load(threads, moving, addresses, 0)[0] for addresses in addresses_of(threads)]
        words = [
            pack(parts[n : n + accesses_per_register]) for n in range(0, len(parts), accesses_per_register)
        ]
        for index, write in enumerate(writers):
            write(threads, words[index % len(words)])

    def store(threads: ActiveThreads) -> None:
        parts = [part for read in readers for part in unpack(read(threads), accesses_per_register)]
        for addresses, part in zip(addresses_of(threads), parts, strict=True):
            access.store(threads, moving, addresses, 0, [part])

    return load if is_load else store


def _require_aligned(threads: ActiveThreads, start: Lanes, pitch: Lanes, alignment: int) -> None:
    if (is_misaligned := (start | pitch) & alignment - 1 != 0).any():
        first = int(is_misaligned.argmax())
        problem = (
            f"the matrix at {start[first]:#x} with a stride of {pitch[first]} bytes is misaligned; "
            f"both must be multiples of {alignment}"
        )
        raise FaultError(threads.lanes[first], problem, raw.CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned")
