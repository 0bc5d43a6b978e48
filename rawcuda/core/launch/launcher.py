"""The general launch path, and everything that the launch stubs call back into.

A *stub* is a function that is specialised for one kernel. It recognises arguments that are plainly right,
packs them and calls the driver. On anything else it calls `Launcher.launch`, which handles every case and
words every error. There are two kinds of stub, `python_stub` and `accelerator`, and they behave alike.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from rawcuda import raw
from rawcuda.core.adapters import Adapter
from rawcuda.core.interop.array_import import use_library_arrays
from rawcuda.core.launch.arguments import ArgumentLayout
from rawcuda.core.launch.config import LaunchConfig, LaunchOptions
from rawcuda.core.launch.kernel_limits import KernelLimits
from rawcuda.core.lifetime.fast_calls import as_param
from rawcuda.core.loading.loaded_module import LoadedModule
from rawcuda.core.ordering.permanent_streams import PermanentStreams
from rawcuda.core.ordering.streams import (
    CURRENT,
    LibraryStream,
    OwnStream,
    StreamLike,
    StreamObject,
    StreamTarget,
    is_current,
    resolve_stream,
)
from rawcuda.core.ordering.submission import Submission
from rawcuda.core.types.numbers import ConversionError
from rawcuda.errors import ArgumentError, CudaError, reworded
from rawcuda.raw.calls import error_for

# cuda.h does not promise that a launch on an explicit stream works while another context, or none, is
# current.
_WRONG_CONTEXT = (
    raw.CUDA_ERROR_INVALID_CONTEXT,
    raw.CUDA_ERROR_INVALID_HANDLE,
    raw.CUDA_ERROR_CONTEXT_IS_DESTROYED,
)
_OUT_OF_RESOURCES = (raw.CUDA_ERROR_OUT_OF_MEMORY, raw.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
_MAX_CACHED_CONFIGS = 4096


class Launch(NamedTuple):
    """A launch without its arguments. This is what `prepare` fixes, and what a graph's node remembers."""

    launcher: Launcher
    config: LaunchConfig | None  # This is None for a launch over no elements.
    target: StreamTarget | None  # This is None for `stream="current"`.
    is_strided: bool

    def run(self, *arguments: object) -> None:
        """Check the arguments and queue the kernel, by the general path."""
        launcher, config = self.launcher, self.config
        target = self.target or resolve_stream(launcher.module, CURRENT, arguments)
        with Submission(target, launcher.module) as job:
            # A launch over no elements runs nothing, but should not hide a mistake until there are some.
            packed = launcher.arguments.pack(arguments, job, self.is_strided)
            if config is not None:
                launcher.call(config, job.stream, ctypes.addressof(packed.table))
            if job.capture:  # The node holds its own arguments, so that an update can let go of them.
                job.held, job.resources = [], []
                if config is not None:
                    job.capture.add_kernel_node(job.stream, self, packed.arguments)


