"""Calls, returns, and the instructions that allocate on the stack."""

from __future__ import annotations

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.arguments import FrameSlot, LiteralSlot, RegisterSlot, Slot
from rawcuda.cpu.executor.code import Jump, Step, Transfers
from rawcuda.cpu.executor.decoder import SINK, Decoder, lowers
from rawcuda.cpu.executor.errors import FaultError, InvalidPtxError, UnsupportedError
from rawcuda.cpu.executor.module_symbols import CallSite
from rawcuda.cpu.executor.registers import CALLER, FRAME_END, FRAME_START
from rawcuda.cpu.executor.scope import FrameVariable, Routine, registers_of
from rawcuda.cpu.executor.syscalls import SYSCALLS
from rawcuda.cpu.executor.threads import ActiveThreads
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx import Function
from rawcuda.ptx.syntax import Group, Name, Operand

MAX_LOCAL_BYTES = 512 << 10  # This is a GPU's limit for one thread.
_MAX_BATCH_STACK_BYTES = 256 << 20
_MIN_CALL_BYTES = 8  # A GPU keeps at least a return address on the stack for each level of recursion.


@lowers("call", terminator=True)
def _call(decoder: Decoder) -> Step:
    """The operands are `(results), function, (arguments), prototype`. Only the function is required."""
    decoder.flag("uni")
    operands = list(decoder.operands(1, 2, 3, 4))
    results = _decode_slots(decoder, operands.pop(0)) if isinstance(operands[0], Group) else []
    if not operands:
        raise InvalidPtxError("'call' needs a function after its list of results")
    arguments = _decode_slots(decoder, operands[1]) if operands[1:] and isinstance(operands[1], Group) else []
    callee, module = decoder.resolve(operands[0]), decoder.module
    decoder.block.successors.append(decoder.next_block)
    call_site = np.array([len(module.call_sites)], np.uint64)
    module.call_sites.append(CallSite(decoder.instruction, results, decoder.next_block))

    def enter(threads: ActiveThreads, routine: Routine) -> Jump:
        inner = ActiveThreads(threads.batch, threads.depth + 1, threads.lanes)
        inner[CALLER], inner[FRAME_START] = call_site, _align_up(threads[FRAME_END], routine.frame_alignment)
        _set_frame_end(inner, inner[FRAME_START] + routine.frame_bytes)
        inner.save([CALLER, FRAME_START, FRAME_END])
        if checker := threads.batch.checker:
            checker.enter_frame(inner)
        for argument, parameter in zip(arguments, routine.parameters, strict=True):
            _pass_value(argument, threads, parameter, inner)
        return Jump(routine.entry, inner.depth, inner.lanes)

    if isinstance(callee, Routine):
        _check_direct_call(callee.declaration, arguments, results)
        if not callee.declaration.has_body:
            return _system_call(decoder, callee.declaration.name, arguments, results)
        decoder.routine.callees.add(callee)
        return lambda threads: [enter(threads, callee)]
    decoder.routine.calls_through_pointers = True
    read_pointer = decoder.read(operands[0], "u64")

    def call_through_pointers(threads: ActiveThreads) -> Transfers:
        addresses, jumps = threads.broadcast(read_pointer(threads)), []
        for address in np.unique(addresses).tolist():
            callers = threads.subset(np.flatnonzero(addresses == address))
            routine = module.functions_by_address.get(address)
            if routine is None or not routine.is_address_taken:
                problem = f"it calls {address:#x}, which is no function of its module"
                raise FaultError(callers.lanes[0], problem, raw.CUDA_ERROR_INVALID_PC)
            if len(routine.parameters) != len(arguments) or len(routine.results) < len(results):
                problem = f"it calls {routine.declaration.source_name} with the wrong parameters"
                raise FaultError(callers.lanes[0], problem, raw.CUDA_ERROR_LAUNCH_FAILED)
            jumps.append(enter(callers, routine))
        return jumps

    return call_through_pointers


@lowers("ret", terminator=True)
def _return(decoder: Decoder) -> Step:
    decoder.flag("uni")
    routine, call_sites = decoder.routine, decoder.module.call_sites
    if routine.declaration.is_kernel:
        return lambda threads: threads.batch.exit_threads(threads.lanes)

    def step(threads: ActiveThreads) -> Transfers:
        # Threads that run a function together may have called it from different places.
        callers, jumps = threads[CALLER], []
        indices = np.unique(callers).tolist()
        for index in indices:
            inner = threads if len(indices) == 1 else threads.subset(np.flatnonzero(callers == index))
            outer = ActiveThreads(threads.batch, threads.depth - 1, inner.lanes)
            for target, result in zip(call_sites[index].results, routine.results, strict=False):
                _pass_value(result, inner, target, outer)
            jumps.append(Jump(call_sites[index].next_block, outer.depth, outer.lanes))
        return jumps

    return step


@lowers("alloca")
def _allocate_on_stack(decoder: Decoder) -> Step:
    ptx_type = decoder.choice("u32", "u64")
    decoder.flag("local")
    target, size, *rest = decoder.operands(2, 3)
    read_size, write = decoder.read(size, ptx_type), decoder.write(target, ptx_type)
    alignment = max([8, *(value for value in rest if isinstance(value, int))])
    decoder.writes.append(FRAME_END)

    def step(threads: ActiveThreads) -> None:
        start = _align_up(threads[FRAME_END], alignment)
        # The size is capped so that a huge one overflows the stack, and does not wrap around.
        _set_frame_end(threads, start + np.minimum(read_size(threads), 2 * MAX_LOCAL_BYTES))
        write(threads, start)

    return step


