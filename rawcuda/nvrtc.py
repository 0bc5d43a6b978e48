"""Compiles CUDA C++ with NVRTC, which the extra `nvrtc` installs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from rawcuda.core.context import BaseContext
from rawcuda.core.device import Device, api_of
from rawcuda.core.loading.image import read_source
from rawcuda.errors import ArgumentError, CompileError, CudaError, DriverError
from rawcuda.text import describe

_VERSION_DIRECTIVE = re.compile(rb"(?m)^\.version (\d+\.\d+)")


def compile_ptx(
    source: str | os.PathLike[str],
    *,
    options: Sequence[str] = (),
    instances: Sequence[str] = (),
    device: Device | None = None,
) -> bytes:
    """Compile CUDA C++, given as source text or as a `Path`, to PTX for `ctx.load`. It needs no GPU.

    `options` are NVRTC's. `instances` names the kernel templates to compile, such as "axpy<float>". With a
    `device`, the PTX targets that device's architecture. Raises CompileError, with the compiler's log.
    """
    flags, names = _c_strings("options", options), _c_strings("instances", instances)
    if device and not isinstance(device, Device):
        raise ArgumentError(f"device takes a rawcuda.Device, such as ctx.device; got {describe(device)}")
    if device and not any(flag.lstrip(b"-").startswith((b"arch", b"gpu-architecture")) for flag in flags):
        flags.append(b"-arch=compute_%d%d" % device.compute_capability)
    return _compile(source, flags, names, "PTX")


def image_at(path: Path, device: Device | None) -> Path | bytes:
    """Return what `ctx.load` takes for a file. A .cu file is compiled to an image that `device` can load.

    A driver refuses PTX from a newer NVRTC because of its `.version` alone. Most kernels use nothing that is
    new, so they get the driver's version instead, and the others are compiled to a cubin. PTX is preferred
    because it declares the types of globals, and because debug mode can check its accesses.
    """
    if path.suffix != ".cu":
        return path
    ptx = compile_ptx(path, options=["-lineinfo"], device=device)
    if device is None:
        return ptx
    with BaseContext(device) as ctx:
        if _loads(ctx, _empty_module(device, _VERSION_DIRECTIVE.findall(ptx)[0].decode())):
            return ptx
        ptx = _VERSION_DIRECTIVE.sub(f".version {newest_ptx_version(ctx)}".encode(), ptx, count=1)
        if _loads(ctx, ptx):
            return ptx
    return _compile(path, [b"-lineinfo", b"-arch=sm_%d%d" % device.compute_capability], [], "CUBIN")


def newest_ptx_version(ctx: BaseContext) -> str:
    """Return the newest PTX version that the driver knows, such as "8.7".

    No driver call reports it, so this loads empty modules. CUDA 12.n came with PTX 8.n at most, and each
    major version of CUDA adds one.
    """
    cuda_major, cuda_minor = api_of(ctx.device).version
    for minor in range(cuda_minor, -1, -1):
        if _loads(ctx, _empty_module(ctx.device, version := f"{cuda_major - 4}.{minor}")):
            return version
    raise DriverError(f"the driver for CUDA {cuda_major}.{cuda_minor} loaded no PTX of its own version")


def _empty_module(device: Device, version: str) -> bytes:
    target = "sm_{}{}".format(*device.compute_capability)
    return f".version {version}\n.target {target}\n.address_size 64\n.entry k() {{ ret; }}".encode()


def _loads(ctx: BaseContext, ptx: bytes) -> bool:
    """Return whether the driver's JIT accepts this PTX. A failure for any other reason is raised."""
    try:
        ctx.load(ptx).close()
    except CudaError as error:
        if error.name not in ("CUDA_ERROR_UNSUPPORTED_PTX_VERSION", "CUDA_ERROR_INVALID_PTX"):
            raise
        return False
    return True


def _compile(
    source: str | os.PathLike[str], flags: list[bytes], names: list[bytes], output: Literal["PTX", "CUBIN"]
) -> bytes:
    name, text = _read(source)
    nvrtc = _import_nvrtc()
    folders = _header_folders()
    if not isinstance(source, str):
        folders.append(os.fspath(Path(name).absolute().parent))
    flags = [*flags, *(b"--include-path=" + os.fsencode(folder) for folder in folders)]

    status, program = nvrtc.nvrtcCreateProgram(text, os.fsencode(name), 0, [], [])
    if status:
        raise CompileError(f"cannot compile {name}: {status.name}")
    try:
        for instance in names:
            nvrtc.nvrtcAddNameExpression(program, instance)
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = _fetch(nvrtc, program, "ProgramLog").decode(errors="replace").strip("\0 \n")
            raise CompileError(f"cannot compile {name}: {status.name}\n{log}")
        image = _fetch(nvrtc, program, output)
        return image.rstrip(b"\0") if output == "PTX" else image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(source: object) -> tuple[str, bytes]:
    """Return the name that the compiler's log will use for the source, and the source's text."""
    if isinstance(source, os.PathLike):
        name, text = os.fsdecode(source), read_source(source)[1]
    elif not isinstance(source, str):
        raise ArgumentError(f"compile_ptx takes source text as a str, or a Path; got {describe(source)}")
    elif source.endswith((".cu", ".cuh")) and "\n" not in source:
        raise ArgumentError(f"a str is taken as source text; for a file, pass Path({source!r})")
    else:
        name, text = "source.cu", source.encode(errors="backslashreplace")
    if b"\0" in text:
        raise CompileError(f"cannot compile {name}: it has zero bytes, as UTF-16 does; save it as UTF-8")
    return name, text.removeprefix(b"\xef\xbb\xbf")


def _c_strings(parameter: str, values: Sequence[str]) -> list[bytes]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        given = "one str" if isinstance(values, str) else describe(values)
        raise ArgumentError(f"{parameter} takes a list of str, not {given}")
    try:
        strings = [os.fsencode(value) for value in values]
    except (TypeError, UnicodeError) as error:
        raise ArgumentError(f"{parameter} takes a list of str: {error}") from None
    if any(b"\0" in string for string in strings):
        raise ArgumentError(f"{parameter} has a str with a zero byte, at which NVRTC would cut it short")
    return strings


def _import_nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # This call loads the library.
    except (ImportError, RuntimeError) as error:
        raise DriverError(
            f"compiling needs cuda-python and NVRTC, which the extra `nvrtc` installs: {error}"
        ) from None
    return nvrtc


def _header_folders() -> list[str]:
    """Return the installed folders of CUDA's headers, such as `<cuda_fp16.h>` and `<cuda/std/array>`."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [folder for folder in map(find_nvidia_header_directory, ("cudart", "cccl")) if folder]


def _fetch(nvrtc: Any, program: object, output: str) -> bytes:
    """Call a pair of functions such as nvrtcGetPTXSize and nvrtcGetPTX, and return what they give."""
    _, size = getattr(nvrtc, f"nvrtcGet{output}Size")(program)
    getattr(nvrtc, f"nvrtcGet{output}")(program, data := bytearray(size))
    return bytes(data)
