"""The cases of the 128-bit atomics, and of the scalar video instructions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tools.record import values
from tools.record.cases import expand_braces
from tools.record.kernels.case import KernelCase, load_registers, noise, store_registers

_TYPES = "{u32.u32.u32|s32.s32.s32|u32.s32.u32|s32.u32.s32}"
_SHIFT_TYPES = "{u32.u32|s32.s32|u32.s32|s32.u32}.u32"
_VIDEO = [
    *(
        pattern
        for name in ("vadd", "vsub", "vabsdiff", "vmin", "vmax")
        for pattern in (
            f"{name}.{_TYPES}{{.sat|}} D, A, B",
            f"{name}.{_TYPES}{{.add|.sat.min|.max}} D, A.b1, B.h1, C",
            f"{name}.{_TYPES}{{.sat D.b2| D.h1|.sat D.h0}}, A.h0, B.b3, C",
        )
    ),
    f"vadd.{_TYPES}{{.sat.add|.min|.max|.sat.max}} D, A, B, C",
    f"vsub.{_TYPES}{{.sat|}} D.{{b0|b1|b3|h1}}, A, B, C",
    *(
        pattern
        for name in ("vshl", "vshr")
        for pattern in (
            f"{name}.{_SHIFT_TYPES}{{.sat|}}.{{clamp|wrap}} D, A, B",
            f"{name}.{_SHIFT_TYPES}{{.clamp.add D|.sat.wrap.max D|.sat.wrap D.h0}}, A.h1, B.b0, C",
        )
    ),
    f"vmad.{_TYPES}{{.po|}}{{.sat|}}{{.shr7|.shr15|}} D, A, B, C",
    f"vmad.{_TYPES}{{.sat|.shr7|.sat.shr15}} D, {{A.h1, B.b2, C|-A.h0, B.h1, C|A.b0, B.h0, -C|-A, -B, C}}",
    f"v{{sub|absdiff|min|max}}.{_TYPES}{{.min|.sat.max}} D, A, B, C",
    f"vshr.{_SHIFT_TYPES}{{.wrap.min D|.sat.clamp.max D|.sat.wrap D.b1|.wrap D.h1}}, A, B, C",
    "vset.{u32|s32}.u32.ge{.min D|.max D| D.h0}, A, B, C",
    f"vmad.{_TYPES}{{.sat|.shr15}} D, {{-A, B, C|A, B, -C}}",
    "vset.{u32.u32|s32.s32|u32.s32}.{eq|ne|lt|le|gt|ge} D, A, B",
    "vset.{u32|s32}.s32.lt{.add D|.min D|.max D| D.b1| D.h1}, A.b2, B.h0, C",
]


def video_cases(step: int = 8) -> Iterator[KernelCase]:
    """Yield a kernel for each pattern. A thread's row of the output has a result for each of its forms."""
    inputs = values.inputs(("b32",) * 3, 512).T[::step].astype("u4")
    threads = len(inputs)
    for pattern in _VIDEO:
        forms = list(expand_braces(pattern))
        body = f"{load_registers(['r0', 'r1', 'r2'])} mad.wide.u32 d0, t, 4, out;"
        for index, form in enumerate(forms):
            text = form.translate(str.maketrans({"A": "r0", "B": "r1", "C": "r2", "D": "r3"}))
            body += f" {text}; st.global.b32 [d0+{4 * threads * index}], r3;"
        yield KernelCase(pattern, body, inputs, np.zeros((len(forms), threads), "u4"), threads)


def atomic_cases() -> Iterator[KernelCase]:
    # A row is the value in memory, the one to compare with, and the new one. Their halves are often equal.
    inputs = noise("wide", 32 * 6, "u8").reshape(32, 6)
    inputs[:16, 2], inputs[::2, 3] = inputs[:16, 0], inputs[::2, 1]
    start = f"""{{ .reg .b128 old, expected, new; {load_registers([f"d{index}" for index in range(6)])}
        mov.b128 old, {{d0, d1}}; mov.b128 expected, {{d2, d3}}; mov.b128 new, {{d4, d5}};"""
    end = (
        f"mov.b128 {{d0, d1}}, old; mov.b128 {{d2, d3}}, new; {store_registers(['d0', 'd1', 'd2', 'd3'])} }}"
    )
    places = {
        ".global": "mad.wide.u32 d6, t, 32, out;",
        ".shared": "mov.u64 d6, tile; mad.wide.u32 d6, t, 16, d6;",
        "": "cvta.shared.u64 d6, tile; mad.wide.u32 d6, t, 16, d6;",
    }
    for space, place in places.items():
        for atomic in expand_braces(f"atom{space}.{{exch.b128 old, [d6]|cas.b128 old, [d6], expected}}, new"):
            access = f"st.relaxed.gpu{space}.b128 [d6], old; {atomic}; ld.acquire.gpu{space}.b128 new, [d6];"
            yield KernelCase(atomic, f"{start} {place} {access} {end}", inputs, np.zeros((32, 4), "u8"))
