"""A loaded image: what a module, its kernels and its globals all hold on to."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from ctypes import c_char_p, c_size_t, c_uint
from functools import cached_property, partial
from typing import NamedTuple

from rawcuda import raw
from rawcuda.core.collector import collect
from rawcuda.core.image import Binary
from rawcuda.core.jit import JitOptions, load_image
from rawcuda.core.lifetime import Resource
from rawcuda.core.pointers import Pointers
from rawcuda.ptx import Description, Function, Variable
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import Source


class Placed(NamedTuple):
    """Where the driver put a global, and its declaration if the image is PTX."""

    symbol: str
    address: int
    nbytes: int
    declaration: Variable | None


class Program(Resource):
    noun = "module"
    parent: Resource

    def __init__(self, context: Resource, image: Source | Binary, options: JitOptions) -> None:
        state = context.state
        self.image = image
        self.name = image.name
        self.description: Description | None = None
        self.pointers = Pointers()
        with context.use() as cu:
            collect(state)
            self.handle, self.log = load_image(state.device, image, options)
            super().__init__(
                context, f"module {self.name}", partial(state.call, cu.cuModuleUnload, self.handle)
            )
        self.pointers.attach(self)

    def read_description(self) -> None:
        """After the load, since the driver's account of a mistake is the better one."""
        if not isinstance(self.image, Binary):
            self.description = describe(self.image)

    @property
    def lists_globals(self) -> bool:
        return not isinstance(self.image, Binary) or self.image.variables is not None

    def kernel_declaration(self, symbol: str) -> Function | None:
        found = (description.kernels.by_symbol.get(symbol) for description in self._descriptions)
        return next(filter(None, found), None)

    def ticket_or_refusal(self) -> object:
        return self.pointers.ticket or self.pointers.ticket_or_refusal()

    @property
    def _descriptions(self) -> Sequence[Description]:
        return self.image.origins if isinstance(self.image, Binary) else [*filter(None, [self.description])]

    def invalidate(self, fate: str = "") -> None:
        super().invalidate(fate)
        self.pointers.let_all_go()

    @cached_property
    def placed(self) -> dict[str, Placed]:
        """The globals that the driver has, by symbol."""
        variables = (
            variable for described in self._descriptions for variable in described.globals.by_symbol.values()
        )
        declared: dict[str, Variable | None] = {
            v.name: v for v in variables if v.space in ("global", "const") and v.nbytes
        }
        if isinstance(self.image, Binary):
            declared = {symbol: declared.get(symbol) for symbol in self.image.variables or ()}
        found = (self.place(symbol, declaration) for symbol, declaration in declared.items())
        return {place.symbol: place for place in found if place}

    def place(self, symbol: str, declaration: Variable | None = None) -> Placed | None:
        address, nbytes = raw.CUdeviceptr(), c_size_t()
        if self._look_up("cuModuleGetGlobal", address, nbytes, self.handle, symbol.encode()):
            return Placed(symbol, address.value, nbytes.value, declaration)
        return None

    def function(self, symbol: str) -> int | None:
        handle = raw.CUfunction()
        return (
            handle.value
            if self._look_up("cuModuleGetFunction", handle, self.handle, symbol.encode())
            else None
        )

    def kernel_symbols(self) -> list[str] | None:
        """None if neither the image nor the driver can list them."""
        if self.description:
            return [kernel.name for kernel in self.description.kernels.by_symbol.values() if kernel.has_body]
        assert isinstance(self.image, Binary)
        if self.image.kernels is not None or not self.state.cu.supports("cuModuleEnumerateFunctions"):
            return self.image.kernels
        with self.use() as cu:
            cu.cuModuleGetFunctionCount(count := c_uint(), self.handle)
            cu.cuModuleEnumerateFunctions(handles := (raw.CUfunction * count.value)(), count, self.handle)
            names = [c_char_p() for _ in handles]
            for name, handle in zip(names, handles, strict=True):
                cu.cuFuncGetName(name, handle)
            return [(name.value or b"").decode() for name in names]

    def parameter_sizes(self, function: int) -> list[int] | None:
        """From the driver, which can say from CUDA 12.4."""
        if not self.state.cu.supports("cuFuncGetParamInfo"):
            return None
        sizes, offset, size = [], c_size_t(), c_size_t()
        for index in itertools.count():
            if not self._look_up("cuFuncGetParamInfo", function, index, offset, size):
                break
            sizes.append(size.value)
        return sizes

    def _look_up(self, name: str, *arguments: object) -> bool:
        absent = raw.CUDA_ERROR_NOT_FOUND, raw.CUDA_ERROR_INVALID_VALUE
        with self.use() as cu:
            return cu._succeeds(name, *arguments, unless=absent)