class Launcher:
    """Launches one kernel."""

    def __init__(
        self, module: LoadedModule, function: int, arguments: ArgumentLayout, limits: KernelLimits
    ) -> None:
        self.module, self.function, self.arguments, self.limits = module, function, arguments, limits
        self.state = module.state
        self.own_stream = module.state.part(OwnStream)
        self._permanent_streams = module.state.part(PermanentStreams)

    def prepare(self, *, stream: StreamLike = None, strided: bool = False, **options: Any) -> Launch:
        """Check the options of a launch."""
        self.module.acquire_lease()
        self.state.require_alive(self.module)
        target = self.resolve(stream)
        if unknown := options.keys() - LaunchOptions._fields:
            raise ArgumentError(
                f"a launch has no option {unknown.pop()!r}; a kernel's arguments go by position"
            )
        return Launch(self, self.configure(LaunchOptions(**options)), target, bool(strided))

    def launch(self, *arguments: object, **options: Any) -> None:
        """Do all that `Kernel.launch` does, by the general path."""
        self.prepare(**options).run(*arguments)

    def resolve(self, stream: StreamLike) -> StreamTarget | None:
        """Return the target of a `stream=` argument, or None if it depends on the launch's arguments."""
        if stream is None or isinstance(stream, StreamObject):
            return resolve_stream(self.module, stream)
        if is_current(stream):
            return None
        return self._permanent_streams.find(self.module, stream) or resolve_stream(self.module, stream)

    def configure(self, options: LaunchOptions) -> LaunchConfig | None:
        """Return a configuration that the driver will accept, or None for a launch over no elements."""
        limits = self.limits
        if (config := limits.configure(options)) is None:
            return None
        if problem := limits.find_violation(config):
            raise ArgumentError(f"cannot launch {self.arguments.signature}: {problem}")
        limits.opt_in_shared_memory(config.shared_bytes)
        try:
            limits.check_residency(config)
        except CudaError as error:
            raise self._launch_error(config, error) from None
        return config

    def configure_and_cache(self, *options: Any) -> LaunchConfig | None:
        """Call `configure` for a stub, and remember the result if the options cannot change.

        The options are the first few fields of `LaunchOptions`.
        """
        config, configs = self.configure(LaunchOptions(*options)), self.limits.configs
        if config is not None and all(map(_is_immutable, options)):
            if len(configs) >= _MAX_CACHED_CONFIGS:
                configs.clear()
            configs[options] = config
        return config

    def submit(
        self,
        config: LaunchConfig,
        table: int,
        target: StreamTarget,
        library: Adapter | None,
        arguments: Sequence[object],
    ) -> None:
        """Launch with arguments that a stub has packed, if the stream or the arrays need more than that."""
        if library and self._permanent_streams.lend(library, arguments, target):
            self.call(config, target.handle, table)
            if target.handle not in self.state.streams.busy:
                self.state.streams.mark_busy(target.handle)
            return
        with Submission(target, self.module) as job:
            if library:
                try:
                    use_library_arrays(job, library, [a for a in arguments if type(a) in library.array_types])
                except ConversionError as error:
                    raise ArgumentError(f"{self.arguments.signature} {error}") from None
            self.call(config, job.stream, table)

    def track_current(self, library: Adapter, stream: int) -> None:
        """Have synchronous calls wait for a library's current stream, on which a stub has just launched."""
        with Submission(LibraryStream(library, stream), self.module):
            pass

    def call(self, config: LaunchConfig, stream: int, table: int) -> None:
        """Call cuLaunchKernelEx. `table` is the address of the pointers to the arguments."""
        if status := self.try_call(config, stream, table):
            self.retry_or_raise(status, config, stream, table)

    def try_call(self, config: LaunchConfig, stream: int, table: int) -> int:
        packed = config.by_stream.get(stream) or config.packed_for(stream)
        return self.state.calls.launch(packed, as_param(self.function), as_param(table), None)

    def retry_or_raise(self, status: int, config: LaunchConfig, stream: int, table: int) -> None:
        """Deal with a launch that failed. If the context may be why, try once more with it current."""
        if status in _WRONG_CONTEXT:
            with self.state.activated(self.module, relaxed=False):
                status = self.try_call(config, stream, table)
        if status:
            error = error_for(
                self.state.cu, "cuLaunchKernelEx", (config, self.function, config, None), status
            )
            raise self._launch_error(config, error)

    def _launch_error(self, config: LaunchConfig, error: CudaError) -> CudaError:
        message = f"cannot launch {self.arguments.signature} with {config}: {error}"
        if error.code in _OUT_OF_RESOURCES:
            message += f"; {self.limits.describe_resources()}"
        return reworded(error, message)


def _is_immutable(option: object) -> bool:
    if type(option) is tuple:
        return all(type(length) is int for length in option)
    return option is None or type(option) in (int, bool)
