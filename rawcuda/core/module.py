"""Modules, and the mappings of their kernels and globals."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

from rawcuda.core.global_variable import Global
from rawcuda.core.kernel import Kernel
from rawcuda.core.lifetime.closeable import Closeable, closed_on_error
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.loading.image import Binary
from rawcuda.core.loading.jit import JitOptions
from rawcuda.core.loading.loaded_module import CompilerReport, LoadedModule
from rawcuda.errors import ImageError, SymbolError
from rawcuda.ptx.names import SymbolTable
from rawcuda.ptx.source import Source

_Member = TypeVar("_Member")


class Module(Closeable[LoadedModule]):
    """A loaded image. Each load has its own set of globals.

    `kernels` and `globals` take a mangled name, or as much of the source name as is unambiguous.
    """

    __slots__ = ("_cubin", "_globals", "_kernels")

    def __init__(
        self,
        context: Resource,
        image: Source | Binary,
        options: JitOptions,
        cubin: bytes | None = None,
        report: CompilerReport | None = None,
    ) -> None:
        self._resource = LoadedModule(context, image, options, report or CompilerReport())
        self._cubin = cubin
        with closed_on_error(self):
            self._resource.read_description()
        self._kernels = _Kernels(self._resource)
        self._globals = _Globals(self._resource)

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """The module's `__global__` functions, by name."""
        return self._kernels

    @property
    def globals(self) -> Mapping[str, Global]:
        """The module's `__device__`, `__constant__` and `__managed__` variables, by name."""
        return self._globals

    @property
    def log(self) -> str:
        """NVRTC's warnings, and the JIT compiler's log unless the driver had the result cached."""
        return "\n".join(filter(None, [self._resource.report.log, self._resource.log]))

    @property
    def cubin(self) -> bytes | None:
        """The cubin that `ctx.compile` or `ctx.link` made, which `ctx.load` takes without the JIT.

        It is None for a loaded module, and for one that was compiled to PTX.
        """
        return self._cubin

    @property
    def handle(self) -> int:
        """The `CUmodule`."""
        self._acquire_lease()
        return self._resource.handle

    def _summary(self) -> str:
        return self._resource.name


class _Members(Mapping[str, _Member]):
    """The mapping of a module's kernels or globals. It makes each member when that is first asked for."""

    noun: str

    def __init__(self, module: LoadedModule) -> None:
        self._module = module
        self._by_name: dict[str, _Member] = {}
        self._by_symbol: dict[str, _Member] = {}
        self._table: SymbolTable[None] | None = None

    def __getitem__(self, name: str) -> _Member:
        self._module.acquire_lease()
        if not isinstance(name, str) or name not in self._by_name:
            symbol = self._symbol_for(name)
            if symbol not in self._by_symbol:
                member = self._make(symbol)
                if member is None:
                    raise SymbolError(f"the driver finds no {self.noun} {name!r} in {self._module.name}")
                self._by_symbol.setdefault(symbol, member)
            self._by_name[name] = self._by_symbol[symbol]
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._listing())

    def __len__(self) -> int:
        return len(self._listing())

    def __repr__(self) -> str:
        table = None if self._module.closed_reason else self._table_if_listed()
        return f"<{self.noun}s of {self._module.name}>" if table is None else repr(table)

    def _symbol_for(self, name: str) -> str:
        table = self._table_if_listed()
        if isinstance(name, str):
            name = self._module.report.instances.get(name, name)
        if table is None:
            return _mangled(str(name))
        if not table.matches(name) and (other_meaning := _meaning(self._module, name, self.noun)):
            raise SymbolError(f"{name!r} in {self._module.name} is {other_meaning}")
        return table.symbol_for(name)

    def _table_if_listed(self) -> SymbolTable[None] | None:
        if self._table is None and (symbols := self._symbols()) is not None:
            self._table = SymbolTable(
                self.noun, self._module.name, dict.fromkeys(symbols), self._module.source_name
            )
        return self._table

    def _listing(self) -> SymbolTable[None]:
        if (table := self._table_if_listed()) is None:
            raise ImageError(
                f"{self._module.name} holds no cubin or PTX that rawcuda can read, so its {self.noun}s "
                "cannot be listed; ask for one by its full name"
            )
        return table

    def _symbols(self) -> list[str] | None:
        raise NotImplementedError

    def _make(self, symbol: str) -> _Member | None:
        raise NotImplementedError


class _Kernels(_Members[Kernel]):
    noun = "kernel"

    def _symbols(self) -> list[str] | None:
        return self._module.kernel_symbols()

    def _make(self, symbol: str) -> Kernel | None:
        handle = self._module.find_function(symbol)
        return Kernel(self._module, symbol, handle) if handle else None


class _Globals(_Members[Global]):
    noun = "global"

    def _symbols(self) -> list[str] | None:
        return list(self._module.symbols) if self._module.lists_globals else None

    def _make(self, symbol: str) -> Global | None:
        symbols = self._module.symbols
        place = symbols.get(symbol) or self._module.find_global(symbol)
        return Global(self._module, symbols.setdefault(symbol, place)) if place else None


def _meaning(module: LoadedModule, name: str, wanted: str) -> str | None:
    """Say what a name means in a module, for a name that is not the `wanted` kind of thing."""
    kernels = SymbolTable("kernel", module.name, dict.fromkeys(module.kernel_symbols() or ()))
    if wanted == "global" and kernels.matches(name):
        return "a kernel, not a global; look in .kernels"
    if SymbolTable("global", module.name, module.symbols).matches(name):
        return "a global, not a kernel; look in .globals"
    for described in module.descriptions:
        if name in described.functions:
            return "a __device__ function, which only a kernel can call"
        if name in described.globals:
            variable = described.globals[name]
            if variable.space in ("global", "const") and variable.nbytes:
                return "declared, but the JIT dropped it as unused"
            return (
                f"a .{variable.space} .{variable.type} variable, which has no address that the host can use"
            )
    return None


def _mangled(name: str) -> str:
    """Return the symbol of a variable such as `a::b`, for an image whose symbols cannot be listed."""
    if not re.fullmatch(r"\w+(::\w+)+", name):
        return name
    return f"_ZN{''.join(f'{len(part)}{part}' for part in name.split('::'))}E"
