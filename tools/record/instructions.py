"""Runs instruction cases on either driver. Each case is a kernel, and each thread has one set of inputs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import rawcuda
from tools.record import values
from tools.record.cases import Case

BLOCK = 64

_KERNEL = """
.entry case{number}(.param .u64 inputs, .param .u64 outputs) {{
    .reg .pred p; .reg .b16 g, h; .reg .b32 t, index, count;
    .reg .b64 w, source, step, global_slot, shared_slot;
    .shared .align 8 .b8 slots[{shared_bytes}];
    {declarations}
    mov.u32 t, %tid.x; mov.u32 index, %ctaid.x; mov.u32 count, %nctaid.x;
    cvta.shared.u64 shared_slot, slots; mad.wide.u32 shared_slot, t, 8, shared_slot;
    mad.lo.u32 index, index, {block}, t; mul.wide.u32 step, count, {shared_bytes};
    ld.param.u64 source, [inputs]; mad.wide.u32 source, index, 8, source;
    ld.param.u64 global_slot, [outputs]; mad.wide.u32 global_slot, index, 8, global_slot;
    {loads}
    {text};
    {store}
}}
"""


def module_text(cases: list[Case]) -> str:
    return ".version 8.1\n.target sm_90\n.address_size 64\n" + "".join(map(_kernel, range(len(cases)), cases))


def inputs_of(case: Case, extra: int = 0) -> values.Bits:
    return values.inputs(case.operands, (256 if len(case.operands) == 1 else 640) + extra)


def run(ctx: rawcuda.Context, cases: list[Case], extra: int = 0) -> Iterator[values.Bits]:
    """Yield the results of each case. `extra`, a multiple of BLOCK, adds threads with more random inputs."""
    with ctx.load(module_text(cases).encode()) as module:
        for number, case in enumerate(cases):
            operands = inputs_of(case, extra)
            with ctx.upload(operands) as inputs, ctx.upload(np.zeros_like(operands[0])) as outputs:
                module.kernels[f"case{number}"].launch(
                    inputs, outputs, grid=len(outputs) // BLOCK, block=BLOCK
                )
                yield outputs.download()


def _kernel(number: int, case: Case) -> str:
    declarations, loads = [], []
    for name, kind in zip("dabce", (case.result, *case.operands), strict=False):
        bits = f"b{values.width(kind)}"
        declarations.append(f".reg .{'pred' if kind == 'pred' else bits} {name};")
        load = (
            f"ld.b32 t, [source]; setp.ne.u32 {name}, t, 0;"
            if kind == "pred"
            else f"ld.{bits} {name}, [source];"
        )
        loads.append(f"{load} add.u64 source, source, step;")
    if case.result == "pred":
        store = "selp.b32 t, 1, 0, d; st.b32 [global_slot], t;"
    else:
        store = f"st.b{values.width(case.result)} [global_slot], d;"
    return _KERNEL.format(
        number=number,
        block=BLOCK,
        shared_bytes=8 * BLOCK,
        declarations=" ".join(declarations),
        loads=" ".join(loads[1:]),
        text=case.text,
        store=store,
    )
