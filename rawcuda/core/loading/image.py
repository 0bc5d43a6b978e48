"""Reads an image, and tells PTX from cubins and fatbins."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from rawcuda.core.loading.cubin import Symbols, read_symbols
from rawcuda.errors import ArgumentError, ImageError
from rawcuda.ptx import Description
from rawcuda.ptx.fatbin import CUBIN_KIND, FATBIN_MAGIC, PTX_KIND, FatbinEntry, read_fatbin
from rawcuda.ptx.parser import describe as describe_ptx
from rawcuda.ptx.source import BINARY_MAGIC, ELF_MAGIC, MAX_IMAGE_BYTES, Source, check_size
from rawcuda.text import describe

LTO_IR_MAGIC = b"\xed\x43\x4e\x7f"


class Binary:
    """A cubin, a fatbin, or another input of the linker. What it holds is read when first asked for.

    `made_from` has the PTX that a cubin was compiled or linked from. If `architecture` is given, only the
    entries of a fatbin that the driver would choose for it are read.
    """

    def __init__(
        self, name: str, data: bytes, made_from: Sequence[bytes] = (), architecture: int | None = None
    ) -> None:
        self.name, self.data = name, data
        self._made_from, self._architecture = made_from, architecture

    def for_architecture(self, architecture: int) -> Binary:
        """Return the image as a device of an architecture such as 90 sees it."""
        is_fatbin = self.data.startswith(FATBIN_MAGIC)
        return Binary(self.name, self.data, self._made_from, architecture) if is_fatbin else self

    @property
    def kernels(self) -> list[str] | None:
        """The symbols of the kernels, or None if they cannot be listed."""
        return self.symbols.kernels if self.symbols else None

    @property
    def variables(self) -> dict[str, int] | None:
        """The size of each variable by its symbol, or None if they cannot be listed."""
        return self.symbols.variables if self.symbols else None

    @cached_property
    def symbols(self) -> Symbols | None:
        """What the image defines. It is None for a fatbin with no cubin or PTX that rawcuda can read."""
        if self.data.startswith(ELF_MAGIC):
            return read_symbols([self.data], self.name)
        if cubins := [cubin for entry in self._entries(CUBIN_KIND) if (cubin := entry.content())]:
            return read_symbols(cubins, self.name)
        descriptions = self._described([entry.content() or b"" for entry in self._entries(PTX_KIND)])
        return _symbols_in_ptx(descriptions) if descriptions else None

    @property
    def ptx(self) -> list[bytes]:
        """The PTX that declares the types of the image's parameters and globals, which a cubin does not.

        Compressed PTX is left out. nvcc puts some in nearly every fatbin, and parsing it would slow down the
        first launch from a large library.
        """
        stored = [bytes(entry.stored) for entry in self._entries(PTX_KIND) if not entry.compression]
        return [*self._made_from, *stored]

    @cached_property
    def origins(self) -> list[Description]:
        """The descriptions of `ptx`."""
        return self._described(self.ptx)

    def _entries(self, kind: int) -> list[FatbinEntry]:
        """Return a fatbin's entries of one kind that suit the architecture best."""
        entries = read_fatbin(self.data, self.name) if self.data.startswith(FATBIN_MAGIC) else []
        entries = [entry for entry in entries if entry.kind == kind]
        if (device := self._architecture) is None:
            return entries
        # PTX runs on any later device, but a cubin only on those of its own major version.
        oldest = 0 if kind == PTX_KIND else device // 10 * 10
        best = max((e.architecture for e in entries if oldest <= e.architecture <= device), default=None)
        return [entry for entry in entries if entry.architecture == best]

    def _described(self, texts: Sequence[bytes]) -> list[Description]:
        descriptions = []
        for text in texts:
            with suppress(ImageError):  # The cubin can run even if rawcuda cannot parse the PTX beside it.
                descriptions.append(describe_ptx(Source(text, self.name)))
        return descriptions


def read_source(source: object, name_for_bytes: str = "the image") -> tuple[str, bytes]:
    """Return the name and the content of an image that a user gave as a path or as bytes."""
    if isinstance(source, str) and "\n" in source:
        raise ArgumentError("a str is taken as a path; to load PTX text, pass text.encode()")
    if isinstance(source, str | os.PathLike):
        from pathlib import Path

        path = Path(source)
        if path.exists() and not (path.is_file() or path.is_dir() or path.is_fifo()):
            raise ImageError(f"{path} is a device or a socket, not a module")
        try:
            nbytes = path.stat().st_size
        except ValueError:
            raise ArgumentError(f"{str(path)!r:.200} has a character that no file name can have") from None
        check_size(path.name, nbytes)
        with path.open("rb") as file:  # A pipe has no size to ask for, so the read has a limit.
            data = file.read(MAX_IMAGE_BYTES + 1 if path.is_fifo() else -1)
        check_size(path.name, len(data))
        return path.name, data
    if isinstance(source, bytes | bytearray | memoryview):
        check_size(name_for_bytes, memoryview(source).nbytes)
        return name_for_bytes, bytes(source)
    raise ArgumentError(f"a module is loaded from a path or from bytes, got {describe(source)}")


def identify(name: str, data: bytes) -> Source | Binary:
    """Return an image as PTX or as a binary. Raises ImageError for a binary that is damaged."""
    if data.startswith(LTO_IR_MAGIC):
        raise ImageError(f"{name} is LTO IR, which -dlto makes for the linker; pass it to ctx.link")
    if not data.startswith(BINARY_MAGIC):
        return Source(data, name)

    # The driver is given no length, so it would read past the end of a cubin that was cut short.
    image = Binary(name, data)
    if data.startswith(ELF_MAGIC):
        image.symbols = read_symbols([data], name)
    else:
        cubins = [e.stored for e in read_fatbin(data, name) if e.kind == CUBIN_KIND and not e.compression]
        read_symbols(map(bytes, cubins), name)
    return image


def _symbols_in_ptx(descriptions: list[Description]) -> Symbols:
    symbols = Symbols([], {}, {}, {})
    for description in descriptions:
        for symbol, kernel in description.kernels.by_symbol.items():
            if kernel.has_body:
                symbols.kernels.append(symbol)
            if block := kernel.directives.get("reqntid"):
                symbols.required_blocks[symbol] = block
        for symbol, variable in description.globals.by_symbol.items():
            if variable.space in ("global", "const") and variable.nbytes:
                symbols.variables[symbol] = variable.nbytes
    return symbols._replace(kernels=list(dict.fromkeys(symbols.kernels)))
