"""Kernels, and the two ways to launch one."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from rawcuda.core.launch.arguments import ArgumentLayout
from rawcuda.core.launch.config import Dimensions, LaunchOptions
from rawcuda.core.launch.kernel_attributes import KernelAttributes
from rawcuda.core.launch.kernel_limits import KernelLimits
from rawcuda.core.launch.launcher import Launcher
from rawcuda.core.launch.signature import parameters_of
from rawcuda.core.lifetime.closeable import ProcessBound
from rawcuda.core.lifetime.resource import Resource
from rawcuda.core.loading.loaded_module import LoadedModule
from rawcuda.core.ordering.streams import StreamLike
from rawcuda.core.types.cxx import CxxType, read_parameter_list

if TYPE_CHECKING:
    from rawcuda.core.launch.accelerator import AcceleratedStubs
    from rawcuda.core.launch.python_stub import PythonStubs


class Kernel(ProcessBound):
    """A `__global__` function. It keeps its module alive."""

    def __init__(
        self, module: LoadedModule, symbol: str, handle: int, stated: list[CxxType] | None = None
    ) -> None:
        self.name = module.source_name(symbol).short
        self._module, self._symbol, self._handle, self._stated = module, symbol, handle, stated
        self._limits = KernelLimits(module, symbol, handle)

    @property
    def handle(self) -> int:
        """The `CUfunction`."""
        self._module.acquire_lease()
        return self._handle

    @property
    def signature(self) -> str:
        """The kernel's name and the types that its arguments are checked against."""
        return self._launcher.arguments.signature

    @property
    def attributes(self) -> KernelAttributes:
        """The `CU_FUNC_ATTRIBUTE_*`, such as `attributes["num_regs"]`. Some can be assigned to."""
        return KernelAttributes(self._limits)

    def typed(self, parameters: str) -> Kernel:
        """Return this kernel with its arguments checked against C++ types, such as "float* x, size_t n"."""
        kernel = Kernel(self._module, self._symbol, self._handle, read_parameter_list(parameters))
        kernel._launcher  # noqa: B018 (Types that do not fit are refused now, and not at the first launch.)
        return kernel

    def launch(
        self,
        *args: object,
        grid: Dimensions | None = None,
        block: Dimensions | None = None,
        shared_bytes: int = 0,
        stream: StreamLike = None,
        elements: int | None = None,
        cooperative: bool = False,
        cluster: Dimensions | None = None,
        strided: bool = False,
        programmatic: bool = False,
        priority: int | None = None,
    ) -> None:
        """Check and convert the arguments, and queue one run of the kernel.

        `elements` takes the place of `grid`, and gives at least one thread for each; `block` is then
        optional. `stream="current"` is the current stream of the library whose arrays are the arguments. With
        `strided`, any view is accepted, and the kernel gets the address of its first element. With
        `programmatic`, the kernel may start before the previous one in its stream has ended.
        """
        # The stub takes the same arguments, and from now on it stands in for this method.
        if "launch" not in vars(self):
            vars(self)["launch"] = self._wrapped(self._stubs.one_shot(f"{self.name}.launch"))
        options = LaunchOptions(
            grid, block, shared_bytes, elements, cooperative, cluster, programmatic, priority
        )
        vars(self)["launch"](*args, stream=stream, strided=strided, **options._asdict())

    def prepare(
        self,
        *,
        grid: Dimensions | None = None,
        block: Dimensions | None = None,
        shared_bytes: int = 0,
        stream: StreamLike = None,
        elements: int | None = None,
        cooperative: bool = False,
        cluster: Dimensions | None = None,
        strided: bool = False,
        programmatic: bool = False,
        priority: int | None = None,
    ) -> Callable[..., None]:
        """Return a function that takes the kernel's arguments and launches it, at the least cost.

        The options are those of `launch`. Any number of threads may call the function. Unlike `launch`, it
        does not notice that another library has reset the context.
        """
        options = LaunchOptions(
            grid, block, shared_bytes, elements, cooperative, cluster, programmatic, priority
        )
        launch = self._launcher.prepare(stream=stream, strided=strided, **options._asdict())
        if isinstance(launch.target, Resource):
            launch.target.acquire_lease()
        return self._wrapped(self._stubs.prepared(launch, self.name)) if launch.config else launch.run

    def occupancy(self, block: Dimensions, *, shared_bytes: int = 0) -> int:
        """Return how many such blocks each multiprocessor can run at once."""
        return self._limits.occupancy(block, shared_bytes)

    def cluster_occupancy(
        self, block: Dimensions, cluster: Dimensions | None = None, *, shared_bytes: int = 0
    ) -> int:
        """Return how many clusters of such blocks the whole device can run at once.

        `cluster` may be left out for a kernel that was compiled with one.
        """
        return self._limits.cluster_occupancy(block, cluster, shared_bytes)

    def best_block(self, *, shared_bytes: int = 0) -> int:
        """Return the number of threads in a block that fills the device best, or the required number."""
        return self._limits.best_block(shared_bytes)

    def __repr__(self) -> str:
        return f"<{'closed ' if self._module.closed_reason else ''}Kernel {self.name} of {self._module.name}>"

    def _wrapped(self, stub: Callable[..., None]) -> Callable[..., None]:
        wrap = self._module.state.capabilities.wrap_launch_stub
        return wrap(stub) if wrap else stub

    @cached_property
    def _stubs(self) -> AcceleratedStubs | PythonStubs:
        from rawcuda.core.launch.accelerator import stubs_for

        return stubs_for(self._launcher)

    @cached_property
    def _launcher(self) -> Launcher:
        parameters = parameters_of(self._module, self._symbol, self._handle, self._stated)
        return Launcher(
            self._module, self._handle, ArgumentLayout(self._module, self.name, parameters), self._limits
        )
