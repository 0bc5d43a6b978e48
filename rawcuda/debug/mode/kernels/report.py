"""Words the errors for what a launch did. Their first line has the form of the CPU driver's own reports."""

from __future__ import annotations

import numpy as np

from rawcuda import raw
from rawcuda.debug import diagnoses
from rawcuda.debug.mode.kernels.arguments import KernelCall
from rawcuda.debug.mode.kernels.bounds import Bounds
from rawcuda.debug.mode.kernels.run import Run
from rawcuda.debug.mode.ledger import KernelRecord, Ledger
from rawcuda.debug.mode.places import here
from rawcuda.debug.mode.tally import TALLY
from rawcuda.errors import CudaError, KernelError, KernelErrorKind
from rawcuda.raw.failures import status_name
from rawcuda.raw.kernel_checks import AccessKind, BadAccess
from rawcuda.spans import BEYOND_ANY_MEMORY, NEAR_NULL, nearest, thread_of

_VERBS = {AccessKind.READ: "read", AccessKind.WRITE: "write", AccessKind.ATOMIC: "atomic update"}
# Each kind of mistake has the status that the driver gives for the most similar fault.
_STATUSES: dict[KernelErrorKind, int] = {
    "out_of_bounds": raw.CUDA_ERROR_ILLEGAL_ADDRESS,
    "freed": raw.CUDA_ERROR_ILLEGAL_ADDRESS,
    "read_only": raw.CUDA_ERROR_ILLEGAL_ADDRESS,
    "misaligned": raw.CUDA_ERROR_MISALIGNED_ADDRESS,
}
_FAULT_KINDS: dict[int, KernelErrorKind] = {
    raw.CUDA_ERROR_ILLEGAL_ADDRESS: "out_of_bounds",
    raw.CUDA_ERROR_MISALIGNED_ADDRESS: "misaligned",
}


def mistake_error(run: Run) -> KernelError:
    """Return the error for the first mistake of a run that has ended without a fault."""
    assert run.mistake
    if not isinstance(access := run.mistake, BadAccess):
        kind, message = access
        return _error(kind, message, [*_launch_notes(run), "the context is still usable"])
    kind, headline, notes = _describe_access(run, access)
    skipped = "the access was" if run.skipped_count == 1 else f"{run.skipped_count:,} accesses were"
    others = f"; {run.unchecked_count:,} went to memory that debug mode does not know"
    ending = f"{skipped} skipped, and the context is still usable{others if run.unchecked_count else ''}"
    return _error(kind, headline, [*notes, *_launch_notes(run, access.kernel), ending])


def fault_error(
    run: Run, fault: CudaError, reason: str, suspect: BadAccess | None, advice: list[str]
) -> KernelError:
    """Return the error for a real fault. `reason` is from the driver's log, and `suspect` may be why."""
    headline, notes = f"{run.what} faulted with {fault.name}", list[str]()
    if suspect and fault.code in _FAULT_KINDS:
        _, description, notes = _describe_access(run, suspect)
        notes.insert(0, f"its first access to unknown memory: {description}")
    elif reason:
        headline += f": {reason}"
    if isinstance(run.mistake, BadAccess):
        notes.append(f"before that, an access was skipped: {_describe_access(run, run.mistake)[1]}")
    notes += [*_launch_notes(run), *advice, "only a new process can use CUDA again"]
    return _error(_FAULT_KINDS.get(fault.code, "other"), headline, notes, fault.code)


def stale_argument_error(call: KernelCall, ledger: Ledger) -> KernelError | None:
    """Return an error if a kernel that cannot check itself is given a pointer to freed memory."""
    for word in call.words.values():
        if (block := ledger.block_at(word)) and block.freed and block.usable.holds(word):
            relation = block.usable.relation_to(word)
            headline = f"kernel {call.kernel.name} was given {word:#x}, which {relation}, which was freed"
            return _error("freed", headline, [*block.history(), f"not launched at {here()}"])
    return None


