"""Compiles CUDA C++ to the kind of code that a context's driver needs, and loads it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from rawcuda import raw
from rawcuda.core.context import BaseContext
from rawcuda.core.device import Device
from rawcuda.core.extension import api_of, resource_of
from rawcuda.core.loading.image import Binary
from rawcuda.core.loading.jit import JitOptions
from rawcuda.core.module import Module
from rawcuda.errors import ArgumentError, CudaError, DriverError
from rawcuda.nvrtc import cache
from rawcuda.nvrtc.request import Compiled, Request, read_request
from rawcuda.ptx.source import Source
from rawcuda.text import describe

_VERSION_DIRECTIVE = re.compile(rb"(?m)^\.version \d+\.\d+")
_PTX_REFUSALS = raw.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, raw.CUDA_ERROR_INVALID_PTX


def compile_ptx(
    source: str | os.PathLike[str],
    *,
    options: Sequence[str] = (),
    instances: Sequence[str] = (),
    device: Device | None = None,
) -> bytes:
    """Compile CUDA C++, given as source text or as a `Path`, to PTX for `ctx.load`. It needs no GPU.

    `options` are NVRTC's; with `-dlto` the result is LTO IR for `ctx.link`. `instances` names the kernel
    templates to compile, such as "axpy<float>". With a `device`, the PTX targets that device's architecture.
    Raises CompileError, with the compiler's log.
    """
    if device and not isinstance(device, Device):
        raise ArgumentError(f"device takes a rawcuda.Device, such as ctx.device; got {describe(device)}")
    request = read_request(source, options, instances)
    request = request._replace(architecture=_architecture(device) if device else None)
    compiled = _compile(request, use_cache=False)
    return compiled.lto_ir or compiled.ptx


def compile_module(ctx: BaseContext, request: Request, *, use_cache: bool = True) -> Module:
    """Compile a request for a context's device, or find the result in the cache, and load it."""
    request = request._replace(architecture=_architecture(ctx.device))
    needs_ptx = api_of(ctx.device).capabilities.needs_ptx
    # A driver that reads PTX can name the source line of a mistake. -G gives it those lines too.
    if needs_ptx and {"-G", "--device-debug"}.isdisjoint(request.options):
        request = request._replace(options=("-lineinfo", *request.options))
    compiled = _compile(request._replace(wants_cubin=not needs_ptx), use_cache)
    if compiled.lto_ir:
        raise ArgumentError(
            "-dlto makes input for the linker, not a module; "
            'use ctx.link(rawcuda.compile_ptx(source, options=["-dlto"]), ...)'
        )
    if compiled.cubin and not needs_ptx:
        return _load(ctx, request, compiled)
    try:
        return _load(ctx, request, compiled, compiled.ptx)
    except CudaError as error:
        if error.code != raw.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
            raise

    # A driver refuses PTX from a newer NVRTC because of its `.version` alone, and most kernels use nothing
    # that is new. Those that do can still run as a cubin.
    version = f".version {newest_ptx_version(ctx)}".encode()
    try:
        return _load(ctx, request, compiled, _VERSION_DIRECTIVE.sub(version, compiled.ptx, count=1))
    except CudaError as error:
        if error.code not in _PTX_REFUSALS:
            raise
        if not (compiled := _compile(request._replace(wants_cubin=True), use_cache)).cubin:
            raise
    return _load(ctx, request, compiled)


def load_file(ctx: BaseContext, path: Path) -> Module:
    """Load a file that was given to a command or to the server, and compile it first if it is CUDA C++.

    The arguments of its `extern "C"` kernels are checked against their PTX types, as if it were a PTX file.
    """
    if not is_cuda_source(path):
        return ctx.load(path)
    return compile_module(ctx, read_request(path, ["-lineinfo"], ()))


def is_cuda_source(path: Path) -> bool:
    return path.suffix.lower() == ".cu"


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
    target = f"sm_{_architecture(device)}"
    return f".version {version}\n.target {target}\n.address_size 64\n.entry k() {{ ret; }}".encode()


def _loads(ctx: BaseContext, ptx: bytes) -> bool:
    """Return whether the driver's JIT accepts this PTX. A failure for any other reason is raised."""
    try:
        ctx.load(ptx).close()
    except CudaError as error:
        if error.code not in _PTX_REFUSALS:
            raise
        return False
    return True


def _compile(request: Request, use_cache: bool) -> Compiled:
    path = cache.entry_path(request) if use_cache else None
    if path and (compiled := cache.read_entry(path)):
        return compiled
    from rawcuda.nvrtc import compiler  # A hit in the cache does not pay for this import.

    if not path:
        return compiler.compile_request(request)
    compiled, dependencies = compiler.compile_with_dependencies(request)
    if dependencies and not compiled.lto_ir:
        cache.write_entry(path, compiled, dependencies)
    return compiled


def _load(ctx: BaseContext, request: Request, compiled: Compiled, ptx: bytes | None = None) -> Module:
    """Load the given PTX, or else the cubin, whose own PTX then supplies the types."""
    name = os.path.basename(request.name)  # noqa: PTH119
    image = Source(ptx, name) if ptx else Binary(name, compiled.cubin, [compiled.ptx])
    return Module(resource_of(ctx), image, JitOptions(), None if ptx else compiled.cubin, compiled.report)


def _architecture(device: Device) -> int:
    major, minor = device.compute_capability
    return major * 10 + minor
