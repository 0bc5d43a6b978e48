"""Describes a kernel case, and runs it on either driver."""

from __future__ import annotations

import ctypes
import hashlib
import re
from typing import Any, NamedTuple

import numpy as np

import rawcuda
from rawcuda import raw

Array = Any

_KERNEL = """.version 8.7
.target {target}
.address_size 64
.entry case(.param .u64 inputs, .param .u64 outputs, .param .align 64 .b8 parameter[128]) {{
    .reg .pred p, q, first; .reg .b32 r<32>, t, block, thread, s, bar; .reg .b64 d<32>, in, out, map;
    .shared .align 1024 .b8 tile[8192]; .shared .align 8 .b64 barriers[4];
    ld.param.u64 in, [inputs]; ld.param.u64 out, [outputs]; mov.u64 map, parameter; cvta.param.u64 map, map;
    mov.u32 s, tile; mov.u32 bar, barriers; mov.u32 t, %tid.x; setp.eq.u32 first, t, 0;
    mov.u32 r0, %ctaid.z; mov.u32 r1, %nctaid.y; mov.u32 r2, %ctaid.y; mad.lo.u32 r0, r0, r1, r2;
    mov.u32 r1, %nctaid.x; mov.u32 r2, %ctaid.x; mad.lo.u32 block, r0, r1, r2;
    mov.u32 r0, %ntid.x; mad.lo.u32 thread, block, r0, t;
    {body}
}}
"""


class TensorMap(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`. The innermost dimension comes first."""

    dtype: str
    dimensions: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...] = (1,) * 5
    interleave: int = 0
    swizzle: int = 0
    promotion: int = 0
    fill: int = 0

    def arguments(self, address: int) -> tuple[Any, ...]:
        """Return the arguments that follow the map itself, for a tensor at `address`."""
        dtype = getattr(raw, f"CU_TENSOR_MAP_DATA_TYPE_{self.dtype}")
        wide = [(ctypes.c_uint64 * 6)(*numbers) for numbers in (self.dimensions, self.strides)]
        narrow = [(ctypes.c_uint32 * 6)(*numbers) for numbers in (self.box, self.steps)]
        options = self.interleave, self.swizzle, self.promotion, self.fill
        return dtype, len(self.dimensions), address, *wide, *narrow, *options


class KernelCase(NamedTuple):
    """The body of a kernel, and what it is launched with. Its result is the bytes at `out`.

    The body may use the predicates `p` and `q`, the 32-bit `r0` to `r31`, and the 64-bit `d0` to `d31`.
    `t` is the thread's index in its block, and `first` says whether that is 0. `block` and `thread` are
    indices in the grid. `s` and `bar` are the shared addresses of 8 KiB, and of room for four mbarriers.
    `map` is the generic address of the tensor map.
    """

    name: str
    body: str
    inputs: Array
    outputs: Array  # This is what the output holds before the launch.
    threads: int = 32
    grid: tuple[int, ...] = (1,)
    cluster: tuple[int, ...] | None = None
    tensor_map: TensorMap | None = None
    maps_outputs: bool = False  # This says whether the tensor is the output, and not the input.

    @property
    def text(self) -> str:
        target = "sm_90a" if "tensormap.replace" in self.body else "sm_90"
        return _KERNEL.format(target=target, body=re.sub(r";\s+", ";\n    ", self.body))


def run(ctx: rawcuda.Context, cu: raw.Api, case: KernelCase) -> Array:
    """Run a case, and return the bytes of its output. `cu` is the driver of `ctx`."""
    with (
        ctx.load(case.text.encode()) as module,
        ctx.upload(as_bytes(case.inputs)) as inputs,
        ctx.upload(as_bytes(case.outputs)) as outputs,
    ):
        encoded = raw.CUtensorMap()
        if case.tensor_map:
            tensor = outputs if case.maps_outputs else inputs
            with ctx.activate():
                cu.cuTensorMapEncodeTiled(encoded, *case.tensor_map.arguments(tensor.address))
        parameter = np.frombuffer(bytes(encoded), "V128")[0]
        kernel = module.kernels["case"]
        kernel.launch(inputs, outputs, parameter, grid=case.grid, block=case.threads, cluster=case.cluster)
        return outputs.download()


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def noise(seed: str, count: int, dtype: str = "u1") -> Array:
    """Return pseudo-random integers. They must never change, since the record holds only the results."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(count * int(dtype[1:])), f"<{dtype}").copy()


def vector(names: list[str]) -> str:
    return "{" + ", ".join(names) + "}"


def load_registers(names: list[str]) -> str:
    """Return PTX that loads registers from the thread's own row of the input."""
    return _move_registers(names, "in", "ld.global.b{bits} {name}, [d31+{offset}];")


def store_registers(names: list[str]) -> str:
    """Return PTX that stores registers in the thread's own row of the output."""
    return _move_registers(names, "out", "st.global.b{bits} [d31+{offset}], {name};")


def _move_registers(names: list[str], base: str, pattern: str) -> str:
    size = 8 if names[0].startswith("d") else 4
    moves = [pattern.format(bits=8 * size, name=name, offset=size * i) for i, name in enumerate(names)]
    return f" mad.wide.u32 d31, thread, {size * len(names)}, {base}; {' '.join(moves)} "


def wait_for_phase(parity: int = 0, barrier: str = "bar", scope: str = "cta") -> str:
    """Return PTX that waits for an mbarrier. It gives up at last, so that a wrong case cannot hang a GPU."""
    return f""" {{ mov.u32 r31, 0; again: add.u32 r31, r31, 1;
        mbarrier.test_wait.parity.acquire.{scope}.shared.b64 p, [{barrier}], {parity};
        setp.lt.and.u32 q, r31, 100000, !p; @q bra again; }} """
