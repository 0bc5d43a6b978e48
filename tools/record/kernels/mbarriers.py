"""The cases of `mbarrier`. In most of them, one thread takes some steps and notes the phase after each."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tools.record.kernels.case import KernelCase, noise, store_registers, wait_for_phase

_COUNT = " mbarrier.pending_count.b64 r3, d0;"
_STEPS = {
    "init": "mbarrier.init.shared.b64 [bar], {};",
    "arrive": "mbarrier.arrive.shared.b64 d0, [bar], {};",
    "drop": "mbarrier.arrive_drop.shared.b64 d0, [bar], {};",
    "stay": "mbarrier.arrive.noComplete.shared.b64 d0, [bar], {};" + _COUNT,
    "drop_stay": "mbarrier.arrive_drop.noComplete.shared.b64 d0, [bar], {};" + _COUNT,
    "expect": "mbarrier.expect_tx.relaxed.cta.shared.b64 [bar], {};",
    "complete": "mbarrier.complete_tx.relaxed.cta.shared.b64 [bar], {};",
    "arrive_expect": "mbarrier.arrive.expect_tx.shared.b64 d0, [bar], {};",
    "drop_expect": "mbarrier.arrive_drop.expect_tx.shared.b64 d0, [bar], {};",
    "generic": "cvta.shared.u64 d1, barriers; mbarrier.arrive.release.cta.b64 d0, [d1], {};",
    "again": "mbarrier.inval.shared.b64 [bar]; mbarrier.init.shared.b64 [bar], {};",
}
_SCRIPTS = [
    "init 1, arrive 1, arrive 1, arrive 1",
    "init 3, arrive 1, generic 1, arrive 1, arrive 2, arrive 1, arrive 3",
    "init 9, stay 1, stay 3, stay 2, arrive 3, stay 4",
    "init 4, drop 1, arrive 3, arrive 2, arrive 1, drop 2, arrive 1, arrive 1",
    "init 6, drop_stay 2, stay 1, arrive 3, stay 1, arrive 3",
    "init 1, arrive_expect 64, complete 16, complete 48, arrive 1",
    "init 2, arrive 1, expect 32, arrive 1, expect 8, complete 40",
    "init 2, arrive 1, complete 32, arrive_expect 32, arrive 2",
    "init 1, arrive 1, complete 32, arrive 1, expect 32",
    "init 2, drop_expect 16, arrive 1, complete 16, arrive 1",
    "init 1, arrive 1, again 2, arrive 1, arrive 1",
    "init 1048575, stay 1048574, arrive_expect 1048575, complete 1048575",
]
_NOTE = """mbarrier.test_wait.parity.shared.b64 p, [bar], 0; selp.b32 r0, 1, 0, p;
    mbarrier.try_wait.parity.shared.b64 p, [bar], 1, 100; selp.b32 r1, 1, 0, p;"""
_NOTE_TOKEN = "mbarrier.test_wait.shared.b64 p, [bar], d0; selp.b32 r2, 1, 0, p;"


def cases() -> Iterator[KernelCase]:
    for script in _SCRIPTS:
        steps, body = script.split(", "), "mov.b32 r2, 0; mov.b32 r3, 0;"
        for index, step in enumerate(steps):
            name, number = step.split()
            body += f" {_STEPS[name].format(number)} {_NOTE} {_NOTE_TOKEN if index else ''}"
            body += f" st.global.v4.b32 [out+{16 * index}], {{r0, r1, r2, r3}};"
        yield KernelCase(script, body, np.zeros(1), np.zeros((len(steps), 4), "u4"), threads=1)

    for arrival in (
        "arrive.noinc.shared.b64 [bar];",
        "arrive.shared.b64 [bar]; mbarrier.arrive.shared.b64 _, [bar];",
    ):
        body = f"""@first mbarrier.init.shared.b64 [bar], 64; bar.sync 0;
            mad.lo.u32 r0, t, 4, s; mad.wide.u32 d0, t, 4, in; cp.async.ca.shared.global [r0], [d0], 4;
            cp.async.mbarrier.{arrival} {wait_for_phase()}
            xor.b32 r0, r0, 252; ld.shared.b32 r1, [r0]; selp.b32 r2, 1, 0, p;
            {store_registers(["r1", "r2"])}"""
        yield KernelCase(f"cp.async.mbarrier.{arrival}", body, noise("words", 256), np.zeros(128, "u4"), 64)
