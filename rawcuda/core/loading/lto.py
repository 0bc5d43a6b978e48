"""Links with link-time optimisation. The driver's linker cannot do that, so this uses nvJitLink."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from rawcuda.core.device import Device
from rawcuda.core.loading.image import LTO_IR_MAGIC, Binary
from rawcuda.core.loading.jit import JitOptions
from rawcuda.errors import CompileError, DriverError, ImageError
from rawcuda.ptx.fatbin import FATBIN_MAGIC, LTO_IR_KIND, read_fatbin
from rawcuda.ptx.source import Source


def applies_to(images: Sequence[Source | Binary]) -> bool:
    """Return whether nvJitLink should link these images. Raises DriverError if it must, and is missing."""
    with_ir = [image for image in images if has_lto_ir(image)]
    if not with_ir:
        return False
    try:
        _import_nvjitlink()
    except DriverError:
        # nvcc -dlto writes PTX beside the LTO IR, and the driver's linker can use that.
        if any(map(_is_bare_lto_ir, with_ir)):
            raise
        return False
    return True


def has_lto_ir(image: Source | Binary) -> bool:
    """Return whether an image is LTO IR, or is a fatbin, an object file or a library that holds some."""
    if isinstance(image, Source) or _is_bare_lto_ir(image):
        return _is_bare_lto_ir(image)
    for found in re.finditer(re.escape(FATBIN_MAGIC), image.data):
        with suppress(ImageError):  # The magic number can also occur by chance.
            if any(entry.kind == LTO_IR_KIND for entry in read_fatbin(image.data, image.name, found.start())):
                return True
    return False


def link_to_ptx(device: Device, images: Sequence[Source | Binary], options: JitOptions) -> bytes:
    """Optimise together those images that have LTO IR, and return one PTX module for them."""
    with_ir = [image for image in images if has_lto_ir(image)]
    return _link(device, with_ir, options, ["-lto", "-ptx"], "ptx")[0].rstrip(b"\0")


def link_to_cubin(
    device: Device, images: Sequence[Source | Binary], ptx: Source, options: JitOptions
) -> tuple[bytes, str]:
    """Link all the images, and return the cubin and the log. `ptx` is what `link_to_ptx` made of them."""
    if all(map(has_lto_ir, images)):
        return _link(device, [ptx], options, [], "cubin")
    # `ptx` lacks the functions that only the other images call, so the optimiser has to run again.
    return _link(device, images, options, ["-lto"], "cubin")


def _link(
    device: Device,
    images: Sequence[Source | Binary],
    options: JitOptions,
    flags: list[str],
    output: Literal["ptx", "cubin"],
) -> tuple[bytes, str]:
    nvjitlink = _import_nvjitlink()
    flags = ["-arch=sm_{}{}".format(*device.compute_capability), *flags, *_flags_for(options)]
    name, handle = " + ".join(image.name for image in images), None
    try:
        handle = nvjitlink.create(len(flags), flags)
        for image in images:
            data = image.data if isinstance(image, Binary) else image.for_driver() + b"\0"
            nvjitlink.add_data(handle, nvjitlink.InputType.ANY, data, len(data), ascii(image.name)[1:-1])
        nvjitlink.complete(handle)
        return _fetch(nvjitlink, handle, f"linked_{output}"), _fetch_log(nvjitlink, handle, "info_log")
    except nvjitlink.nvJitLinkError as error:
        log = _fetch_log(nvjitlink, handle, "error_log") if handle else ""
        raise CompileError(f"cannot link {name}: {error}\n{log}".rstrip()) from None
    finally:
        if handle:
            nvjitlink.destroy(handle)


def _flags_for(options: JitOptions) -> list[str]:
    """Return nvJitLink's spelling of the options of `ctx.link`."""
    wanted = {
        f"-O{options.optimization_level}": options.optimization_level is not None,
        f"-maxrregcount={options.max_registers}": options.max_registers is not None,
        "-lineinfo": options.line_info,
        "-g": options.debug_info,
        "-verbose": options.verbose,
    }
    return [flag for flag, is_wanted in wanted.items() if is_wanted]


def _is_bare_lto_ir(image: Source | Binary) -> bool:
    return isinstance(image, Binary) and image.data.startswith(LTO_IR_MAGIC)


def _import_nvjitlink() -> Any:
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()  # This call loads the library.
    except (ImportError, RuntimeError) as error:
        raise DriverError(
            f"link-time optimisation needs nvJitLink, which the extra `nvrtc` installs: {error}"
        ) from None
    return nvjitlink


def _fetch(nvjitlink: Any, handle: int, output: str) -> bytes:
    """Call a pair of functions such as get_linked_ptx_size and get_linked_ptx, and return what they give."""
    data = bytearray(getattr(nvjitlink, f"get_{output}_size")(handle))
    if data:
        getattr(nvjitlink, f"get_{output}")(handle, data)
    return bytes(data)


def _fetch_log(nvjitlink: Any, handle: int, log: str) -> str:
    return _fetch(nvjitlink, handle, log).decode(errors="replace").strip("\0\n")
