"""The resource of a loaded image, which a module, its kernels and its globals all keep alive."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_size_t, c_uint
from functools import cached_property, partial
from typing import NamedTuple

from rawcuda import raw
from rawcuda.core.device import Device
from rawcuda.core.lifetime.context_state import ContextState
from rawcuda.core.lifetime.deferred_release import collect
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.loading.cubin import is_relocatable
from rawcuda.core.loading.global_pointers import GlobalSymbol, ModuleWithPointers
from rawcuda.core.loading.image import Binary
from rawcuda.core.loading.jit import JitOptions, load_image
from rawcuda.ptx import Description, Function, Variable
from rawcuda.ptx.names import SourceName, source_name
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import Source
from rawcuda.raw.calls import succeeds


class CompilerReport(NamedTuple):
    """What the C++ compiler said about a module, beyond what is in its image."""

    log: str = ""
    instances: Mapping[str, str] = {}  # This maps each template instance, as it was spelled, to its symbol.
    # This has each kernel's source name and parameter types, which the symbol of an `extern "C"` one lacks.
    names: Mapping[str, tuple[str, Sequence[str] | None]] = {}
    # This has a cubin's kernels and the block sizes that they require, so that the cubin need not be read.
    kernels: Mapping[str, Sequence[int] | None] = {}


class LoadedModule(ModuleWithPointers):
    """A `CUmodule`, and what its image says about its kernels and globals."""

    def __init__(
        self, context: Resource, image: Source | Binary, options: JitOptions, report: CompilerReport
    ) -> None:
        state, self.report = context.state, report
        self._symbol_of_function: dict[int | None, str] = {}
        self.description: Description | None = None
        with context.activated() as cu:
            collect(state)
            self.image = image if isinstance(image, Source) else _for_device(state.device, image, options)
            self.handle, self.log = load_image(state.device, self.image, options)
            super().__init__(context, image.name, partial(state.call, cu.cuModuleUnload, self.handle))
        state.part(_Modules).add(self)

    def read_description(self) -> None:
        """Parse the PTX. This comes after the load, because the driver describes a mistake in it better."""
        if not isinstance(self.image, Binary):
            self.description = describe(self.image)

    @property
    def lists_globals(self) -> bool:
        """Whether `symbols` has all the globals, and not only those that were asked for by name."""
        return not isinstance(self.image, Binary) or self.image.variables is not None

    def source_name(self, symbol: str) -> SourceName:
        """Return a symbol's name in the source, with its C++ parameter types if they are known."""
        if symbol not in self.report.names:
            return source_name(symbol)
        short, types = self.report.names[symbol]
        return SourceName(short, None if types is None else tuple(types))

    def kernel_declaration(self, symbol: str) -> tuple[Function, Description] | None:
        """Return a kernel's declaration and the PTX that it is in, or None if no PTX declares it."""
        for description in self.descriptions:
            if function := description.kernels.by_symbol.get(symbol):
                return function, description
        return None

    def required_block(self, symbol: str) -> Sequence[int] | None:
        """Return the only block size with which a kernel can be launched, if the image states one."""
        if symbol in self.report.kernels:
            return self.report.kernels[symbol]
        if isinstance(self.image, Binary):
            return self.image.symbols.required_blocks.get(symbol) if self.image.symbols else None
        declared = self.kernel_declaration(symbol)
        return declared[0].directives.get("reqntid") if declared else None

    @property
    def descriptions(self) -> Sequence[Description]:
        """The descriptions of the PTX that the module was loaded, compiled or linked from."""
        return self.image.origins if isinstance(self.image, Binary) else [*filter(None, [self.description])]

    @cached_property
    def symbols(self) -> dict[str, GlobalSymbol]:  # type: ignore[override, unused-ignore]
        variables = (
            variable for described in self.descriptions for variable in described.globals.by_symbol.values()
        )
        declared: dict[str, Variable | None] = {
            v.name: v for v in variables if v.space in ("global", "const") and v.nbytes
        }
        if isinstance(self.image, Binary):
            declared = {symbol: declared.get(symbol) for symbol in self.image.variables or ()}
        found = (self.find_global(symbol, declaration) for symbol, declaration in declared.items())
        return {place.symbol: place for place in found if place}

    def find_global(self, symbol: str, declaration: Variable | None = None) -> GlobalSymbol | None:
        address, nbytes = raw.CUdeviceptr(), c_size_t()
        if self._look_up("cuModuleGetGlobal", address, nbytes, self.handle, symbol.encode()):
            return GlobalSymbol(symbol, address.value, nbytes.value, declaration)
        return None

    def find_function(self, symbol: str) -> int | None:
        handle = raw.CUfunction()
        if not self._look_up("cuModuleGetFunction", handle, self.handle, symbol.encode()):
            return None
        self._symbol_of_function[handle.value] = symbol
        return handle.value

    def kernel_symbols(self) -> list[str] | None:
        """Return the symbols of the kernels, or None if neither the image nor the driver can list them."""
        if self.report.kernels:
            return list(self.report.kernels)
        if self.description:
            return [kernel.name for kernel in self.description.kernels.by_symbol.values() if kernel.has_body]
        assert isinstance(self.image, Binary)
        if self.image.kernels is not None or not self.state.cu.supports("cuModuleEnumerateFunctions"):
            return self.image.kernels
        with self.activated() as cu:
            cu.cuModuleGetFunctionCount(count := c_uint(), self.handle)
            cu.cuModuleEnumerateFunctions(handles := (raw.CUfunction * count.value)(), count, self.handle)
            names = [c_char_p() for _ in handles]
            for name, handle in zip(names, handles, strict=True):
                cu.cuFuncGetName(name, handle)
            return [(name.value or b"").decode() for name in names]

    def parameter_sizes(self, function: int) -> list[int] | None:
        """Ask the driver for the size of each parameter.

        Return None if it is older than CUDA 12.4, and cannot say.
        """
        if not self.state.cu.supports("cuFuncGetParamInfo"):
            return None
        sizes, offset, size = [], c_size_t(), c_size_t()
        # Asking until the driver refuses works too, but compute-sanitizer reports the refusal as an error.
        defined = self.image.symbols if isinstance(self.image, Binary) else None
        count = defined.parameter_counts.get(self._symbol_of_function[function]) if defined else None
        for index in itertools.islice(itertools.count(), count):
            if not self._look_up("cuFuncGetParamInfo", function, index, offset, size):
                break
            sizes.append(size.value)
        return sizes

    def _look_up(self, name: str, *arguments: object) -> bool:
        absent = raw.CUDA_ERROR_NOT_FOUND, raw.CUDA_ERROR_INVALID_VALUE
        with self.activated() as cu:
            return succeeds(cu, name, *arguments, unless=absent)


def _for_device(device: Device, image: Binary, options: JitOptions) -> Binary:
    """Return a binary in the form that a device loads. The context must be current."""
    if is_relocatable(image.data):
        from rawcuda.core.loading.linker import link_alone

        return link_alone(device, image, options)
    major, minor = device.compute_capability
    return image.for_architecture(major * 10 + minor)


class _Modules(weakref.WeakSet[LoadedModule]):
    def __init__(self, _state: ContextState) -> None:
        super().__init__()


def loaded_modules(state: ContextState) -> list[LoadedModule]:
    """Return the modules of a context that are open."""
    return [module for module in list(state.part(_Modules)) if not module.closed_reason]
