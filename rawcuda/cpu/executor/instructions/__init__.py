"""The instruction set, with one file for each family of instructions.

A handler, registered with `@lowers`, is called once when a module is loaded. It takes the instruction's
`Decoder`, and returns the closure that runs the instruction.
"""

from __future__ import annotations

from rawcuda.cpu.executor.code import Step
from rawcuda.cpu.executor.decoder import HANDLERS, Decoder
from rawcuda.cpu.executor.errors import UnknownInstructionError, UnsupportedError
from rawcuda.cpu.executor.instructions import (  # noqa: F401 (importing a module registers its handlers)
    async_copy,
    atomic,
    barrier,
    bits,
    bulk_copy,
    calls,
    cluster,
    compare,
    control,
    convert,
    floating,
    integer,
    matrix_moves,
    mbarrier,
    memory,
    tensor_copy,
    tensor_cores,
    textures,
    video,
    warp,
)
from rawcuda.cpu.executor.types import DTYPES

_UNSUPPORTED_OPCODES = frozenset({"istypep", "sured", "wgmma", "tcgen05", "clusterlaunchcontrol", "multimem"})
# These modifiers of supported opcodes belong to devices newer than sm_90.
_UNSUPPORTED_MODIFIERS = frozenset(
    """
    f32x2 e2m1x2 e2m3x2 e3m2x2 ue8m0x2 rs oob m16n16 m8n16 m16n8 cp_mask
    """.split()  # noqa: SIM905
)


def lower(decoder: Decoder) -> Step:
    """Return the step that runs an instruction. Raises InvalidPtxError or UnsupportedError if there is none.

    The messages have the wording of ptxas, so that a search for them finds the same advice.
    """
    opcode, modifiers = decoder.opcode, decoder.instruction.modifiers
    if opcode in _UNSUPPORTED_OPCODES or _UNSUPPORTED_MODIFIERS.intersection(modifiers):
        raise UnsupportedError
    if opcode not in HANDLERS:
        raise UnknownInstructionError(f"Not a name of any known instruction: '{opcode}'")
    last_type = next((modifier for modifier in reversed(modifiers) if modifier in DTYPES), None)
    variant = HANDLERS.get(".".join([opcode, *modifiers[:1]]))
    for types, handler in variant or HANDLERS[opcode]:
        if types is None or last_type in types:
            step = handler(decoder)
            if decoder.unread:
                raise UnknownInstructionError(f"Unknown modifier '.{decoder.unread[0]}' for '{opcode}'")
            return step
    raise UnknownInstructionError(f"Unexpected instruction types specified for '{opcode}'")
