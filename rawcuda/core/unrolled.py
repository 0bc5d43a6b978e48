"""The source text of the launch functions, written for one kernel's parameters.

A launch costs the driver a few microseconds, and a Python loop over the arguments would cost as much
again. So the checks are unrolled, as `dataclasses` does for `__init__`. This text only recognises
arguments that are plainly right. `Launcher` supplies its free names, the other cases and the messages.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from textwrap import indent
from types import CodeType

from rawcuda.core.parameters import Number, Opaque, Parameter

# The locals named `held...` are leases: while they live, no other thread's close frees anything.
#
# The driver reads the argument block with the GIL released, so a call takes the spare block for itself,
# or makes another. The GIL never changes hands within that one-line swap.
#
# Tests are by identity where they can be: a truth test calls into C, and that shows in the benchmark.
_TEMPLATE = """
def make_prepared(config, queue):
    spare = None
    def launch({parameters}*extra):
        nonlocal spare
{checks}
        taken, spare = spare, None
        if taken is None:
            taken = new_block(config)
        memory, call = taken
{packing}
        if (status := launch_kernel(*call)) != 0:
            retry_or_raise(status, config, call)
        {put_back}
    return launch

def make_one_shot():
    spare = None
    def launch({parameters}*extra, grid=None, block=None, shared_bytes=0, stream=None, **options):
        nonlocal spare
        if get_id(*id_arguments) != 0 or id_now.value != context_id:
            verify(program)
        queue = own_queue if stream is None else queue_for(program, stream)
        if options:
            return launch_with_options(({names}*extra,), queue, grid, block, shared_bytes, **options)
        try:
            if type(grid) is int and type(block) is int:
                config = pack_eight(grid, 1, 1, block, 1, 1, shared_bytes, queue.stream)
            else:
                config = pack_config(grid, block, shared_bytes, queue.stream)
        except PACKING_ERRORS:
            config = pack_config(grid, block, shared_bytes, queue.stream)
{checks}
        taken, spare = spare, None
        if taken is None:
            taken = new_block(config)
        memory, call = taken
{packing}
        if (status := launch_kernel(config, call[1], call[2], None)) != 0:
            retry_or_raise(status, config, (config, *call[1:]))
        {put_back}
    return launch
"""
_FIRST_CHECKS = """\
if extra is not NO_EXTRA{or_too_few}:
    refuse_count({names}*extra)
if (held := pointers.ticket) is None:
    held = pointers.ticket_or_refusal()
if (held_queue := queue.ticket) is None:
    return launch_slowly(config, queue, {names})
"""
_BUFFER_CHECK = """\
global usual{i}
if type(a{i}) is Buffer or (type(a{i}) is not int and isinstance(a{i}, Buffer)):
    held{i} = a{i}._resource.ticket
    if held{i} is None or (a{i}._kind is not usual{i} and a{i}._kind not in fitting{i}):
        held{i}, usual{i} = admit({i}, a{i})
    a{i} = a{i}._address{as_bytes}
elif type(a{i}) is not int and is_foreign(a{i}):
    return launch_slowly(config, queue, {names})
"""
_INTEGER_CHECK = """\
if type(a{i}) is not int and type(a{i}) not in NUMPY_INTEGERS:
    a{i} = convert({i}, a{i})
"""
_REAL_CHECK = """\
if type(a{i}) is not float and type(a{i}) is not int:
    a{i} = float(a{i}) if type(a{i}) in NUMPY_REALS else convert({i}, a{i})
"""
_FLOAT32_CHECK = """\
if not -3.4e38 < a{i} < 3.4e38:
    a{i} = convert({i}, a{i})
"""
_CONVERSION = "a{i} = convert({i}, a{i})\n"
# Packing checks every other range. It fails, too, for the upper half of an integer of unknown sign.
_PACKING = """\
try:
    pack_into(memory, 0, {names})
except PACKING_ERRORS:
    pack_into(memory, 0, *convert_all({names}))"""


def launch_code(parameters: Sequence[Parameter]) -> CodeType:
    """Code that defines `make_prepared` and `make_one_shot`."""
    names = [f"a{index}" for index in range(len(parameters))]
    listed = "".join(f"{name}, " for name in names)
    checks = _FIRST_CHECKS.format(names=listed, or_too_few=f" or {names[-1]} is MISSING" if names else "")
    checks += "".join(_check(index, parameter, listed) for index, parameter in enumerate(parameters))
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    source = _TEMPLATE.format(
        parameters="".join(f"{name}=MISSING, " for name in names) + ("/, " if names else ""),
        names=listed,
        checks=indent(checks, " " * 8),
        packing=indent(_PACKING.format(names=listed), " " * 8),
        put_back="spare = taken" if has_gil else "",
    )
    # Not cached: kernels that shared a code object would spoil each other's inline caches.
    return compile(source, "<rawcuda launch>", "exec")


def _check(index: int, parameter: Parameter, names: str) -> str:
    if isinstance(parameter, Opaque) or (isinstance(parameter, Number) and parameter.dtype.kind == "b"):
        check = f"else:\n    {_CONVERSION}" if parameter.takes_buffers else _CONVERSION
    elif parameter.code in "efd":
        check = _REAL_CHECK + (_FLOAT32_CHECK if parameter.code == "f" else "")
    else:
        check = ("el" if parameter.takes_buffers else "") + _INTEGER_CHECK
    as_bytes = ".to_bytes(8, 'little')" if isinstance(parameter, Opaque) else ""
    return ((_BUFFER_CHECK if parameter.takes_buffers else "") + check).format(
        i=index, as_bytes=as_bytes, names=names
    )
