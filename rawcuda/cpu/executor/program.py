"""Loads a PTX module for the executor, and finds out what each of its kernels needs in order to run."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rawcuda.cpu.executor.batch import Batch
from rawcuda.cpu.executor.code import BasicBlock
from rawcuda.cpu.executor.errors import InvalidPtxError
from rawcuda.cpu.executor.lowering import Statement, lower_routine
from rawcuda.cpu.executor.module_symbols import RESERVED_SHARED, ModuleSymbols
from rawcuda.cpu.executor.registers import CALLER
from rawcuda.cpu.executor.scope import Routine
from rawcuda.cpu.executor.validation import check_variable
from rawcuda.cpu.memory import Region
from rawcuda.ptx import Variable
from rawcuda.ptx.locations import describe_location
from rawcuda.ptx.parser import describe
from rawcuda.ptx.source import Source
from rawcuda.ptx.syntax import Instruction
from rawcuda.raw.kernel_checks import KernelChecker


class Program:
    """A loaded module: its variables have memory and initial values, and its functions are ready to run.

    `allocate` supplies the memory of each global and constant. The constructor raises ImageError for a syntax
    error, and InvalidPtxError for any other mistake.
    """

    def __init__(self, source: Source, allocate: Callable[[Variable], Region]) -> None:
        self.source = source
        self.symbols = symbols = ModuleSymbols(describe(source), allocate)
        self.kernels = symbols.kernels
        self.globals: dict[str, Region] = {}
        self.statements: dict[Routine, dict[BasicBlock, list[Statement]]] = {}
        self.checker: KernelChecker | None = None  # Debug mode sets this to have the kernels checked.
        for variable in symbols.description.globals.by_symbol.values():
            check_variable(variable)
            if variable.name in symbols.scope.symbols:
                raise InvalidPtxError(f"'{variable.name}' is the name of both a variable and a function")
            if region := symbols.declare(variable, symbols.scope):
                self.globals[variable.name] = region
        for function in symbols.functions_by_address.values():
            self.statements[function] = lower_routine(function, symbols)
        # No launch runs two kernels, so the kernels' own shared variables can all have the same addresses.
        first_kernel_address = symbols.next_shared_address
        for kernel in self.kernels.values():
            symbols.next_shared_address = first_kernel_address
            self.statements[kernel] = lower_routine(kernel, symbols)
        symbols.write_initial_values()

    def reachable_from(self, roots: Iterable[Routine], *, through_pointers: bool = False) -> set[Routine]:
        """Return `roots` and all that they may call. A pointer may be to any whose address is taken."""
        found: set[Routine] = set()
        frontier = list(roots)
        while frontier:
            if (routine := frontier.pop()) not in found:
                found.add(routine)
                frontier += routine.callees
                if through_pointers and routine.calls_through_pointers:
                    frontier += (f for f in self.symbols.functions_by_address.values() if f.is_address_taken)
        return found

    def describe_location(self, instruction: Instruction, callers: Iterable[Instruction] = ()) -> str:
        return describe_location(self.source, self.symbols.description.files, instruction, callers)


class Kernel:
    """A kernel of a program, with facts that are gathered from every function that it may call."""

    def __init__(self, program: Program, routine: Routine) -> None:
        self.program = program
        self.routine = routine
        self.name = routine.declaration.source_name
        self.routines = routines = program.reachable_from([routine], through_pointers=True)
        self.static_shared = sorted({v for r in routines for v in r.shared_variables if v.nbytes})
        self.static_shared_bytes = sum(v.nbytes for v in self.static_shared if v != RESERVED_SHARED)
        self.syscalls = {name for r in routines for name in r.syscalls}
        self.may_poll = any(r.may_poll for r in routines)
        self.may_spin_on_lock = any(r.may_spin_on_lock for r in routines)
        self.may_recurse = any(
            r.calls_through_pointers or r in program.reachable_from(r.callees) for r in routines
        )
        # A function that only a pointer can reach may never run, so it is no reason to refuse the launch.
        unsupported = [r.unsupported for r in program.reachable_from([routine]) if r.unsupported]
        self.unsupported = min(unsupported, key=lambda instruction: instruction.line, default=None)

    def callers(self, batch: Batch, depth: int, lane: int) -> list[Instruction]:
        """Return the call instructions on a thread's stack, the innermost first."""
        indices = (batch.frame(level)[CALLER] for level in range(depth, 0, -1))
        call_sites = self.program.symbols.call_sites
        return [call_sites[index[lane % len(index)]].instruction for index in indices]
