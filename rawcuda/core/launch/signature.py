"""Works out a kernel's parameters from its mangled name, its PTX and the driver."""

from __future__ import annotations

from collections.abc import Sequence

from rawcuda.core.launch.parameters import Parameter, parameter_for
from rawcuda.core.loading.loaded_module import LoadedModule
from rawcuda.core.types.cxx import CxxType, read_type
from rawcuda.errors import ArgumentError, DriverError
from rawcuda.ptx import Parameter as Declared
from rawcuda.text import counted


def parameters_of(
    module: LoadedModule, symbol: str, function: int, stated: list[CxxType] | None
) -> list[Parameter]:
    """Return a kernel's parameters. `stated` has the types that a user gave, which must all fit."""
    name, declaration = module.source_name(symbol), module.kernel_declaration(symbol)
    types = stated if stated is not None or name.parameters is None else [*map(read_type, name.parameters)]
    declared: Sequence[Declared] | None = declaration[0].parameters if declaration else None
    sizes = (
        [parameter.nbytes for parameter in declared]
        if declared is not None
        else module.parameter_sizes(function)
    )
    if sizes is None:
        if types is None or not all(cxx.nbytes for cxx in types):
            raise DriverError(
                f"the parameter sizes of {name.short} are unknown: only a driver for "
                "CUDA 12.4 or later reads them from a cubin. Load PTX, or state them with kernel.typed()"
            )
        sizes = [cxx.nbytes or 0 for cxx in types]

    if types is not None and len(types) != len(sizes):
        if stated is not None:
            raise _stated_error(name.short, f"it has {counted(len(sizes), 'parameter')}, not {len(types)}")
        types = None
    parameters = []
    for index, nbytes in enumerate(sizes):
        in_ptx, cxx = declared[index] if declared else None, types[index] if types else None
        if cxx and (mismatch := _mismatch(cxx, nbytes, in_ptx)):
            if stated is not None:
                raise _stated_error(name.short, f"parameter {index + 1} {mismatch}")
            # For example, it was compiled where `long` has another size. The others keep their types.
            cxx = None
        parameters.append(parameter_for(nbytes, in_ptx, cxx))
    return parameters


def _mismatch(cxx: CxxType, nbytes: int, declared: Declared | None) -> str | None:
    """Say why a C++ type cannot be that of a parameter, or return None if it can."""
    if cxx.nbytes not in (None, nbytes):
        return f"has {counted(nbytes, 'byte')}, but {cxx.text} has {cxx.nbytes}"
    if declared and cxx.nbytes and not cxx.lanes and declared.type[0] in "usf" and nbytes > 2:
        is_float = not cxx.stars and cxx.scalar is not None and cxx.scalar.kind == "f"
        if is_float != (declared.type[0] == "f"):
            return f"is .{declared.type}, which {cxx.text} is not"
    return None


def _stated_error(kernel: str, problem: str) -> ArgumentError:
    return ArgumentError(f"the stated types do not fit {kernel}: {problem}")
