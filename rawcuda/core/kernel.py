"""Kernels, and the two ways to launch one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial

from rawcuda.core.attributes import Attributes
from rawcuda.core.cxx import CxxType, read_parameter_list, read_type
from rawcuda.core.geometry import Dimensions
from rawcuda.core.launcher import Factories, Launcher
from rawcuda.core.lifetime import ProcessBound
from rawcuda.core.limits import KernelLimits
from rawcuda.core.parameters import Parameter, parameter_for
from rawcuda.core.program import Program
from rawcuda.core.queues import StreamLike, Submission, queue_for
from rawcuda.errors import ArgumentError, DriverError, counted
from rawcuda.ptx import Parameter as Declared
from rawcuda.ptx.names import source_name


class Kernel(ProcessBound):
    """A `__global__` function. It keeps its module alive."""

    def __init__(
        self, program: Program, symbol: str, handle: int, stated: list[CxxType] | None = None
    ) -> None:
        self.name = source_name(symbol).short
        self._program = program
        self._symbol = symbol
        self._handle = handle
        self._stated = stated
        self._declaration = program.kernel_declaration(symbol)
        required_block = self._declaration.directives.get("reqntid") if self._declaration else None
        self._limits = KernelLimits(program, handle, required_block)

    @property
    def handle(self) -> int:
        """The `CUfunction`."""
        self._program.hold()
        return self._handle

    @property
    def signature(self) -> str:
        """The name and the parameters, in the most telling types that are known."""
        return self._launcher.signature

    @property
    def attributes(self) -> Mapping[str, int]:
        """The `CU_FUNC_ATTRIBUTE_*`, such as `attributes["num_regs"]`."""
        return Attributes("CUfunction_attribute", "CU_FUNC_ATTRIBUTE_", self._limits.attribute)

    def typed(self, parameters: str) -> Kernel:
        """This kernel, with its arguments checked against C++ types: `typed("float* x, size_t n")`."""
        kernel = Kernel(self._program, self._symbol, self._handle, read_parameter_list(parameters))
        kernel._launcher  # noqa: B018 (types that do not fit are refused now, not at the first launch)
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
    ) -> None:
        """Convert and check the arguments, and queue one run.

        `elements` stands in for `grid`, with at least a thread for each; `block` is then optional.
        """
        # The unrolled function takes the same arguments, and from now on stands in for this method.
        launch = vars(self).setdefault("launch", self._factories.one_shot())
        launch.__qualname__, launch.__doc__ = f"{self.name}.launch", self.signature
        options = {"elements": elements, "cooperative": cooperative, "cluster": cluster}
        given = {name: value for name, value in options.items() if value is not None and value is not False}
        launch(*args, grid=grid, block=block, shared_bytes=shared_bytes, stream=stream, **given)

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
    ) -> Callable[..., None]:
        """A function that takes the kernel's arguments and launches it, at the least cost.

        Any number of threads may call it. It does not notice a reset of the context by another library.
        """
        queue = queue_for(self._program, stream)
        with Submission(queue, self._program):
            config = self._limits.configure(
                queue.stream, grid, block, shared_bytes, elements, cooperative, cluster
            )
            if config is None:
                return partial(self._launcher.check_only, queue)
            self._launcher.check_geometry(config)
        launch = self._factories.prepared(config, queue)
        launch.__name__ = launch.__qualname__ = self.name
        launch.__doc__ = self.signature
        return launch

    def occupancy(self, block: Dimensions, *, shared_bytes: int = 0) -> int:
        """How many such blocks each multiprocessor can run at once."""
        return self._limits.occupancy(block, shared_bytes)

    def best_block(self, *, shared_bytes: int = 0) -> int:
        """The number of threads in a block that fills the device best."""
        return self._limits.best_block(shared_bytes)

    def __repr__(self) -> str:
        return f"<{'closed ' if self._program.fate else ''}Kernel {self.name} of {self._program.name}>"

    @cached_property
    def _factories(self) -> Factories:
        return self._launcher.compile()

    @cached_property
    def _launcher(self) -> Launcher:
        return Launcher(self._program, self._handle, self.name, self._parameters(), self._limits)

    def _parameters(self) -> list[Parameter]:
        mangled = source_name(self._symbol).parameters
        types = self._stated if self._stated is not None or mangled is None else [*map(read_type, mangled)]
        declared = self._declaration.parameters if self._declaration else None
        sizes = self._sizes(declared, types)
        if types is not None and (misfit := _misfit(types, sizes, declared)):
            if self._stated is not None:
                raise ArgumentError(f"the stated types do not fit {self.name}: {misfit}")
            types = None  # compiled where `long` has another size, say
        return [
            parameter_for(nbytes, declared[index] if declared else None, types[index] if types else None)
            for index, nbytes in enumerate(sizes)
        ]

    def _sizes(self, declared: tuple[Declared, ...] | None, types: list[CxxType] | None) -> list[int]:
        if declared is not None:
            return [parameter.nbytes for parameter in declared]
        if (sizes := self._program.parameter_sizes(self._handle)) is not None:
            return sizes
        if types is not None and all(cxx.nbytes for cxx in types):
            return [cxx.nbytes or 0 for cxx in types]
        raise DriverError(
            f"the parameter sizes of {self.name} are unknown: only a driver for CUDA 12.4 or later reads "
            "them from a cubin. Load PTX, or state them with kernel.typed()"
        )


def _misfit(types: list[CxxType], sizes: list[int], declared: tuple[Declared, ...] | None) -> str | None:
    if len(types) != len(sizes):
        return f"it has {counted(len(sizes), 'parameter')}, not {len(types)}"
    for index, (cxx, nbytes) in enumerate(zip(types, sizes, strict=True)):
        if cxx.nbytes not in (None, nbytes):
            return f"parameter {index + 1} has {counted(nbytes, 'byte')}, but {cxx.text} has {cxx.nbytes}"
        if declared and cxx.nbytes and not cxx.lanes and declared[index].type[0] in "usf":
            is_float = not cxx.stars and cxx.scalar is not None and cxx.scalar.kind == "f"
            if is_float != (declared[index].type[0] == "f") and nbytes > 2:
                return f"parameter {index + 1} is .{declared[index].type}, which {cxx.text} is not"
    return None
