"""Fuzzes what reads outside input, with atheris: `python -m tools.fuzz {ptx,keeper,safetensors,server}`.

It fails on any exception that is not a rawcuda error, and on any input that takes over 5 s. Further options,
such as -max_total_time=60, are passed to libFuzzer.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["rawcuda.ptx", "rawcuda.keeper", "rawcuda.server", "rawcuda.core"], enable_loader_override=False
):
    import rawcuda
    from rawcuda.core.loading.image import identify
    from rawcuda.cpu import CpuDriver
    from rawcuda.keeper.keeperd import wire
    from rawcuda.keeper.keeperd.endpoint import Endpoint
    from rawcuda.keeper.keeperd.requests import Request
    from rawcuda.keeper.keeperd.state import State
    from rawcuda.keeper.safetensors_format import Tensor, read_header, write_header
    from rawcuda.ptx import body, operands  # noqa: F401 (They are imported here to be instrumented.)
    from rawcuda.ptx.description import body_of
    from rawcuda.server import framing, rpc
    from rawcuda.server.session import Session

ROOT = Path(__file__).parents[1]
SCRATCH = Path(tempfile.mkdtemp(prefix="rawcuda-fuzz-"))


def fuzz_ptx(data: bytes) -> None:
    """Parse the input as a module, including the parts that are read only on demand."""
    with contextlib.suppress(rawcuda.Error):
        identify("the input", data)
        description = rawcuda.ptx.parse(data)
        for function in (*description.kernels.values(), *description.functions.values()):
            _ = function.parameters, function.results, function.directives
            _ = function.has_body and body_of(function)
        for variable in description.globals.values():
            _ = variable.nbytes, variable.initializer


def fuzz_keeper(data: bytes) -> None:
    """Give each line of the input to the keeper's state as a request, then check that nothing leaked."""
    state = State(SCRATCH / "keeper", Endpoint.open(SCRATCH / "keeper"))

    def commit(change: wire.Message, descriptors: list[int]) -> None:
        state.apply(wire.decode(wire.encode(change)), descriptors)  # This is how the standby gets it.
        state.update_locks()

    def open_lock_file() -> int:
        return os.open(state.endpoint.lock_path, os.O_RDONLY)

    commit({"change": "join", "client": 1}, [wire.Channel().detach(), open_lock_file()])
    for packet in data.split(b"\n"):
        descriptors = [open_lock_file()]
        with contextlib.suppress(wire.RefusalError):
            reply = Request(state, commit, state.clients[1], wire.decode(packet), descriptors).answer()
            assert reply is None or len(wire.encode(reply.message)) <= wire.MAX_MESSAGE_BYTES
        wire.close_all(descriptors)
    commit({"change": "leave", "client": 1}, [])
    for entry in list(state.kept.values()):
        commit({"change": "drop", "generation": entry.generation}, [])
    state.endpoint.close()
    assert (state.entries, state.offloading, state.device_bytes) == ({}, {}, 0)


def fuzz_safetensors(data: bytes) -> None:
    """Read the input as a safetensors file, and check that an accepted one's tensors lie inside it."""
    (path := SCRATCH / "input.safetensors").write_bytes(data)
    with path.open("rb") as file, contextlib.suppress(rawcuda.Error):
        for tensor in read_header(file.fileno()).tensors:
            assert tensor.file_offset + tensor.layout.nbytes <= len(data)


@cache
def _small_context() -> rawcuda.Context:
    return rawcuda.Context(driver=CpuDriver(memory_bytes=1 << 22))


def fuzz_server(data: bytes) -> None:
    """Give the input to a server session as a stream of requests, and check for internal errors."""
    # These requests would read files or start a keeper daemon.
    if b'"path"' in data or b"keep_" in data:
        return
    session, pipe = Session(_small_context), io.BytesIO(data)
    with contextlib.suppress(EOFError), contextlib.redirect_stderr(io.StringIO()) as stderr:
        while True:
            with contextlib.suppress(framing.ProtocolError):
                if reply := rpc.answer(session, framing.read(pipe), lambda method: method()):
                    framing.write(io.BytesIO(), reply)
                    assert (
                        str(rpc.INTERNAL_ERROR) + "," not in json.dumps(reply.content) or b"32603" in data
                    ), stderr.getvalue()


