"""The errors for what a launch did. Their first line has the form of the CPU driver's reports."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rawcuda import raw
from rawcuda.debug import diagnoses
from rawcuda.debug.mode.ledger import Block, ModuleRecord
from rawcuda.debug.mode.places import here
from rawcuda.debug.mode.rewrite import Site, split_site
from rawcuda.debug.mode.watch import Witness
from rawcuda.errors import CudaError, KernelError
from rawcuda.raw.failures import logged_reason, status_name
from rawcuda.spans import NEAR_NULL, Span, nearest, thread_of

if TYPE_CHECKING:
    from rawcuda.debug.mode.monitor import Monitor
    from rawcuda.debug.mode.ranges import Territory


class Report:
    def __init__(self, monitor: Monitor, kernel: str | None, module: ModuleRecord | None) -> None:
        """With no kernel, it is about a graph."""
        self.territory: Territory | None = None
        self._monitor, self._ledger, self._kernel, self._module = monitor, monitor.ledger, kernel, module

    def of_refusal(self, witness: Witness, refused: int, unchecked: int) -> KernelError:
        headline, block, status = self._access(witness)
        skipped = "the access was" if refused == 1 else f"{refused:,} accesses were"
        others = f"; {unchecked:,} to unknown memory went unchecked" if unchecked else ""
        notes = [
            *self._notes(witness.address, block),
            f"{skipped} skipped, and the context is still usable{others}",
        ]
        return _error(status, headline, notes)

    def of_fault(self, error: CudaError, first_unchecked: Witness | None) -> KernelError:
        what = f"kernel {self._kernel}" if self._kernel else "a graph"
        headline, notes = f"{what} faulted with {error.name}", [f"launched at {here()}"]
        if reason := logged_reason(self._monitor.cu._read_log(), "cuStreamQuery", error.code):
            headline += f": {self._with_original_line(reason)}"
        elif first_unchecked:
            notes.insert(0, f"its first access to unknown memory: {self._access(first_unchecked)[0]}")
            notes[1:] = self._notes(first_unchecked.address, None)
        if self._monitor.options.guard_pages and error.code == raw.CUDA_ERROR_MISALIGNED_ADDRESS:
            notes.append("if the kernel counts on aligned allocations, set debug mode's guard_alignment")
        failures = raw.load(self._monitor.front)._failures
        failures.first_fault = (
            failures.first_fault or f"{what}, launched at {here()}, faulted with {error.name}"
        )
        return _error(error.code, headline, [*notes, "only a new process can use CUDA again"])

    def of_stale_argument(self, words: Iterable[int]) -> KernelError | None:
        """For a kernel that cannot check itself."""
        for word in words:
            if (block := self._ledger.blocks.find(word)) and block.freed and block.usable.holds(word):
                relation = block.usable.relation_to(word)
                headline = f"kernel {self._kernel} was given {word:#x}, which {relation}, which was freed"
                return _error(
                    raw.CUDA_ERROR_ILLEGAL_ADDRESS, headline, [*block.history(), f"not launched at {here()}"]
                )
        return None

    def of_unloaded(self) -> KernelError:
        assert self._module
        notes = [
            f"loaded at {self._module.made}",
            f"unloaded at {self._module.unloaded}",
            f"not launched at {here()}",
        ]
        return _error(
            raw.CUDA_ERROR_INVALID_HANDLE,
            f"kernel {self._kernel} belongs to a module that was unloaded",
            notes,
        )

    def _access(self, witness: Witness) -> tuple[str, Block | None, int]:
        number, index = split_site(witness.site)
        modules = (module.rewritten for module in list(self._ledger.modules.values()))
        rewritten = next(module for module in modules if module and module.number == number)
        site = rewritten.sites[index]
        problem, block, status = self._problem(site, witness.address)
        thread = thread_of(self._kernel or site.function.source_name, witness.block, witness.thread)
        access = f"the {site.nbytes}-byte {site.verb} at {witness.address:#x}"
        return f"{thread}: {access} {problem}, at {rewritten.describe_location(site)}", block, status

    def _problem(self, site: Site, address: int) -> tuple[str, Block | None, int]:
        status = raw.CUDA_ERROR_ILLEGAL_ADDRESS
        allowed = [span for span, _ in self.territory.allowed] if self.territory else []
        block, span = self._ledger.blocks.find(address), next((s for s in allowed if s.holds(address)), None)
        if not span and (not block or block.freed):
            # What is held back in a destroyed context's place may cover several of its allocations.
            block = (
                block if block and block.usable.holds(address) else self._ledger.ghost_at(address) or block
            )
        if span := block.usable if block else span:
            relation = span.relation_to(address, site.nbytes)
            if block and block.freed:
                return f"{relation}, which was freed", block, status
            if not span.holds(address, site.nbytes):
                return relation, block, status
            if address % site.nbytes:
                return f"is misaligned; it {relation}", block, raw.CUDA_ERROR_MISALIGNED_ADDRESS
            return f"{relation}, which is read-only", block, status
        closest = nearest([*self._live(), *allowed], address)
        relation = closest.relation_to(address) if closest else "is in no allocation, and there are none"
        if address < NEAR_NULL:
            relation = f"goes through a null pointer, and {relation}"
        elif self.territory and any(span.holds(address) for span in self.territory.forbidden):
            relation = f"looks like a host address, which a device cannot use, and {relation}"
        return relation, None, status

    def _notes(self, address: int, block: Block | None) -> list[str]:
        likely = (
            []
            if block
            else [*diagnoses.mangled_addresses(address, self._live())] or [*diagnoses.data_in(address)]
        )
        return [
            *(story[0].lower() + story[1:] for story in likely),
            *(block.history() if block else ()),
            f"launched at {here()}",
        ]

    def _live(self) -> list[Span]:
        return [block.usable for block in self._ledger.live_blocks()]

    def _with_original_line(self, reason: str) -> str:
        """The CPU driver quotes the line that it ran, checks and all."""
        rewritten = self._module and self._module.rewritten
        quoted = re.search(r"at PTX line (\d+)(?: \(.*?:\d+\))?: ", reason)
        return (
            reason[: quoted.end()] + rewritten.source.line_text(int(quoted[1])).rstrip(";")
            if rewritten and quoted
            else reason
        )


def _error(status: int, headline: str, notes: list[str]) -> KernelError:
    return KernelError("\n  ".join([headline, *notes]), status, status_name(status))
