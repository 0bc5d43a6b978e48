"""Runs NVRTC. Nothing else in this package loads it."""

from __future__ import annotations

import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from rawcuda.core.loading.cubin import read_symbols
from rawcuda.core.loading.image import Binary
from rawcuda.core.loading.loaded_module import CompilerReport
from rawcuda.errors import CompileError, DriverError
from rawcuda.nvrtc.dependencies import Dependencies, find_dependencies
from rawcuda.nvrtc.request import Compiled, Request
from rawcuda.ptx.names import SourceName, source_name, split_parameters

_FIRST_VERSION_WITH_SYNTAX_ONLY = 12, 8
_ARCHITECTURE_OPTION = re.compile(r"\s*--?(arch|gpu-architecture)\b")
_PRECOMPILED_HEADER_OPTION = re.compile(r"\s*--?(create-|use-)?pch\b")
_INCLUDE_OPTION = re.compile(r"\0\s*(?:-I|--include-path)[\0= ]*([^\0]*[^\0\s])")  # NVRTC trims spaces.
_ENTERED_FILE = re.compile(rb'(?m)^L 1 "(.*)" 1\r?$')
# PyTorch, for example, brings NVRTC and CUDA's top-level headers, but not these folders.
_MISSING_TOOLKIT_HEADER = re.compile(r'(?:cannot|could not) open source file "((?:crt|nv|cuda/std)/[^"]+)"')
# These two files are built into NVRTC. It reads one before the source, and the other after it.
_FIRST_FILE, _LAST_FILE = "__nv_nvrtc_builtin_header.h", "__nv_name_map"

# A qualified name such as ::k finds a declaration in `rawcuda_absent` only if the global namespace has none.
# So a kernel in another namespace gets no types, where it would otherwise be a compile error.
_TYPE_PROBE = """

{undefine}
namespace rawcuda_absent {{ {declare} }}
using namespace rawcuda_absent;
template <class T> __global__ void rawcuda_type_of() {{}}
"""


def compile_request(request: Request) -> Compiled:
    """Compile a request. Raises CompileError with the compiler's log, or DriverError if NVRTC is missing."""
    return _with_names(request, _run(request))


def compile_with_dependencies(request: Request) -> tuple[Compiled, Dependencies | None]:
    """Compile a request, and also return the files that the result depends on, if they can be known.

    NVRTC has no option that lists the headers, but its C++ front end can write a listing that names each file
    as it is entered. NVRTC's time trace names them too, but it loses some after one compilation has failed.
    """
    if any(map(_PRECOMPILED_HEADER_OPTION.match, request.options)):
        return compile_request(request), None
    started_ns = time.time_ns()
    try:
        with tempfile.TemporaryDirectory(prefix="rawcuda-") as folder:
            compiled = _run(request, f"-Xcudafe=--list={Path(folder, 'listing')}")
            entered = {*map(os.fsdecode, _ENTERED_FILE.findall(Path(folder, "listing").read_bytes()))}
    except (OSError, CompileError) as error:
        if isinstance(error, CompileError) and not re.search("raw listing file|-Xcudafe", str(error)):
            raise
        return compile_request(request), None  # The listing could not be written, as on a full disk.
    compiled = _with_names(request, compiled)
    if _LAST_FILE not in entered:
        return compiled, None
    return compiled, find_dependencies(
        headers=entered - {_FIRST_FILE, _LAST_FILE},
        search_folders=[request.folder or ".", *_INCLUDE_OPTION.findall("\0".join(["", *request.options]))],
        toolkit_folders=_toolkit_folders(),
        library=_library_path(),
        started_ns=started_ns,
    )


