"""The instruction set, one family a file. Each handler takes a `Site` and gives the step that runs it."""

from __future__ import annotations

from rawcuda.cpu.executor.code import UnknownInstructionError, UnsupportedError
from rawcuda.cpu.executor.instructions import (  # noqa: F401 (importing one registers its handlers)
    atomic,
    barrier,
    bits,
    calls,
    compare,
    control,
    convert,
    floating,
    integer,
    memory,
    warp,
)
from rawcuda.cpu.executor.site import HANDLERS, Site
from rawcuda.cpu.executor.types import DTYPES
from rawcuda.cpu.executor.wave import Step

UNSUPPORTED = frozenset(
    """
    tex tld4 txq istypep suld sust sured suq
    mma wmma wgmma movmatrix tcgen05 tensormap
    mbarrier mapa getctarank clusterlaunchcontrol multimem
    vadd vsub vabsdiff vmin vmax vshl vshr vmad vset
    """.split()  # noqa: SIM905
)
# Parts of supported instructions that belong to those same features, or to devices after sm_90.
_UNSUPPORTED_MODIFIERS = frozenset(
    """
    bulk mbarrier shared::cluster
    f32x2 e2m1x2 e2m3x2 e3m2x2 ue8m0x2 rs oob m16n16 m8n16 m16n8
    """.split()  # noqa: SIM905
)


def lower(site: Site) -> Step:
    modifiers = site.instruction.modifiers
    if site.opcode in UNSUPPORTED or _UNSUPPORTED_MODIFIERS.intersection(modifiers):
        raise UnsupportedError
    if site.opcode not in HANDLERS:
        raise UnknownInstructionError(f"Not a name of any known instruction: '{site.opcode}'")
    last_type = next((modifier for modifier in reversed(modifiers) if modifier in DTYPES), None)
    for types, handler in HANDLERS[site.opcode]:
        if types is None or last_type in types:
            step = handler(site)
            if site.unread:
                raise UnknownInstructionError(f"Unknown modifier '.{site.unread[0]}' for '{site.opcode}'")
            return step
    raise UnknownInstructionError(f"Unexpected instruction types specified for '{site.opcode}'")
