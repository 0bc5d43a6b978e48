"""Each memory instruction is decoded into an `Access`, which the executor checks in one place."""

import numpy as np
import pytest

from rawcuda.cpu.executor import access
from tests.support import once


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("ld.global.nc.v2.u32 {r, r}, [p]", ("global", "read", 4, 2, "weak", None)),
        ("ld.acquire.gpu.u32 r, [p]", ("generic", "read", 4, 1, "acquire", "gpu")),
        ("st.volatile.shared::cta.u16 [cell], r", ("shared", "write", 2, 1, "volatile", None)),
        ("st.release.cta.global.u32 [p], r", ("global", "write", 4, 1, "release", "cta")),
        ("atom.global.add.u32 r, [p], 1", ("global", "atomic update", 4, 1, "relaxed", "gpu")),
        ("red.release.sys.add.u64 [p], 1", ("generic", "atomic update", 8, 1, "release", "sys")),
    ],
)
def test_an_access_has_its_space_order_and_scope(cpu, monkeypatch, instruction, expected):
    seen, locate = [], access.locate
    monkeypatch.setattr(
        access, "locate", lambda *arguments: seen.append(arguments[1][:6]) or locate(*arguments)
    )
    text = f""".version 8.0 .target sm_90 .address_size 64 .shared .u32 cell;
        .entry k(.param .u64 x) {{ .reg .b64 p; .reg .b32 r; ld.param.u64 p, [x]; {instruction}; }}"""
    once(cpu.load(text.encode()).kernels["k"], cpu.alloc(1, np.int64))
    cpu.synchronize()
    assert seen[1:] == [expected]