def _run(request: Request, *more_options: str) -> Compiled:
    nvrtc = _import_nvrtc()
    folders = [*_toolkit_folders(), *filter(None, [request.folder])]
    options = [
        *request.options,
        *_architecture_options(nvrtc, request),
        *(f"--include-path={folder}" for folder in folders),
        *more_options,
    ]
    status, program = nvrtc.nvrtcCreateProgram(request.text, os.fsencode(request.name), 0, [], [])
    if status:
        raise CompileError(f"cannot compile {request.name}: {status.name}")
    try:
        expressions = {instance: os.fsencode(instance) for instance in request.instances}
        for expression in expressions.values():
            nvrtc.nvrtcAddNameExpression(program, expression)
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        log = _fetch(nvrtc, program, "ProgramLog").decode(errors="replace").strip("\0 \n")
        if status:
            raise _refusal(request.name, status.name, log)
        symbols = {
            instance: nvrtc.nvrtcGetLoweredName(program, expression)[1].decode()
            for instance, expression in expressions.items()
        }
        ptx, cubin, lto_ir = (_fetch(nvrtc, program, output) for output in ("PTX", "CUBIN", "LTOIR"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if not (ptx := ptx.rstrip(b"\0")) and not lto_ir:
        raise CompileError(f"cannot compile {request.name}: with these options, NVRTC makes no PTX or LTO IR")
    defined = read_symbols([cubin], request.name)
    kernels = {symbol: defined.required_blocks.get(symbol) for symbol in defined.kernels}
    return Compiled(ptx, cubin, lto_ir, CompilerReport(log, symbols, {}, kernels))


def _architecture_options(nvrtc: Any, request: Request) -> list[str]:
    device = request.architecture
    if device is None or any(map(_ARCHITECTURE_OPTION.match, request.options)):
        return []
    # A device that is newer than NVRTC gets PTX for an older one, which its driver can compile.
    known = max((number for number in nvrtc.nvrtcGetSupportedArchs()[1] if number <= device), default=device)
    return [f"-arch=sm_{known}" if request.wants_cubin and known == device else f"-arch=compute_{known}"]


def _with_names(request: Request, compiled: Compiled) -> Compiled:
    """Add the kernels' source names. A hit in the cache then need not import the demangler, which is slow."""
    kernels = [
        kernel
        for description in Binary(request.name, compiled.cubin, [compiled.ptx]).origins
        for kernel in description.kernels.by_symbol.values()
    ]
    names = {kernel.name: source_name(kernel.name) for kernel in kernels}
    if request.wants_c_types and (
        untyped := [k.name for k in kernels if names[k.name].parameters is None and k.parameters]
    ):
        names |= _with_c_types(request, untyped)
    return compiled._replace(report=compiled.report._replace(names=names))


def _with_c_types(request: Request, names: list[str]) -> dict[str, SourceName]:
    """Return the names of `extern "C"` kernels with the parameter types that their symbols do not have.

    A second compilation instantiates a template with each kernel's type, to get the type's mangled name.
    """
    probe = _TYPE_PROBE.format(
        undefine="\n".join(f"#undef {name}" for name in names),
        declare=" ".join(f"__device__ int {name};" for name in names),
    )
    expressions = tuple(f"rawcuda_type_of<decltype(::{name})>" for name in names)
    has_syntax_only = _version() >= _FIRST_VERSION_WITH_SYNTAX_ONLY
    try:
        symbols = _run(
            request._replace(text=request.text + probe.encode(), instances=expressions, wants_cubin=False),
            *["--fdevice-syntax-only"] * has_syntax_only,
        ).report.instances
    except CompileError:  # A C++ function overloads a kernel's name, or the dialect has no `decltype`.
        return {}
    typed = {}
    for name, expression in zip(names, expressions, strict=True):
        if found := re.fullmatch(r"rawcuda_type_of<void \((.*)\)>", source_name(symbols[expression]).short):
            typed[name] = SourceName(name, tuple(split_parameters(found[1]) or ()))
    return typed


def _refusal(name: str, status: str, log: str) -> CompileError:
    if header := re.search(r"^(.*)\(1\): error.*\n *\ufeff", log, re.MULTILINE):
        return CompileError(
            f"cannot compile {name}: the header {header[1]} begins with a byte-order mark, which NVRTC "
            "cannot read; save it as UTF-8 without one"
        )
    if header := _MISSING_TOOLKIT_HEADER.search(log):
        status = f"CUDA's header {header[1]} is not installed; the extra `nvrtc` installs CUDA's headers"
    log = re.sub(rf"{_LAST_FILE}\(\d+\)", "instances", log)
    return CompileError(f"cannot compile {name}: {status}\n{log}")


def _import_nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # This call loads the library.
    except (ImportError, RuntimeError) as error:
        raise DriverError(
            f"compiling needs cuda-python and NVRTC, which the extra `nvrtc` installs: {error}"
        ) from None
    return nvrtc


def _version() -> tuple[int, ...]:
    return tuple(_import_nvrtc().nvrtcVersion()[1:])


def _library_path() -> str:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return str(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _toolkit_folders() -> list[str]:
    """Return the installed folders of CUDA's headers, such as `<cuda_fp16.h>` and `<cuda/std/array>`."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [folder for folder in map(find_nvidia_header_directory, ("cudart", "cccl")) if folder]


def _fetch(nvrtc: Any, program: object, output: str) -> bytes:
    """Call a pair of functions such as nvrtcGetPTXSize and nvrtcGetPTX, and return what they give."""
    _, size = getattr(nvrtc, f"nvrtcGet{output}Size")(program)
    if not size:
        return b""
    getattr(nvrtc, f"nvrtcGet{output}")(program, data := bytearray(size))
    return bytes(data)
