"""Calls, returns and the stack."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rawcuda import raw
from rawcuda.cpu.executor.code import BasicBlock, InvalidError, Place, Routine, UnsupportedError
from rawcuda.cpu.executor.places import InFrame, InRegisters, Literal
from rawcuda.cpu.executor.scope import Framed
from rawcuda.cpu.executor.services import SERVICES
from rawcuda.cpu.executor.site import Site, lowers
from rawcuda.cpu.executor.wave import CALLER, FRAME_END, FRAME_START, FaultError, Register, Step, Wave
from rawcuda.cpu.memory import Lanes
from rawcuda.ptx import Function
from rawcuda.ptx.syntax import Group, Instruction, Name, Operand

MOST_LOCAL_BYTES = 512 << 10
_MOST_BATCH_BYTES = 256 << 20
_LEAST_CALL_BYTES = 8  # a GPU keeps at least a return address for each level of recursion


class CallSite(NamedTuple):
    results: list[Place]
    following: BasicBlock
    instruction: Instruction


@lowers("call", ends_block=True)
def _call(site: Site) -> Step:
    site.flag("uni")
    operands = list(site.operands(1, 2, 3, 4))
    results = _places(site, operands.pop(0)) if isinstance(operands[0], Group) else []
    if not operands:
        raise InvalidError("'call' needs a function")
    arguments = _places(site, operands[1]) if operands[1:] and isinstance(operands[1], Group) else []
    callee, program = site.meaning(operands[0]), site.program
    site.block.successors.append(following := site.following)
    number = np.array([len(program.call_sites)], np.uint64)
    program.call_sites.append(CallSite(results, following, site.instruction))

    def enter(wave: Wave, routine: Routine) -> None:
        if len(routine.parameters) != len(arguments) or len(routine.results) < len(results):
            problem = f"it calls {routine.declaration.source_name} with the wrong parameters"
            raise FaultError(wave.lanes[0], problem, raw.CUDA_ERROR_LAUNCH_FAILED)
        inner = Wave(wave.batch, wave.depth + 1, wave.lanes)
        inner[CALLER], inner[FRAME_START] = number, _aligned(wave[FRAME_END], routine.frame_alignment)
        _extend_stack(inner, inner[FRAME_START] + routine.frame_bytes)
        inner.save([CALLER, FRAME_START, FRAME_END])
        for argument, parameter in zip(arguments, routine.parameters, strict=True):
            parameter.put(inner, argument.get(wave, parameter.nbytes))
        wave.batch.resume(routine.entry, inner.depth, inner.lanes)

    if isinstance(callee, Routine):
        _check_call(callee.declaration, arguments, results)
    if isinstance(callee, Routine) and callee.declaration.has_body:
        site.routine.callees.add(callee)
        return lambda wave: enter(wave, callee)
    if isinstance(callee, Routine):
        return _call_service(site, callee.declaration.name, arguments, results)
    site.routine.calls_through_pointers = True
    read = site.read(operands[0], "u64")

    def through_pointers(wave: Wave) -> None:
        addresses = wave.each(read(wave))
        for address in np.unique(addresses).tolist():
            part = wave.subset(np.flatnonzero(addresses == address))
            if address not in program.functions:
                problem = f"it calls {address:#x}, which is no function of its module"
                raise FaultError(part.lanes[0], problem, raw.CUDA_ERROR_INVALID_PC)
            enter(part, program.functions[address])

    return through_pointers


@lowers("ret", ends_block=True)
def _return(site: Site) -> Step:
    site.flag("uni")
    routine, call_sites = site.routine, site.program.call_sites
    if routine.declaration.is_kernel:
        return lambda wave: wave.batch.retire(wave.lanes)

    def step(wave: Wave) -> None:
        callers = wave[CALLER]
        numbers = np.unique(callers).tolist()
        for number in numbers:
            inner = wave if len(numbers) == 1 else wave.subset(np.flatnonzero(callers == number))
            outer = Wave(wave.batch, wave.depth - 1, inner.lanes)
            for target, result in zip(call_sites[number].results, routine.results, strict=False):
                target.put(outer, result.get(inner, target.nbytes))
            wave.batch.resume(call_sites[number].following, outer.depth, outer.lanes)

    return step


@lowers("alloca")
def _allocate(site: Site) -> Step:
    kind = site.choice("u32", "u64")
    site.flag("local")
    target, size, *alignment = site.operands(2, 3)
    read, write = site.read(size, kind), site.write(target, kind)
    multiple = max([8, *(value for value in alignment if isinstance(value, int))])
    site.routine.services.add("alloca")
    site.writes.append(FRAME_END)

    def step(wave: Wave) -> None:
        start = _aligned(wave[FRAME_END], multiple)
        _extend_stack(wave, start + np.minimum(read(wave), 2 * MOST_LOCAL_BYTES))
        write(wave, start)

    return step


@lowers("stacksave stackrestore")
def _mark_stack(site: Site) -> Step:
    kind, (mark,) = site.choice("u32", "u64"), site.operands(1)
    if site.opcode == "stacksave":
        write = site.write(mark, kind)
        return lambda wave: write(wave, wave[FRAME_END])
    read = site.read(mark, kind)
    site.writes.append(FRAME_END)
    return lambda wave: _extend_stack(wave, read(wave).astype(np.uint64))


def _check_call(callee: Function, arguments: list[Place], results: list[Place]) -> None:
    """Raise InvalidError if a direct call does not match the declaration of its function."""
    if callee.is_kernel:
        raise InvalidError(f"'{callee.name}' is a kernel, and 'call' needs a device function")
    if not all(parameter.nbytes for parameter in callee.parameters):
        raise UnsupportedError  # An array of unknown size holds the arguments of a variadic function.
    for noun, given, declared in [
        ("parameters", arguments, callee.parameters),
        ("results", results, callee.results),
    ]:
        if len(given) != len(declared):
            raise InvalidError(
                f"Call has wrong number of {noun}: '{callee.name}' has {len(declared)}, not {len(given)}"
            )
        for place, parameter in zip(given, declared, strict=True):
            if isinstance(place, InRegisters) and place.nbytes != parameter.nbytes:
                raise InvalidError(
                    f"Type of argument does not match formal parameter '{parameter.name}': "
                    f"it takes {parameter.nbytes} bytes, and the register has {place.nbytes}"
                )


def _call_service(site: Site, name: str, arguments: list[Place], results: list[Place]) -> Step:
    if name.startswith(("cuda", "__cuda")):  # the device runtime: launches from kernels, and grid groups
        raise UnsupportedError
    if name not in SERVICES or len(arguments) != SERVICES[name].__code__.co_argcount - 1:
        raise InvalidError(f"Unresolved extern function '{name}'")
    site.routine.services.add(name)
    following = site.following

    def step(wave: Wave) -> None:
        masks = [np.uint64(2 ** (8 * min(place.nbytes, 8)) - 1) for place in arguments]
        values = [
            wave.each(place.get(wave, 8)[0] & mask) for place, mask in zip(arguments, masks, strict=True)
        ]
        outcome = SERVICES[name](wave, *values)
        for place in results:
            place.put(wave, [np.array(outcome, np.uint64)])
        wave.batch.resume(following, wave.depth, wave.lanes)

    return step


def _places(site: Site, group: Operand) -> list[Place]:
    places: list[Place] = []
    for operand in site.elements(group):
        if isinstance(operand, int | float) or operand == Name("_"):
            value = 0 if isinstance(operand, Name) else operand
            places.append(Literal(site.read(value, "b32"), site.read(value, "b64")))
        elif isinstance(meaning := site.meaning(operand), Register | list):
            registers = meaning if isinstance(meaning, list) else [meaning]
            site.reads += registers
            places.append(InRegisters(registers))
        elif isinstance(meaning, Framed) and meaning.space == "param":
            places.append(InFrame(meaning.offset, meaning.nbytes))
        else:
            raise InvalidError("a call passes registers, constants and .param variables")
    return places


def _aligned(offsets: Lanes, multiple: int) -> Lanes:
    return (offsets + (multiple - 1)) // multiple * multiple


def _extend_stack(wave: Wave, ends: Lanes) -> None:
    batch, most = wave.batch, int(ends.max())
    launch = batch.launch
    levels = wave.depth - len(launch.kernel.routines)
    lane = wave.lanes[int(ends.argmax())]
    if levels * _LEAST_CALL_BYTES > launch.host.stack_bytes:
        raise FaultError(
            lane,
            f"its stack overflows, {wave.depth} calls deep; stack_size is {launch.host.stack_bytes:,} bytes",
        )
    registers = 8 * wave.depth * max(routine.register_count for routine in launch.kernel.routines)
    if most > MOST_LOCAL_BYTES or (most + registers) * batch.count > _MOST_BATCH_BYTES:
        raise FaultError(
            lane, f"its stack overflows, with {most:,} bytes of local memory {wave.depth} calls deep"
        )
    batch.grow_local(most)
    wave[FRAME_END] = ends
