"""CUDA C++ to PTX, through cuda-python's NVRTC. It needs the extra: `pip install rawcuda[nvrtc]`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rawcuda.core.device import Device
from rawcuda.core.values import kind_of
from rawcuda.errors import ArgumentError, CompileError, DriverError


def compile_ptx(
    source: str | os.PathLike[str],
    *,
    options: Sequence[str] = (),
    instances: Sequence[str] = (),
    device: Device | None = None,
) -> bytes:
    """PTX for `ctx.load`, from source text or from a `Path`. It needs no GPU.

    `options` are NVRTC's. `instances` names the kernel templates to compile, such as "axpy<float>". With a
    `device`, it is compiled for that architecture.
    """
    if isinstance(options, str) or isinstance(instances, str):
        raise ArgumentError("options and instances each take a list of str, not one str")
    options = [*options, *(f"--include-path={folder}" for folder in _header_folders())]
    if isinstance(source, os.PathLike):
        name, text = os.fspath(source), Path(source).read_bytes()
        options.append(f"--include-path={Path(source).absolute().parent}")
    elif isinstance(source, str):
        name, text = "source.cu", source.encode()
    else:
        raise ArgumentError(f"compile_ptx takes source text as a str, or a Path; got {kind_of(source)}")
    if b"\0" in text:
        raise CompileError(f"cannot compile {name}: it has zero bytes, as UTF-16 does; save it as UTF-8")
    if isinstance(source, str) and source.endswith((".cu", ".cuh")) and "\n" not in source:
        raise ArgumentError(f"a str is taken as source text; for a file, pass Path({source!r})")
    if device and not any(option.lstrip("-").startswith(("arch", "gpu-architecture")) for option in options):
        options.append("-arch=compute_{}{}".format(*device.compute_capability))

    nvrtc = _nvrtc()
    status, program = nvrtc.nvrtcCreateProgram(
        text.removeprefix(b"\xef\xbb\xbf"), os.fsencode(name), 0, [], []
    )
    try:
        for instance in instances:
            nvrtc.nvrtcAddNameExpression(program, instance.encode())
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        if status:
            log = _fetch(nvrtc, program, "ProgramLog").decode(errors="replace").strip()
            raise CompileError(f"cannot compile {name}: {status.name}\n{log}")
        return _fetch(nvrtc, program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def image_at(path: Path, device: Device | None) -> Path | bytes:
    """What `ctx.load` takes, for the command line and the server. CUDA C++ is compiled first."""
    return compile_ptx(path, options=["-lineinfo"], device=device) if path.suffix == ".cu" else path


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DriverError(
            f"compiling needs cuda-python and NVRTC, which the extra `nvrtc` installs: {error}"
        ) from None
    return nvrtc


def _header_folders() -> list[str]:
    """For `<cuda_fp16.h>` and its kin, if they are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [folder for folder in map(find_nvidia_header_directory, ("cudart", "cccl")) if folder]


def _fetch(nvrtc: Any, program: object, what: str) -> bytes:
    _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text := bytearray(size))
    return bytes(text.rstrip(b"\0"))