def _lines(*messages: object) -> bytes:
    """Join messages into one input. Bytes are kept as they are, and anything else becomes a line of JSON."""
    return b"".join(m if isinstance(m, bytes) else json.dumps(m).encode() + b"\n" for m in messages)


def _call(method: str, **params: object) -> dict[str, object]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def keeper_seeds() -> list[bytes]:
    entry = {"name": "x", "device": "d", "mapped_bytes": 4096, "nbytes": 8, "offset": 0, "is_tree": False}
    return [
        _lines(
            {"op": "hello", "id": 1, "version": 1, "newest_version": 2, "process": 7},
            {"op": "reserve", "id": 2, "shape": [2], "dtype": "<f4", "order": "C", "replace": True, **entry},
            {"op": "publish", "hold": 2},
            {"op": "release", "hold": 2},
            {"op": "get", "id": 3, "name": "x", "generation": None, "to_offload": True},
            {"op": "move", "hold": 3, "offloaded": True},
            *(
                {"op": op, "name": "x", "hold": 3, "after": 0, "force": False}
                for op in ("describe", "list", "drop", "release", "stop")
            ),
        )
    ]


def safetensors_seeds() -> list[bytes]:
    tensors = [Tensor("a", "BF16", [2, 3]), Tensor("b", "F4", [4]), Tensor("c", "F32", [0])]
    return [write_header(tensors, {"format": "pt"})[0] + bytes(14)]


def server_seeds() -> list[bytes]:
    ptx = b".version 8.0\n.target sm_50\n.address_size 64\n"
    ptx += b".global .u64 g;\n.entry k(.param .u64 a, .param .f32 b) { ret; }"
    start = _lines(
        b"#%d\n" % len(ptx),
        _call("load"),
        ptx,
        _call("alloc", shape=[2, 3], dtype="float32", order="F", pitched=True),
    )
    values = [{"buffer": 2}, {"dtype": "float32", "value": 1.5}, {"hex": "00000000", "dtype": "f4"}]
    follow_ups: list[list[object]] = [
        [
            b"#4\n",
            _call("upload", shape=[2], dtype="int16", device_order="C"),
            b"abcd",
            _call("download", buffer=3),
        ],
        [
            b"#24\n",
            _call("write", buffer=2, shape=[2, 3], dtype="f4"),
            bytes(24),
            _call("lookup", address=1.0),
        ],
        [
            _call(
                "launch",
                module=1,
                kernel="k",
                args=values[:2],
                grid=[1, 1],
                block=1,
                shared_bytes=0,
                timeout=1,
            )
        ],
        [_call("launch", module=1, kernel="k", args=[None, values[2]], elements=3, wait=False)],
        [
            _call("set_global", module=1, name="g", value=5, offset=0),
            _call("point_to", module=1, name="g", buffer=2),
        ],
        [_call("get_global", module=1, name="g", dtype="[('a', 'u1')]", shape=[2], offset=1)],
        [
            [
                _call("hello", version=1, first_handle=5),
                _call("free", handle=2),
                _call("synchronize", timeout=0.5),
            ]
        ],
    ]
    return [start + _lines(*follow_up) for follow_up in follow_ups]


def ptx_seeds() -> list[bytes]:
    return [
        path.read_bytes()
        for path in [
            *ROOT.glob("ptx/[vho]*.ptx"),
            ROOT / "tests/ptx/syntax.ptx",
            ROOT / "tests/cpu/by_hand.ptx",
        ]
    ]


TARGETS: dict[str, tuple[Callable[[bytes], None], Callable[[], list[bytes]]]] = {
    "ptx": (fuzz_ptx, ptx_seeds),
    "keeper": (fuzz_keeper, keeper_seeds),
    "safetensors": (fuzz_safetensors, safetensors_seeds),
    "server": (fuzz_server, server_seeds),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    target, seeds = TARGETS[sys.argv[1]]
    (corpus := SCRATCH / "corpus").mkdir()
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed)
    options = [
        "-timeout=5",
        "-max_total_time=60",
        "-rss_limit_mb=4096",
        f"-artifact_prefix={SCRATCH}/",
        *sys.argv[2:],
    ]
    atheris.Setup([sys.argv[0], *options, str(corpus)], lambda data: target(data))
    atheris.Fuzz()
