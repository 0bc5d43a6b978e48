"""Compiles each .cu to the .ptx beside it: `python -m tools.build_ptx`.

The compiler is NVRTC 12.0, since a driver refuses PTX from a toolkit newer than itself. A source can
add options with a line such as `// nvrtc: -arch=compute_80`.
"""

from __future__ import annotations

import ctypes
import re
from functools import cache
from importlib import metadata
from pathlib import Path

COMPILER_WHEEL = "nvidia-cuda-nvrtc-cu12"
ROOT = Path(__file__).parents[1]


def sources() -> list[Path]:
    return sorted([*ROOT.glob("ptx/*.cu"), *ROOT.glob("tests/kernels/*.cu")])


def compile_file(source: Path) -> str:
    """Return the PTX of a .cu file, compiled with the options on its `// nvrtc:` lines."""
    text = source.read_text()
    options = " ".join(re.findall(r"^// nvrtc: (.*)", text, re.MULTILINE)).split()
    # With -lineinfo, NVRTC writes the working directory into the PTX, which must not vary by machine.
    return compile_text(text, source.name, options).replace(str(Path.cwd() / source.name), source.name)


def compile_text(text: str, name: str, options: list[str]) -> str:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    # Without this, NVRTC 12.0 puts the 38 constants of its <nv/target> into every module as globals.
    options = ["-D__NV_TARGET_H", *options]
    if not any(option.startswith("-arch") for option in options):
        options = ["-arch=compute_50", *options]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), name.encode(), 0, None, None)
    try:
        arguments = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        if nvrtc.nvrtcCompileProgram(program, len(arguments), arguments):
            raise SystemExit(_fetch(program, "ProgramLog"))
        return _fetch(program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _fetch(program: ctypes.c_void_p, output: str) -> str:
    """Call a pair of functions such as nvrtcGetPTXSize and nvrtcGetPTX, and return the text."""
    size = ctypes.c_size_t()
    getattr(_nvrtc(), f"nvrtcGet{output}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), f"nvrtcGet{output}")(program, text)
    return text.value.decode()


@cache
def _nvrtc() -> ctypes.CDLL:
    # The libraries are loaded by path, because a search could find a newer NVRTC.
    folder = Path(str(metadata.distribution(COMPILER_WHEEL).locate_file("nvidia/cuda_nvrtc/lib")))
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


if __name__ == "__main__":
    for source in sources():
        source.with_suffix(".ptx").write_text(compile_file(source), newline="\n")
        print(f"built {source.with_suffix('.ptx').relative_to(ROOT)}")
