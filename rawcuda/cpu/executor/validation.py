"""Refuses declarations that the PTX parser can read but that ptxas, and so a GPU's driver, rejects."""

from __future__ import annotations

import re

from rawcuda.cpu.executor.errors import InvalidPtxError
from rawcuda.ptx import Description, Function, Parameter, Variable

_MAX_PARAMETER_BYTES = 32_764
# This smaller limit holds before PTX 8.1, and for targets before sm_70.
_MAX_OLD_PARAMETER_BYTES = 4352


def check_kernel(kernel: Function, module: Description) -> None:
    """Raise InvalidPtxError if a kernel's parameters or launch directives are not allowed."""
    for parameter in kernel.parameters:
        if parameter.space != "param" or parameter.type == "pred" or not parameter.nbytes:
            raise InvalidPtxError(
                f"parameter '{parameter.name}' of kernel '{kernel.name}' must be a .param of known size"
            )
        _check_alignment(parameter)
    architecture = re.search(r"\d{1,4}", module.target[0])
    is_old = module.version < (8, 1) or not architecture or int(architecture[0]) < 70
    limit = _MAX_OLD_PARAMETER_BYTES if is_old else _MAX_PARAMETER_BYTES
    used = max((parameter.offset + parameter.nbytes for parameter in kernel.parameters), default=0)
    if used > limit:
        advice = f"; PTX 8.1 with sm_70 or later allows {_MAX_PARAMETER_BYTES:,}" if is_old else ""
        raise InvalidPtxError(
            f"Entry function '{kernel.name}' uses too much parameter space "
            f"({used:,} bytes, and the limit is {limit:,}{advice})"
        )
    block_sizes = [kernel.directives[name] for name in ("maxntid", "reqntid") if name in kernel.directives]
    if len(block_sizes) > 1:
        raise InvalidPtxError(f"kernel '{kernel.name}' has both .maxntid and .reqntid; keep one of them")
    if block_sizes and 0 in block_sizes[0]:
        raise InvalidPtxError(f"kernel '{kernel.name}' asks for a block size of 0")


def check_variable(variable: Variable) -> None:
    """Raise InvalidPtxError if a variable's type, size, alignment or initialiser is not allowed."""
    name, is_extern = variable.name, variable.linkage == "extern"
    _check_alignment(variable)
    if variable.type == "pred" and variable.space != "reg":
        raise InvalidPtxError(f"Predicate variable '{name}' must be in register state space")
    if variable.shape[:1] == (0,) and variable.space in ("global", "const") and not is_extern:
        raise InvalidPtxError(f"array '{name}' has no length; give it one, or declare it .extern")
    if variable.initializer is None:
        return
    if is_extern or variable.space not in ("global", "const"):
        kind = "extern" if is_extern else variable.space
        raise InvalidPtxError(f"No initial value is allowed for the .{kind} variable '{name}'")
    if variable.type[0] in "us" and any(isinstance(value, float) for value in variable.initializer):
        raise InvalidPtxError(
            f"Initial value type mismatch: '{name}' is .{variable.type}, and is given a float"
        )


def _check_alignment(declaration: Variable | Parameter) -> None:
    if declaration.alignment.bit_count() != 1:
        raise InvalidPtxError(
            f"the alignment of '{declaration.name}' must be a power of two, got {declaration.alignment}"
        )