def unloaded_module_error(kernel: KernelRecord) -> KernelError:
    module, headline = kernel.module, f"kernel {kernel.name} belongs to a module that was unloaded"
    notes = [f"loaded at {module.made}", f"unloaded at {module.unloaded}", f"not launched at {here()}"]
    return _error("freed", headline, notes, raw.CUDA_ERROR_INVALID_HANDLE)


def _describe_access(run: Run, access: BadAccess) -> tuple[KernelErrorKind, str, list[str]]:
    """Return the kind of a bad access, a line that describes it, and notes on the memory."""
    address, found = access.address, run.access_map.object_at(access.address)
    if bounds := access.origin if isinstance(access.origin, Bounds) else found:
        kind, problem = _problem(access, bounds)
        notes = bounds.history()
        if found and found.block and found.block is not bounds.block and found.holds(address):
            notes.append(f"the address {found.relation_to(address)}, {' and '.join(found.history())}")
    else:
        kind, problem = "out_of_bounds", _describe_stray(run, address)
        sentences = [*diagnoses.of_mangled_address(address, run.access_map.ledger.live_near)]
        notes = [sentence[0].lower() + sentence[1:] for sentence in sentences or diagnoses.of_data(address)]
    # An access of no bytes stands for a call of `free`.
    action = f"the {access.nbytes}-byte {_VERBS[access.kind]} at" if access.nbytes else "the free of"
    thread = thread_of(access.kernel, access.block, access.thread)
    return kind, f"{thread}: {action} {address:#x} {problem}, at {access.location}", notes


def _problem(access: BadAccess, bounds: Bounds) -> tuple[KernelErrorKind, str]:
    address, nbytes = access.address, access.nbytes
    relation = bounds.relation_to(address, nbytes or 1)
    if bounds.is_freed:
        return "freed", f"{relation}, which was freed"
    if not nbytes:
        return "other", f"{relation}, so it is not a pointer that malloc returned"
    if not bounds.holds(address, nbytes):
        return "out_of_bounds", relation
    if bounds.is_in_gap(np.array([address], np.uint64), nbytes)[0]:
        return "out_of_bounds", f"falls between the elements of a view; it {relation}"
    if access.kind is not AccessKind.READ and not bounds.end_for(writes=True):
        return "read_only", f"{relation}, which is read-only"
    return "misaligned", f"is misaligned; it {relation}"


def _describe_stray(run: Run, address: int) -> str:
    """Describe an address that is neither in nor next to any object."""
    access_map = run.access_map
    closest = nearest([*access_map.ledger.live_near(0, BEYOND_ANY_MEMORY), *access_map.foreign], address)
    relation = closest.relation_to(address) if closest else "is in no allocation, and there are none"
    if address < NEAR_NULL:
        return f"goes through a null pointer, and {relation}"
    if any(access_map.forbidden.around(address)):
        return f"looks like a host address, which a device cannot use, and {relation}"
    return relation


def _launch_notes(run: Run, kernel: str | None = None) -> list[str]:
    """Say where a run was launched and, for a graph, where the guilty kernel was captured."""
    notes = [f"launched at {run.place}"]
    if run.launch_count > 1:
        notes[0] += ", or by a launch that was queued while that one still ran"
    places = {
        str(call.place): None for call in run.calls if call.kernel.name == kernel and call.place != run.place
    }
    if places:
        notes.append(f"the kernel was given its arguments at {' or '.join(list(places)[:3])}")
    return notes


def _error(kind: KernelErrorKind, headline: str, notes: list[str], status: int | None = None) -> KernelError:
    TALLY.add_mistake()
    status = status or _STATUSES.get(kind, raw.CUDA_ERROR_LAUNCH_FAILED)
    return KernelError("\n  ".join([headline, *notes]), status, status_name(status), kind)
