"""Stubs that update a kernel node's arguments, with the same generated checks as the Python launch stub.

A stub takes a `GraphResource`, a `KernelNode` and the new values. If those are not plainly right, it raises
before it has changed anything, and the caller uses the general path.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from textwrap import indent
from typing import Any

from rawcuda.core.interop.kernel_argument import KernelArgument
from rawcuda.core.launch.arguments import Converted
from rawcuda.core.launch.launcher import Launch
from rawcuda.core.launch.python_stub import argument_checks, struct_code, stub_namespace

# Work that another library has queued on an array comes before the graph if it is in the default stream.
# Any other stream has to be waited for, which the general path does.
_SOURCE = """\
def update(graph, node, values):
    [{arguments}] = values
    library = arrays = None
{checks}
    data, resources = pack_values({values}), [{resources}]
    if library is not None:
        if library.current_stream(ordinal) > CU_STREAM_LEGACY:
            raise Unusual
        arrays = {{}}
{arrays}
    with graph.lock:
        {store}
        if graph.is_exposed:
            graph.update_executable()
"""
# The first two are what `set_arguments` comes down to in their cases.
_STORE_ALL = (
    "graph.changed[node] = None; node.memory[span] = data; node.resources = resources; node.arrays = arrays"
)
_STORE_NUMBER = "graph.changed[node] = None; node.memory[span] = data; node.resources[indices] = resources"
_STORE_POINTER = "node.set_arguments(graph.changed, indices, span, data, resources, arrays)"
_ARRAY = "if type(a{i}) in library.array_types:\n    arrays[{i}] = a{i}\n"
_RESOURCES = "(a{i}._resource,) if type(a{i}) in BUFFER_TYPES else (), "


def make_stub(launch: Launch, indices: slice, span: slice) -> Callable[..., None]:
    """Return the stub for the arguments at `indices`, whose bytes lie at `span` in a node's memory."""
    layout = launch.launcher.arguments
    parameters = {index: slot.parameter for index, slot in enumerate(layout.slots[indices], indices.start)}
    pointers = {index for index, parameter in parameters.items() if parameter.takes_pointers}

    def convert(index: int, value: object, is_strided: bool) -> Converted:
        if isinstance(value, KernelArgument):
            raise TypeError("the stub would not keep alive what this points to")
        return layout.convert(index, value, is_strided)

    source = _SOURCE.format(
        arguments=", ".join(f"a{index}" for index in parameters),
        checks=indent("".join(argument_checks(*item, False) for item in parameters.items()), " " * 4),
        values=", ".join(f"v{index}" for index in parameters),
        resources="".join(
            _RESOURCES.format(i=index) if index in pointers else "(), " for index in parameters
        ),
        arrays=indent("".join(_ARRAY.format(i=index) for index in pointers), " " * 8),
        store=_STORE_ALL
        if len(parameters) == len(layout.slots)
        else _STORE_POINTER
        if pointers
        else _STORE_NUMBER,
    )
    codes = (f"{struct_code(parameter)}{-parameter.nbytes % 8}x" for parameter in parameters.values())
    namespace: dict[str, Any] = stub_namespace(launch.launcher) | {
        "__name__": __name__,
        "convert": convert,
        "indices": indices,
        "pack_values": struct.Struct("".join(codes)).pack,
        "span": span,
        "strided": launch.is_strided,
    }
    exec(compile(source, "<rawcuda update>", "exec"), namespace)
    stub: Callable[..., None] = namespace.pop("update")  # Among its own globals, it would be a cycle.
    return stub
