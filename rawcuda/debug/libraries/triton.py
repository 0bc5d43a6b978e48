"""The adapter for Triton on a GPU. It was tested with Triton 3.6.

It uses two of Triton's seams. A load hook gives the PTX of each kernel, and `driver.set_active` installs a
driver whose launcher hands the checked function to Triton's own launcher.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

from rawcuda.debug.libraries.checked_module import (
    Argument,
    CannotCheckError,
    CheckedModule,
    gpu_driver,
    own_cache_folder,
    refuse_capture,
)
from rawcuda.debug.mode.tally import TALLY
from rawcuda.errors import ArgumentError, DriverError

# Triton adds these parameters to every kernel.
SCRATCH_PARAMETERS = ("the global scratch memory", "the profiler's scratch memory")
_FLOAT_TYPES = {"fp16": "f2", "fp32": "f4", "f32": "f4", "fp64": "f8"}
_ptx_by_hash: dict[str, bytes] = {}


def attach() -> None:
    install(_Driver())


def install(driver: object) -> None:
    """Make a driver Triton's active one, and collect the PTX of the kernels that are loaded from now on."""
    if triton.knobs.runtime.interpret:
        raise DriverError("TRITON_INTERPRET is set, and Triton's interpreter runs no PTX")
    triton.knobs.runtime.kernel_load_start_hook.add(_keep_ptx)
    triton.knobs.cache.dir = own_cache_folder(triton.knobs.cache.dir)
    triton.runtime.driver.set_active(driver)


class Kernel:
    """One compiled kernel, as Triton describes it to the constructor of a launcher."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self.name: str = metadata.name
        self.metadata, self.module = metadata, CheckedModule(self._ptx)
        self._signature = source.signature

    def arguments(self, values: Sequence[Any]) -> list[Argument]:
        """Return the kernel's parameters, apart from the scratch pointers. The module must be loaded."""
        tensor_maps = iter(getattr(self.metadata, "tensordesc_meta", None) or ())
        arguments = [
            argument
            for (name, kind), value in zip(self._signature.items(), values, strict=True)
            for argument in _flatten(str(name), kind, value, tensor_maps)
        ]
        if len(arguments) + len(SCRATCH_PARAMETERS) != len(self.module.parameter_sizes[self.name]):
            raise CannotCheckError(
                f"Triton {triton.__version__} passes parameters that rawcuda does not know"
            )
        return arguments

    def _ptx(self) -> bytes:
        if self.metadata.hash not in _ptx_by_hash:
            raise CannotCheckError("Triton kept no PTX for the kernel, as with TRITON_STORE_BINARY_ONLY=1")
        return _ptx_by_hash[self.metadata.hash]


class _Launcher:
    """Triton's launcher for one kernel, with the checked function in the place of Triton's."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._launch, self._kernel = CudaLauncher(source, metadata), Kernel(source, metadata)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_launch"), name)

    def __call__(self, x: int, y: int, z: int, stream: int, function: int, *rest: Any) -> None:
        """Launch the kernel. `rest` has two kinds of metadata, two hooks, and then the arguments."""

        def start(function: int, _table: object = None) -> None:
            self._launch(x, y, z, stream, function, *rest)

        if x * y * z <= 0:
            start(function)  # Triton calls the hooks, and launches nothing.
            return
        kernel = self._kernel
        try:
            refuse_capture(cu := gpu_driver(triton.runtime.driver.active.get_current_device()), stream)
            kernel.module.load(cu)
            # Triton's launcher allocates the scratch memory, so its addresses are not known here.
            scratch = [Argument.of_address(name, 0) for name in SCRATCH_PARAMETERS]
            kernel.module.launch(
                cu, kernel.name, kernel.arguments(rest[4:]) + scratch, stream, start, function
            )
            return
        except CannotCheckError as reason:
            TALLY.add_launch(kernel.name, str(reason))
        start(function)


class _Driver(CudaDriver):  # type: ignore[misc]
    """Triton's driver for NVIDIA's GPUs, with `_Launcher`.

    Like Triton's own, it starts at its first use. Until then the program may still fork, or choose its GPUs.
    """

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if "launcher_cls" in vars(self) or name.startswith("_"):
            raise AttributeError(name)
        if not self.is_active():
            raise DriverError(
                "Triton sees no GPU. To run its kernels on host tensors, set RAWCUDA_DRIVER=cpu"
            )
        # Another thread must never see Triton's own launcher here, so `self` is not initialised in place.
        self.__dict__.update(vars(CudaDriver()), launcher_cls=_Launcher)
        return getattr(self, name)


def _keep_ptx(_module: object, _function: object, _name: str, files: Mapping[str, str], key: str) -> None:
    for name, path in files.items():
        if name.endswith(".ptx"):
            _ptx_by_hash[key] = Path(path).read_bytes()


def _flatten(name: str, kind: Any, value: Any, tensor_maps: Iterator[object]) -> Iterator[Argument]:
    """Yield the parameters that one argument becomes. `kind` is its type in the kernel's signature."""
    if isinstance(kind, tuple):
        for index, pair in enumerate(zip(kind, value, strict=True)):
            yield from _flatten(f"{name}[{index}]", *pair, tensor_maps)
    elif kind.startswith("tensordesc"):
        yield from _flatten_descriptor(name, value, is_tensor_map=next(tensor_maps, None) is not None)
    elif kind.startswith("*"):
        yield _pointer(name, value)
    elif kind != "constexpr":
        yield Argument(name, _pack_number(kind, value))


def _flatten_descriptor(name: str, descriptor: Any, *, is_tensor_map: bool) -> Iterator[Argument]:
    numbers = [*descriptor.shape, *descriptor.strides]
    if is_tensor_map:
        yield Argument(name, b"")  # Only Triton's launcher can fill this in.
    else:
        yield _pointer(f"{name}.base", descriptor.base)
        rounding = [descriptor.round_f32_to_tf32] if hasattr(descriptor, "round_f32_to_tf32") else []
        numbers = [*numbers, descriptor.padding == "nan", *rounding, *numbers]
    yield from (Argument(name, _pack_number("i64", number)) for number in numbers)


def _pointer(name: str, value: Any) -> Argument:
    if value is None or isinstance(value, int):
        return Argument.of_address(name, value or 0)
    if not hasattr(value, "data_ptr"):
        raise ArgumentError(
            f"argument {name} must be an address or have a data_ptr method, got {type(value).__name__}"
        )
    tensor = value.base if isinstance(value, triton.TensorWrapper) else value
    if not hasattr(tensor, "untyped_storage"):
        return Argument.of_address(name, value.data_ptr())
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return Argument.of_array(name, tensor, tensor.data_ptr(), strides)


def _pack_number(kind: str, value: Any) -> bytes:
    """Return a number's bytes. An integer gets eight, of which the kernel takes as many as it needs."""
    if kind == "bf16":
        return _pack_number("fp32", value)[2:]  # Triton's launcher rounds towards zero too.
    if kind in _FLOAT_TYPES:
        with np.errstate(over="ignore"):
            return np.array(value, _FLOAT_TYPES[kind]).tobytes()
    return struct.pack("<Q", int(value) % 2**64)