@lowers("stacksave stackrestore")
def _save_or_restore_stack(decoder: Decoder) -> Step:
    ptx_type, (stack_pointer,) = decoder.choice("u32", "u64"), decoder.operands(1)
    if decoder.opcode == "stacksave":
        write = decoder.write(stack_pointer, ptx_type)
        return lambda threads: write(threads, threads[FRAME_END])
    read = decoder.read(stack_pointer, ptx_type)
    decoder.writes.append(FRAME_END)
    return lambda threads: _set_frame_end(threads, read(threads).astype(np.uint64))


def _pass_value(source: Slot, sender: ActiveThreads, target: Slot, receiver: ActiveThreads) -> None:
    target.put(receiver, source.get(sender, target.nbytes))
    if checker := sender.batch.checker:
        checker.pass_value(source, sender, target, receiver)


def _decode_slots(decoder: Decoder, group: Operand) -> list[Slot]:
    """Decode a call's list of arguments or of results."""
    slots: list[Slot] = []
    for operand in decoder.elements(group):
        if isinstance(operand, int | float) or operand == SINK:
            value = 0 if isinstance(operand, Name) else operand
            slots.append(LiteralSlot(decoder.read(value, "b32"), decoder.read(value, "b64")))
        elif registers := registers_of(symbol := decoder.resolve(operand)):
            decoder.reads += registers
            slots.append(RegisterSlot(registers))
        elif isinstance(symbol, FrameVariable) and symbol.space == "param":
            slots.append(FrameSlot(symbol.offset, symbol.nbytes))
        else:
            raise InvalidPtxError("an argument of 'call' must be a register, a constant or a .param variable")
    return slots


def _check_direct_call(callee: Function, arguments: list[Slot], results: list[Slot]) -> None:
    """Raise InvalidPtxError if a call does not match the declaration of its function."""
    if callee.is_kernel:
        raise InvalidPtxError(f"'{callee.name}' is a kernel, and 'call' needs a device function")
    if not all(parameter.nbytes for parameter in callee.parameters):
        raise UnsupportedError  # An array of unknown size holds the arguments of a variadic function.
    lists = {"parameters": (arguments, callee.parameters), "results": (results, callee.results)}
    for noun, (given, declared) in lists.items():
        if len(given) != len(declared):
            raise InvalidPtxError(
                f"Call has wrong number of {noun}: '{callee.name}' has {len(declared)}, not {len(given)}"
            )
        for slot, parameter in zip(given, declared, strict=True):
            if isinstance(slot, RegisterSlot) and slot.nbytes != parameter.nbytes:
                raise InvalidPtxError(
                    f"Type of argument does not match formal parameter '{parameter.name}': "
                    f"it takes {parameter.nbytes} bytes, and the register has {slot.nbytes}"
                )


def _system_call(decoder: Decoder, name: str, arguments: list[Slot], results: list[Slot]) -> Step:
    """Return the step for a call to a function that the module declares but does not define."""
    if name.startswith(("cuda", "__cuda")) and name not in SYSCALLS:
        raise UnsupportedError  # These belong to the device runtime, which launches kernels from kernels.
    syscall, next_block = SYSCALLS.get(name), decoder.next_block
    if syscall is None or len(arguments) != syscall.parameter_count:
        raise InvalidPtxError(f"Unresolved extern function '{name}'")
    decoder.routine.syscalls.add(name)
    # The bytes of a word that lie beyond a narrow argument are junk.
    masks = {slot: np.uint64(2 ** (8 * min(slot.nbytes, 8)) - 1) for slot in arguments}

    def step(threads: ActiveThreads) -> Transfers:
        values = [threads.broadcast(slot.get(threads, 8)[0] & masks[slot]) for slot in arguments]
        returned = syscall.run(threads, *values)
        for slot in results:
            slot.put(threads, [np.array(returned, np.uint64)])
            if checker := threads.batch.checker:
                checker.return_from_system(name, threads, slot, returned)
        return [Jump(next_block, threads.depth, threads.lanes)]

    return step


def _align_up(offsets: Lanes, alignment: int) -> Lanes:
    return (offsets + (alignment - 1)) // alignment * alignment


def _set_frame_end(threads: ActiveThreads, ends: Lanes) -> None:
    """Move the top of each thread's stack. Raises FaultError if a stack overflows."""
    batch, launch, depth = threads.batch, threads.batch.launch, threads.depth
    nbytes, lane = int(ends.max()), threads.lanes[int(ends.argmax())]
    stack_size = launch.context.stack_bytes
    if (depth - launch.routine_count) * _MIN_CALL_BYTES > stack_size:
        raise FaultError(lane, f"its stack overflows, {depth} calls deep; stack_size is {stack_size:,} bytes")
    register_bytes = 8 * depth * launch.max_register_count
    if nbytes > MAX_LOCAL_BYTES or (nbytes + register_bytes) * batch.thread_count > _MAX_BATCH_STACK_BYTES:
        raise FaultError(
            lane, f"its stack overflows, with {nbytes:,} bytes of local memory {depth} calls deep"
        )
    batch.grow_local_memory(nbytes)
    threads[FRAME_END] = ends
