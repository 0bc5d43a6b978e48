"""The cases of bulk copies, and of the copies that go through a tensor map."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tools.record import values
from tools.record.cases import expand_braces
from tools.record.kernels.case import Array, KernelCase, TensorMap, noise, vector, wait_for_phase

_SIGNAL = "mbarrier::complete_tx::bytes"
_KINDS = {"UINT8": "u8", "UINT16": "u16", "UINT32": "u32", "INT32": "s32", "UINT64": "u64", "INT64": "s64"}
_KINDS |= {"FLOAT16": "f16", "BFLOAT16": "bf16", "FLOAT32": "f32", "FLOAT64": "f64"}
_KINDS |= dict.fromkeys(("FLOAT32_FTZ", "TFLOAT32", "TFLOAT32_FTZ"), "f32")
_REDUCTIONS = [
    "{add|min|max}.{u32|s32|u64}",
    "{min|max}.{s64|f16|bf16}",
    "{inc|dec}.u32",
    "{and|or|xor}.b{32|64}",
    "add.{f32|f64|noftz.f16|noftz.bf16}",
]
_MATRIX = TensorMap("UINT16", (72, 20), (160,), (16, 4))
# Each of these is a map, the corner of the box, and where in the tile the box is.
_BOXES: list[tuple[TensorMap, tuple[int, ...], int]] = [
    *((_MATRIX, corner, 0) for corner in ((8, 3), (64, 18), (-8, -1), (80, 0))),
    (_MATRIX._replace(dimensions=(67, 20)), (56, 1), 0),
    (TensorMap("UINT32", (50,), (), (24,)), (32,), 128),
    (TensorMap("UINT8", (40, 5, 4), (48, 256), (32, 3, 2)), (16, 3, 1), 0),
    (TensorMap("UINT64", (4, 3, 3, 3), (32, 96, 288), (2, 2, 2, 2)), (2, 1, 2, 0), 0),
    (TensorMap("INT32", (8, 2, 3, 2, 3), (32, 64, 192, 384), (4, 2, 2, 1, 2)), (4, 0, 1, 1, 2), 0),
    *((_MATRIX._replace(box=(16, 7), steps=steps), (8, 14), 0) for steps in ((1, 2), (1, 3))),
    *(
        (_MATRIX._replace(box=(width, 10), swizzle=swizzle), (16, 12), offset)
        for swizzle in (1, 2, 3)
        for width, offset in ((8 << swizzle, 0), (8 << swizzle, 384), (4 << swizzle, 0))
    ),
    (_MATRIX._replace(box=(24, 10), swizzle=3), (16, 12), 0),
]


def bulk_cases() -> Iterator[KernelCase]:
    words = noise("words", 512)
    for space in ("cluster", "cta"):
        copy = f"cp.async.bulk.shared::{space}.global.{_SIGNAL} [s+32], [in+16], 208, [bar];"
        yield KernelCase(
            copy, _load(f"cp.async.bulk.prefetch.L2.global [in], 64; {copy}", 208, 256), words, _room(256)
        )
    copy = "cp.async.bulk.global.shared::cta.bulk_group [out+48], [s+16], 160;"
    yield KernelCase(copy, _store(copy, 256), words, np.zeros(256, "u1"))
    for pattern in _REDUCTIONS:
        for operation in expand_braces(pattern):
            old, new = _operands(operation.split(".")[-1])
            copy = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.{operation} [out], [s], {new.nbytes};"
            yield KernelCase(copy, _store(copy, new.nbytes), new, old)


def tensor_load_cases() -> Iterator[KernelCase]:
    for tensor, corner, offset in _BOXES:
        yield _tensor_load(tensor, corner, offset, _counting(tensor))
    yield _tensor_load(_MATRIX._replace(steps=(2, 1)), (8, 3), 0, _counting(_MATRIX))
    for dtype, kind in _KINDS.items():
        if kind in values.FLOATS:
            data = values.inputs([kind], 256)[0].astype(f"u{_size(dtype)}")
            yield _tensor_load(TensorMap(dtype, (240,), (), (256,), fill=1), (0,), 0, data)
    yield _replaced_map()


def tensor_store_cases() -> Iterator[KernelCase]:
    for tensor, corner, offset in _BOXES:
        if min(corner) >= 0:
            yield _tensor_store("cp", "", tensor, corner, offset, _counting(tensor), np.zeros(4096, "u1"))
    for form in (
        *expand_braces("{add|min|max} {UINT32|INT32|UINT64|FLOAT16|BFLOAT16}"),
        *expand_braces("add {FLOAT32|FLOAT32_FTZ|TFLOAT32|FLOAT64}"),
        *expand_braces("{inc|dec|and|or|xor} UINT32"),
    ):
        operation, dtype = form.split()
        old, new = _operands(_KINDS[dtype])
        yield _tensor_store(
            "cp.reduce", f".{operation}", TensorMap(dtype, (56,), (), (64,)), (0,), 0, new, old
        )
    for dtype in ("FLOAT32_FTZ", "TFLOAT32"):
        old, new = _operands("f32")
        yield _tensor_store("cp", "", TensorMap(dtype, (64,), (), (64,)), (0,), 0, new, old)


def _tensor_load(tensor: TensorMap, corner: tuple[int, ...], offset: int, data: Array) -> KernelCase:
    steps = 1, *tensor.steps[1:]  # A GPU ignores the innermost one.
    lengths = [-(-length // step) for length, step in zip(tensor.box, steps, strict=False)]
    copy = f"""cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.tile.{_SIGNAL}
        [s+{offset}], [map, {vector(list(map(str, corner)))}], [bar]; prefetch.tensormap [map];"""
    body = _load(copy, math.prod(lengths) * _size(tensor.dtype), 2048)
    return KernelCase(
        f"load {corner} to {offset} {tuple(tensor)}", body, data, _room(2048), tensor_map=tensor
    )


def _tensor_store(
    opcode: str,
    operation: str,
    tensor: TensorMap,
    corner: tuple[int, ...],
    offset: int,
    new: Array,
    old: Array,
) -> KernelCase:
    copy = f"""{opcode}.async.bulk.tensor.{len(corner)}d.global.shared::cta{operation}.tile.bulk_group
        [map, {vector(list(map(str, corner)))}], [s+{offset}];"""
    name = f"store{operation} {corner} from {offset} {tuple(tensor)}"
    return KernelCase(name, _store(copy, new.nbytes), new, old, tensor_map=tensor, maps_outputs=True)


def _replaced_map() -> KernelCase:
    """Return a case that builds its map in shared memory, as Triton does."""
    fields = ["global_address.b64 in", "rank.b32 1", "elemtype.b32 1", "interleave_layout.b32 0"]
    fields += ["swizzle_mode.b32 1", "fill_mode.b32 0", "global_stride.b64 0, 160"]
    for name, numbers in {"box_dim": (16, 8), "global_dim": (72, 20), "element_stride": (1, 1)}.items():
        fields += [f"{name}.b32 {axis}, {number}" for axis, number in enumerate(numbers)]
    body = "mad.lo.u32 r0, t, 4, s; st.shared.b32 [r0+4096], 0; bar.warp.sync -1; add.u32 r1, s, 4096;"
    for field in fields:
        name, kind, operands = field.replace(".", " ").split(" ", 2)
        body += f" @first tensormap.replace.tile.{name}.shared::cta.b1024.{kind} [r1], {operands};"
    body += """ bar.warp.sync -1; add.u64 d5, in, 3968;
        tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
            [d5], [r1], 128;
        cvta.global.u64 d5, d5; fence.proxy.tensormap::generic.acquire.gpu [d5], 128;"""
    copy = f"cp.async.bulk.tensor.2d.shared::cluster.global.{_SIGNAL} [s], [d5, {{64, 14}}], [bar];"
    return KernelCase("tensormap.replace", body + _load(copy, 256, 512), _counting(_MATRIX), _room(512))


def _load(copy: str, expected: int, size: int) -> str:
    """Return a body that copies into the tile. It outputs `size` bytes of it, and if the copy ended."""
    return f"""{_each_word(size, "st.shared.b32 [r1], -1;")}
        @first mbarrier.init.shared.b64 [bar], 1; fence.proxy.async; bar.sync 0;
        @!first bra issued; mbarrier.arrive.expect_tx.shared.b64 _, [bar], {expected}; {copy}
        issued: {wait_for_phase()} selp.b32 r3, 1, 0, p; @first st.global.b32 [out+{size}], r3;
        {_each_word(size, "ld.shared.b32 r2, [r1]; add.u64 d0, d0, out; st.global.b32 [d0], r2;")}"""


def _store(copy: str, size: int) -> str:
    """Return a body that fills `size` bytes of the tile from the input, and then copies out of it."""
    fill = _each_word(size, "add.u64 d0, d0, in; ld.global.b32 r2, [d0]; st.shared.b32 [r1], r2;")
    return f"""{fill}
        fence.proxy.async.shared::cta; bar.sync 0; @!first ret;
        {copy} cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""


def _each_word(size: int, step: str) -> str:
    """Return a loop over the tile's words. `d0` is the offset of one, and `r1` is its address."""
    return f""" {{ shl.b32 r0, t, 2; next: add.u32 r1, r0, s; cvt.u64.u32 d0, r0; {step}
        add.u32 r0, r0, 128; setp.lt.u32 q, r0, {size}; @q bra next; }} """


def _room(size: int) -> Array:
    return np.zeros(size + 4, "u1")


def _size(dtype: str) -> int:
    return int(_KINDS[dtype].lstrip("bsuf")) // 8


def _counting(tensor: TensorMap) -> Array:
    size = _size(tensor.dtype)
    return np.arange(1, 1 + 4096 // size).astype(f"u{size}")


def _operands(kind: str) -> Array:
    """Return 64 values that are in memory, and 64 that are combined with them."""
    pairs = values.inputs([kind, kind], 640)[:, ::10]
    return pairs.astype(f"u{values.width(kind) // 8}")
