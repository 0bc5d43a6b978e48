"""Puts the checks into a module. Every line of the PTX keeps its number."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from rawcuda.debug.mode.rewrite.accesses import Access, accesses_of
from rawcuda.debug.mode.rewrite.emitter import ModuleFacts, is_dynamic_shared
from rawcuda.debug.mode.rewrite.origins import Origin, Origins, ParameterWord
from rawcuda.debug.mode.rewrite.scopes import Scope, instructions_in
from rawcuda.debug.mode.rewrite.segments import segments_of
from rawcuda.debug.mode.rewrite.sites import (
    DYNAMIC_SHARED,
    PREFIX,
    SLOT_BYTES,
    SLOTS,
    Bounds,
    FromParameter,
    FromSearch,
    Site,
    WholeSharedMemory,
    site_code,
)
from rawcuda.debug.mode.rewrite.skipping import Edit, segment_edits
from rawcuda.errors import ImageError
from rawcuda.ptx import Description, Function, Parameter, Variable
from rawcuda.ptx.description import body_of, body_start
from rawcuda.ptx.locations import describe_location
from rawcuda.ptx.source import Source
from rawcuda.ptx.syntax import Instruction, Name
from rawcuda.ptx.variables import lengths_span
from rawcuda.shipped import ptx_path

# The checking functions find their tables through this global.
WATCH = f"{PREFIX}_watch"
# This many bytes are added to each global array, so that an overrun does not land in the next global.
GLOBAL_GAP = 1024

# Comparing with constant memory needs no register, so the slots go there if the module leaves room for them.
_CONSTANT_BYTES, _MAX_SLOTS = 64 << 10, 256
# A thread remembers this many results of searches for reads, and as many for writes. Each takes four
# registers.
_MAX_CACHES = 4
# Blocks from these functions would not be known as such, and could be taken for freed ones.
_OTHER_ALLOCATORS = ("__nv_aligned_device_malloc", "cudaMalloc", "__cudaCDP2Malloc")
_UNALIGNED_BARRIERS_VERSION = (6, 0)


class KernelLimits(NamedTuple):
    """What a kernel needed and allowed before it was rewritten."""

    max_threads: int
    registers: int


class RewrittenModule:
    """A PTX module with checks added. The constructor raises ImageError if the module cannot be checked.

    `number` identifies the module in what the checks report, and `sites` lists the checks. `slots` has, for
    each kernel, the slot of each parameter word by its offset. `padded` names the globals that were
    lengthened.
    """

    def __init__(
        self,
        source: Source,
        description: Description,
        number: int,
        limits: Mapping[str, KernelLimits],
        *,
        reserved_shared_bytes: int = 0,
        records_footprint: bool = False,
    ) -> None:
        self.source, self.description, self.number = source, description, number
        self.sites: list[Site] = []
        self.slots: dict[str, dict[int, int]] = {}
        self.padded: set[str] = set()
        self._edits: list[Edit] = []
        self._slot_numbers = itertools.count()

        header = re.search(r"\.address_size\s+64", source.code)
        if header is None:
            raise ImageError("it has no `.address_size 64`, and only 64-bit addresses can be checked")
        if PREFIX in source.code:
            raise ImageError(f"it has a name that begins with {PREFIX}, which debug mode needs for itself")
        variables = list(description.globals.by_symbol.values())
        self._facts = self._facts_for(variables, reserved_shared_bytes, records_footprint)
        self._heap_functions = self._find_heap_functions()
        for variable in variables:
            self._pad(variable)
        functions = [*description.functions.by_symbol.values(), *description.kernels.by_symbol.values()]
        module_scope = Scope(variables)
        for function in dict.fromkeys(functions):  # A function with an alias is in the list twice.
            if function.has_body:
                if function.is_kernel:
                    self._limit_registers(function, limits[function.name])
                self._add_checks(function, Scope([*function.results, *function.parameters], module_scope))

        self.slot_count = max(min(next(self._slot_numbers), _MAX_SLOTS), 1)
        wide = (site.bounds for site in self.sites if site.access and site.access.is_wide)
        self.reaches_beyond_arguments = not all(isinstance(bounds, FromParameter) for bounds in wide)
        called = "".join(text for _, _, text in self._edits)
        self._helpers = [text for name, text in _helper_functions().items() if f" {name}," in called]
        self._edits.append((header.end(), header.end(), self._declarations(variables)))

    @property
    def uses_heap(self) -> bool:
        return bool(self._heap_functions)

    def image(self) -> bytes:
        """Return the PTX to load: the edited module, followed by the checking functions that it calls."""
        return "\n".join([self.source.edited(self._edits), *self._helpers]).encode("ascii", "replace")

    def describe_location(self, site: Site) -> str:
        return describe_location(self.source, self.description.files, site.instruction)

    def _facts_for(
        self, variables: list[Variable], reserved_bytes: int, records_footprint: bool
    ) -> ModuleFacts:
        constant_bytes = sum((v.nbytes or 0) + v.alignment for v in variables if v.space == "const")
        has_room = constant_bytes + (_MAX_SLOTS + 1) * SLOT_BYTES <= _CONSTANT_BYTES
        return ModuleFacts("const" if has_room else "global", reserved_bytes, records_footprint)

    def _declarations(self, variables: list[Variable]) -> str:
        """Return what the added code needs to have declared, on one line."""
        alignments = [v.alignment for v in variables if is_dynamic_shared(v)]
        return " ".join(
            [
                f" .visible .global .align 8 .u64 {WATCH};",
                f".visible .{self._facts.slot_space} .align 8 .b8 {SLOTS}[{self.slot_count * SLOT_BYTES}];",
                f".extern .shared .align {max(alignments, default=1)} .b8 {DYNAMIC_SHARED}[];",
                *(" ".join(text.partition("{")[0].split()) + ";" for text in self._helpers),
            ]
        )

    def _find_heap_functions(self) -> list[str]:
        """Return which of the system's `malloc` and `free` the module calls."""
        external = {
            name for name, found in self.description.functions.by_symbol.items() if not found.has_body
        }
        return [] if external.intersection(_OTHER_ALLOCATORS) else sorted(external & {"malloc", "free"})

    def _pad(self, variable: Variable) -> None:
        """Lengthen a global array by GLOBAL_GAP bytes. PTX allows its initialiser to stay shorter."""
        start, end = lengths_span(variable)
        is_plain_array = len(variable.shape) == 1 and end > start and variable.linkage != "extern"
        if variable.space == "global" and is_plain_array and variable.nbytes:
            length = variable.shape[0] + GLOBAL_GAP * variable.shape[0] // variable.nbytes
            self._edits.append((start, end, f"[{length}]"))
            self.padded.add(variable.name)

    def _limit_registers(self, kernel: Function, limits: KernelLimits) -> None:
        """Stop the compiler from using so many registers that a block which fitted before no longer does."""
        if {"maxntid", "reqntid", "maxnreg"} & kernel.directives.keys():
            return
        # Given a block size, the compiler spills to reach 32 registers, at which a multiprocessor is full.
        # That pays unless the kernel's own code needs nearly all of them. With 64, the largest block still
        # fits.
        is_tight = limits.registers in range(25, 33)
        self._insert(body_start(kernel), ".maxnreg 64 " if is_tight else f".maxntid {limits.max_threads} ")

    def _add_checks(self, function: Function, scope: Scope) -> None:
        body = body_of(function)
        code = list(instructions_in(body, scope))
        origins, caches = Origins(function, code), {kind: dict[Origin, str]() for kind in ("read", "write")}

        def sites_of(instruction: Instruction, scope: Scope) -> list[Site]:
            sites = []
            for access in accesses_of(instruction):
                if bounds := self._bounds(function, access, origins.of(access.address, scope), scope, caches):
                    sites.append(self._add_site(function, instruction, access, bounds))
            return sites

        segments = list(segments_of(body, scope, sites_of))
        for cache_name in sorted({name for of_kind in caches.values() for name in of_kind.values()}):
            low, high = f"{cache_name}_low", f"{cache_name}_high"
            self._insert(
                body_start(function) + 1, f" .reg .b64 {low}, {high}; mov.u64 {low}, 0; mov.u64 {high}, 0;"
            )
        for segment in segments:
            self._edits += segment_edits(self.source.code, segment, self._facts)
        for instruction, _ in code:
            if instruction.opcode == "call":
                self._redirect_heap_call(function, instruction)
            elif instruction.opcode in ("bar", "barrier"):
                self._allow_divergence_at(instruction)

    def _bounds(
        self,
        function: Function,
        access: Access,
        origin: Origin,
        scope: Scope,
        caches: dict[str, dict[Origin, str]],
    ) -> Bounds | None:
        """Return what an access is checked against, or None if it cannot be checked."""
        space = access.space.removesuffix("::cluster")
        if (
            isinstance(origin, Variable)
            and scope.find(origin.name) is origin
            and space in ("generic", origin.space)
        ):
            if origin.space == "param" or self._is_always_inside(access, origin):
                return None
            if origin.nbytes or origin.space == "shared":
                return origin
        if isinstance(origin, Parameter):  # This is the address of a parameter itself.
            return None
        if not access.is_wide:
            return WholeSharedMemory() if access.space == "shared" else None
        if isinstance(origin, ParameterWord):
            slots = self.slots.setdefault(function.name, {})
            if origin.offset not in slots:
                slots[origin.offset] = next(self._slot_numbers) % _MAX_SLOTS
            return FromParameter(origin, slots[origin.offset])
        of_kind = caches[kind := "write" if access.writes else "read"]
        return FromSearch(of_kind.setdefault(origin, f"{PREFIX}_{kind}{len(of_kind) % _MAX_CACHES}"))

    def _is_always_inside(self, access: Access, variable: Variable) -> bool:
        """Return whether an access names a fixed, legal place in a variable, and so needs no check."""
        base, offset, _ = access.address
        is_fixed = base == variable.name and not (access.rows or is_dynamic_shared(variable))
        is_forbidden = access.writes and variable.space == "const"
        is_recorded = self._facts.records_footprint and access.is_wide
        if not (is_fixed and isinstance(access.nbytes, int)) or is_forbidden or is_recorded:
            return False
        is_aligned = offset % access.alignment == 0 and variable.alignment % access.alignment == 0
        return is_aligned and 0 <= offset <= (variable.nbytes or 0) - access.nbytes

    def _add_site(
        self, function: Function, instruction: Instruction, access: Access | None, bounds: Bounds | None
    ) -> Site:
        code = site_code(self.number, len(self.sites), access, bounds)
        self.sites.append(Site(function, instruction, access, bounds, code))
        return self.sites[-1]

    def _redirect_heap_call(self, function: Function, call: Instruction) -> None:
        """Make a call of `malloc` or `free` go through the wrapper that keeps track of the heap's blocks."""
        callee = next(operand.name for operand in call.operands if isinstance(operand, Name))
        if callee in self._heap_functions:
            start, end = call.span
            text = " ".join(self.source.code[start:end].split())
            text = re.sub(rf"(?<![\w$%]){callee}\s*,", f" {PREFIX}_{callee},", text, count=1)
            if callee == "free":
                text = f"{text.rpartition(')')[0]}, {self._add_site(function, call, None, None).code});"
            self._edits.append((start, end, text))

    def _allow_divergence_at(self, barrier: Instruction) -> None:
        """Replace an aligned barrier with the form that the threads of a warp may reach one by one.

        A warp can diverge in the checking functions, and ptxas does not always bring it together again
        before an aligned barrier. The first threads to arrive would then count for the whole warp.
        """
        if self.description.version >= _UNALIGNED_BARRIERS_VERSION and "warp" not in barrier.modifiers:
            text = " ".join(self.source.code[slice(*barrier.span)].split())
            self._edits.append((*barrier.span, re.sub(r"\bbar\.", "barrier.", text).replace(".aligned", "")))

    def _insert(self, position: int, text: str) -> None:
        self._edits.append((position, position, text))


@cache
def _helper_functions() -> dict[str, str]:
    """Return the PTX of each function of ptx/check.cu by name, made private to the module."""
    code = Source(ptx_path("check").read_bytes(), "check.ptx").code
    found = re.finditer(rf"(?ms)^\.visible (\.func[^;{{]*?({PREFIX}\w+)\(.*?^\}})", code)
    return {function[2]: function[1] for function in found}
