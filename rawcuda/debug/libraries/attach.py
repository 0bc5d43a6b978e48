"""Loads each library's adapter when the program imports that library, and starts the history of calls."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import warnings
from functools import partial
from types import ModuleType

from rawcuda import raw
from rawcuda.debug.libraries import summary
from rawcuda.debug.libraries.history import cupti
from rawcuda.debug.libraries.import_hooks import when_imported
from rawcuda.debug.libraries.startup import PROGRAM_VARIABLE
from rawcuda.debug.mode.options import Options
from rawcuda.debug.mode.tally import TALLY
from rawcuda.errors import UncheckedWarning

# For each library's module, this has the name of its adapter and the words for the kernels that it checks.
_ADAPTERS = {
    "triton": ("triton", "Triton's kernels"),
    "torch": ("pytorch", "The kernels of torch.compile"),
    "cupy": ("cupy", "CuPy's kernels"),
    "cuda.core": ("cuda_core", "The kernels of cuda.core"),
}
_default_driver = ""


def attach_to_process() -> None:
    """Do what `attach` does, and print the summary at exit. A child that launched nothing prints none."""
    if os.environ.get("RAWCUDA_DEBUG", "").strip() not in ("", "0"):
        atexit.register(_print_summary)
        attach("cuda")


def attach(default_driver: str) -> None:
    """Check other libraries' kernels from now on. `default_driver` applies if RAWCUDA_DRIVER is not set."""
    global _default_driver
    was_attached, _default_driver = bool(_default_driver), default_driver
    if was_attached:
        return
    if _driver_name() != "cpu":
        is_wanted = Options.from_text(os.environ["RAWCUDA_DEBUG"]).cupti
        if obstacle := cupti.start() if is_wanted else "the option cupti is off":
            TALLY.notes[f"Kernels that are built into a library were not counted, because {obstacle}"] = None
    for library in _ADAPTERS:
        when_imported(library, partial(_load_adapter, library))


def _driver_name() -> str:
    return os.environ.get("RAWCUDA_DRIVER") or _default_driver


def _load_adapter(module_name: str, library: ModuleType) -> None:
    name, kernels = _ADAPTERS[module_name]
    try:
        if name == "triton" and _is_cpu(_driver_name()):
            name = "triton_on_cpu"
        importlib.import_module(f"{__package__}.{name}").attach()
    except Exception as error:  # An untested version of the library can fail in any way.
        version = getattr(library, "__version__", "of an unknown version")
        message = f"{kernels} are not checked: rawcuda cannot attach to {module_name} {version}: {error}"
        TALLY.notes[message] = None
        warnings.warn(message, UncheckedWarning, stacklevel=1)


def _is_cpu(driver: str) -> bool:
    # Only "auto" needs a driver to be started, which a program that forks later would not survive.
    return driver == "cpu" or (driver == "auto" and raw.load("auto") is raw.load("cpu"))


def _print_summary() -> None:
    if os.environ.get(PROGRAM_VARIABLE) == str(os.getpid()):
        print(summary.text("rawcuda"), file=sys.stderr)
    elif summary.has_launches():
        print(summary.text(f"rawcuda, in process {os.getpid()}"), file=sys.stderr)
