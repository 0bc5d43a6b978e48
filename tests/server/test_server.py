"""`rawcuda serve`, as a client that has only its page of the manual would use it."""

import io
import json
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import rawcuda
from rawcuda.server import framing
from rawcuda.server.process import converse
from rawcuda.server.session import METHODS, Session
from tests.keeper.support import entries
from tests.support import (
    HEADER,
    KERNELS,
    ROOT,
    environment,
    eventually,
    is_running,
    only_cpu,
    only_linux,
    running_child,
)

ONE = {"grid": 1, "block": 1}


class Client:
    def __init__(self, process):
        self.process, self.data = process, None

    def send(self, line, data=None):
        self.process.stdin.write(b"" if data is None else b"#%d\n" % len(data))
        self.process.stdin.write((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n")
        self.process.stdin.write(data or b"")
        self.process.stdin.flush()

    def reply(self):
        line = self.process.stdout.readline()
        if line.startswith(b"#"):
            line, self.data = self.process.stdout.readline(), self.process.stdout.read(int(line[1:]))
        return json.loads(line)

    def __call__(self, method, data=None, **params):
        self.send({"jsonrpc": "2.0", "id": method, "method": method, "params": params}, data)
        reply = self.reply()
        assert (reply["jsonrpc"], reply["id"]) == ("2.0", method)
        return reply["result"] if "result" in reply else reply["error"]

    def load(self, name):
        return self("load", path=str(KERNELS / f"{name}.ptx"))["module"]


@contextmanager
def served(*options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-m", "rawcuda", "serve", *options], env=environment(), **pipes
    ) as process:
        try:
            yield Client(process)
        finally:
            process.kill()


@pytest.fixture
def ask(cu):
    with served() as client:
        yield client


def test_a_whole_experiment(ask):
    grid = np.arange(40, dtype=np.float32).reshape(2, 20)
    assert ask("hello")["version"] == 1
    module = ask("load", (ROOT / "ptx/population.ptx").read_bytes())["module"]
    buffer = ask("upload", grid.tobytes("F"), shape=[2, 20], dtype="float32", order="F", device_order="C")
    assert (module, buffer["buffer"], buffer["strides"]) == (1, 2, [80, 4])
    ask("point_to", module=module, name="population", buffer=2)
    ask("set_global", module=module, name="increment", value=0.5)
    assert (
        ask("launch", module=module, kernel="step", args=[2, {"dtype": "uint64", "value": 20}], elements=2)
        is None
    )
    assert ask("download", buffer=2) == {"shape": [2, 20], "dtype": "float32"}
    assert ask.data == (grid + 0.5).tobytes()
    ask("set_global", module=module, name="increment", value={"dtype": "float32", "hex": "0000c07f"})
    assert (ask("get_global", module=module, name="increment"), ask.data.hex()) == (
        {"shape": [], "dtype": "float32"},
        "0000c07f",
    )
    assert ask("lookup", address=float(buffer["address"] + 8)) == buffer
    ask("free", handle=2)
    assert ask("alloc", shape=[], dtype="int8")["buffer"] == 3
    assert ask("download", buffer=2)["message"] == "handle 2 was freed"
    ask.process.stdin.close()
    assert (ask.process.wait(), ask.process.stderr.read()) == (0, b"")


@pytest.mark.parametrize(("name", "bits"), [("bfloat16", b"\xc0\x3f"), ("float8_e5m2", b"\x3e")])
def test_narrow_floats_are_ordinary_types(ask, name, bits):
    """The bits are those of 1.5."""
    buffer = ask("upload", bits * 2, shape=[2], dtype=name)
    assert buffer["dtype"] == ask("alloc", shape=[1], dtype=name)["dtype"] == name
    record = f"[('{name}', '{'<u2' if len(bits) == 2 else '|u1'}')]"
    assert ask("write", bytes(len(bits)) + bits, buffer=buffer["buffer"], shape=[2], dtype=record) is None
    assert ask("download", buffer=buffer["buffer"]) == {"shape": [2], "dtype": name}
    assert ask.data == bytes(len(bits)) + bits
    assert ask("alloc", shape=[1], dtype=record)["dtype"] == record
    assert ask("write", bytes(4), buffer=buffer["buffer"], shape=[2], dtype="float16")["code"] == -32602

    module = ask("load", f"{HEADER}.visible .global .align 2 .b8 x[{len(bits)}];".encode())["module"]
    for value in ({"dtype": name, "value": 1.5}, {"dtype": name, "hex": bits.hex()}):
        ask("set_global", bytes(len(bits)), module=module, name="x")
        assert ask("set_global", module=module, name="x", value=value) is None
        assert (ask("get_global", module=module, name="x", dtype=name)["dtype"], ask.data) == (name, bits)


def test_a_kernels_printf_goes_to_standard_error(ask):
    text = ask("upload", b'"}\n#9\n\0', shape=[7], dtype="int8")
    assert ask("launch", module=ask.load("programs"), kernel="print", args=[text], **ONE) is None
    assert ask("synchronize") is None
    ask.process.stdin.close()
    assert (ask.process.stdout.read(), b'"}\n#9\n' in ask.process.stderr.read()) == (b"", True)


@pytest.mark.parametrize("options", [[], ["--debug"]])
def test_a_fault_is_fatal_unless_debug_mode_catches_it(cu, options):
    with served(*options) as ask:
        error = ask("launch", module=ask.load("timing"), kernel="store", args=[None, 1], **ONE)
        assert (error["data"]["status"], error["data"]["fatal"]) == (
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            not options,
        )
        assert ("buffer" in ask("alloc", shape=[1], dtype="int8")) == bool(options)


@only_linux
def test_ctrl_c_ends_a_wait_and_not_the_server(ask):
    ask("hello")
    ask.process.send_signal(signal.SIGINT)
    launch = {
        "module": ask.load("timing"),
        "kernel": "latch",
        "args": [ask("alloc", shape=[1], dtype="int32")],
        **ONE,
    }
    ask.send({"jsonrpc": "2.0", "id": 1, "method": "launch", "params": launch})
    time.sleep(0.5)
    ask.process.send_signal(signal.SIGINT)
    assert ask.reply()["error"]["message"].startswith("interrupted")
    assert ask("hello")["version"] == 1


@only_linux
def test_it_ends_with_its_parent_even_during_an_endless_kernel(cu):
    with running_child("""
        from tests.server.test_server import *
        with served() as ask:
            gate = ask("alloc", shape=[1], dtype="int32")
            launch = {"module": ask.load("timing"), "kernel": "latch", "args": [gate], **ONE}
            ask.send({"jsonrpc": "2.0", "id": 1, "method": "launch", "params": launch})
            # Another process has the pipes open too, so only the parent's end can tell.
            subprocess.Popen(["sleep", "10"], stdin=ask.process.stdout, stdout=ask.process.stdin)
            print(ask.process.pid)
            time.sleep(60)
    """) as parent:
        server = parent.says()
        time.sleep(0.3)
        assert is_running(server)
    eventually(lambda: not is_running(server))


@pytest.mark.parametrize("options", [[], ["--debug"]], ids=["full queue", "debug"])
def test_a_timeout_holds_when_the_launch_call_itself_blocks(cu, options):
    with served(*options) as ask:
        gate = ask("alloc", shape=[1], dtype="int32")
        launch = {"module": ask.load("timing"), "kernel": "latch", "args": [gate], **ONE}
        for _ in range(100_000):
            if error := ask("launch", wait=False, timeout=0.2, **launch):
                break
        assert error["message"].startswith("the device is still busy after 0.2 s")
        assert "kernel latch" in ask("synchronize", timeout=0.1)["message"]
        assert ask("synchronize", timeout=0)["data"]["type"] == "WaitTimeoutError"
        assert ask("hello")["version"] == 1


def test_a_refused_request_has_done_nothing(ask, keeper_path):
    out, module = ask("alloc", shape=[1], dtype="int32"), ask.load("timing")
    launch = {"module": module, "kernel": "store", **ONE}
    population = ask("load", path=str(ROOT / "ptx/population.ptx"))["module"]
    errors = [
        ask("launch", args=[out, 7], timeout=-1, **launch),
        ask("launch", args=[out, 7], timeout=-1, wait=False, **launch),
        ask("launch", args=[out, 7.5], timeout=0, **launch),
        ask("set_global", b"abcd", module=population, name="increment", value=2),
        ask("keep_put", name="", buffer=out["buffer"]),
        ask("keep_put", name="x", buffer=module),
    ]
    assert [error["code"] for error in errors] == [-32602] * len(errors)
    ask("download", buffer=out["buffer"])
    assert (ask.data, keeper_path.exists()) == (bytes(4), False)
    assert ask("launch", args=[out, 7], timeout=10**400, **launch) is None


@only_linux
def test_one_tensor_of_a_kept_model(ask, keeper):
    keeper.put("model", {"a": np.int32([1]), "b": np.int32([2, 3]), "c": np.int32([4])})
    keeper.put("array", np.int32([1]))
    assert ask("keep_tensors", name="model") == ["a", "b", "c"]
    a, b = (ask("keep_get", name="model", tensor=name) for name in "ab")
    ask("launch", module=ask.load("timing"), kernel="store", args=[b, 7], **ONE)
    assert [ask("lookup", address=a["address"]), ask("lookup", address=b["address"] + 4)] == [a, b]
    for reply, message in [
        (ask("lookup", address=b["address"] + 256), "in no tensor that keep_get has returned"),
        (ask("keep_get", name="model"), "is a model, so name one of its tensors"),
        (ask("keep_get", name="model", tensor="d"), "has no array 'd'"),
        (ask("keep_get", name="array", tensor="a"), "is not a model"),
        (ask("keep_tensors", name="array"), "is not a model"),
    ]:
        assert message in reply["message"]
    ask("free", handle=a["buffer"])
    assert (ask("download", buffer=b["buffer"])["shape"], ask.data) == ([2], np.int32([7, 3]).tobytes())
    ask("free", handle=b["buffer"])
    eventually(lambda: keeper._connection.describe("model")["holders"] == [])


@only_linux
def test_the_tensors_of_a_model_share_one_attachment(ctx, keeper, monkeypatch):
    keeper.put("model", {"empty": np.int32([]), "a": np.int32([1]), "scalar": np.int32(2)})
    gets, get = [], rawcuda.Keeper.get
    monkeypatch.setattr(
        rawcuda.Keeper, "get", lambda *args, **options: gets.append(0) or get(*args, **options)
    )
    session = Session(lambda: ctx)
    empty, a, again, scalar = (session.keep_get("model", tensor=key) for key in ("empty", "a", "a", "scalar"))
    with pytest.raises(rawcuda.SymbolError):
        session.keep_get("model", tensor="absent")
    assert (len(gets), session.lookup(empty["address"]), scalar["shape"]) == (1, a, ())
    session.free(a["buffer"])
    assert session.lookup(a["address"]) == again

    keeper.put("model", {"a": np.int32([3])}, replace=True)
    new = session.keep_get("model", tensor="a")
    assert [session.download(reply["buffer"]).data.view(np.int32) for reply in (again, new)] == [1, 3]
    for reply in (empty, again, scalar, new):
        session.free(reply["buffer"])
    assert [entry["holders"] for entry in entries(keeper)] == [[]]


@only_linux
def test_a_refused_request_leaves_an_entry_offloaded(ask, keeper):
    for name, value, tensor in [("model", {"a": np.int32([1])}, None), ("array", np.int32([1]), "a")]:
        keeper.put(name, value)
        keeper.offload(name)
        assert ask("keep_get", name=name, tensor=tensor)["data"]["type"] == "ArgumentError"
        assert keeper._connection.describe(name)["offloaded"]


def test_data_is_read_in_the_byte_order_that_its_dtype_states(ask):
    buffer = ask("upload", np.array([1, 2], ">i4").tobytes(), shape=[2], dtype=">i4")
    assert (ask("download", buffer=1)["dtype"], ask.data) == ("int32", np.int32([1, 2]).tobytes())
    ask("write", np.array([3, 4], ">i4").tobytes(), buffer=1, shape=[2], dtype=">i4")
    seven = {"dtype": ">i4", "hex": "00000007"}
    ask("launch", module=ask.load("timing"), kernel="store", args=[buffer, seven], **ONE)
    ask("download", buffer=1)
    assert ask.data == np.int32([7, 4]).tobytes()


def replies_to(ctx, data):
    output = io.BytesIO()
    converse(Session(lambda: ctx), io.BytesIO(data), output, lambda method: method())
    return [json.loads(line) for line in output.getvalue().splitlines()]


def request(method, number=1, **params):
    return json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode() + b"\n"


MALFORMED = [
    (b"{nope\n", -32700, "not JSON"),
    (b"\xff\xfe\n", -32700, "not JSON in UTF-8"),
    (b'{"id": NaN}\n', -32700, "JSON has no NaN"),
    (b"[" * 100_000 + b"\n", -32700, "not JSON"),
    (b"#4\n{nope\n1\n2\n", -32700, "not JSON"),
    (b"#x\n", -32700, "begins with #"),
    (b"#999999999999999\n", -32700, "gives up to 274,877,906,944 bytes"),
    (b" " * (3 << 20) + b"1\n", -32600, "a line has at most 1,048,576 bytes"),
    (b"5\n", -32600, "a request is an object"),
    (b"[]\n", -32600, "a batch has 1 to"),
    (b'{"jsonrpc": "2.0", "id": [], "method": "hello"}\n', -32600, "a request is an object"),
    (b'{"jsonrpc": "2.0", "id": 1, "method": "hello", "params": [1]}\n', -32602, "params is an object"),
    (b'{"jsonrpc": "2.0", "id": 1, "method": "hello", "params": "x"}\n', -32600, 'left out, got "x"'),
    (b'{"jsonrpc": "2.0", "id": 1, "method": "hello", "params": null}\n', -32600, "left out, got null"),
    (b'{"jsonrpc": "2.0", "method": "absent", "params": 5}\n', -32600, "left out, got 5"),
    (request("alloc", shape=json.loads("[" * 500 + "]" * 500), dtype="f4"), -32602, "nested more than 100"),
    (request("load", path="\ud800"), -32602, "'\\ud800' has a character that no file name can have"),
    (request("load", path="a\0"), -32602, "'a\\x00' has a character that no file name can have"),
    (request("_add"), -32601, "there is no method '_add'"),
    (request("hello", version=2), -32602, "speaks version 1 of the protocol, not 2"),
    (request("hello", self=1), -32602, "hello takes no 'self'"),
    (b"#1\n" + request("hello") + b"a", -32602, "hello takes no 'data'"),
    (request("upload", shape=[1], dtype="f4"), -32602, "upload needs data"),
    (
        b"#3\n" + request("upload", shape=[1], dtype="f4") + b"abc",
        -32602,
        "float32[1] is 4 bytes, but the data has 3",
    ),
    (request("alloc", shape=3, dtype="f4"), -32602, "shape takes list, got 3"),
    (request("alloc", shape=[1], dtype="O"), -32602, "is no dtype for a device"),
    (request("free", handle=True), -32602, "handle takes int, got True"),
    (request("free", handle=7), -32602, "7 is no handle that was given out"),
    (request("load", path="absent"), -32000, "No such file"),
]


@only_cpu
@pytest.mark.parametrize(("data", "code", "message"), MALFORMED, ids=[case[2] for case in MALFORMED])
def test_a_malformed_request_gets_an_error_and_the_next_an_answer(ctx, data, code, message):
    refusal, answer = replies_to(ctx, data + request("synchronize", 2))
    assert (refusal["error"]["code"], answer) == (code, {"jsonrpc": "2.0", "id": 2, "result": None})
    assert message in refusal["error"]["message"]


@only_cpu
def test_batches_notifications_and_lines_as_windows_writes_them(ctx):
    notification = {"jsonrpc": "2.0", "method": "alloc", "params": {"shape": [1], "dtype": "i4"}}
    batch = [
        notification,
        json.loads(request("download", "a", buffer=1)),
        json.loads(request("free", "b", handle=2)),
        5,
    ]
    lines = [b"\xef\xbb\xbf" + json.dumps(notification).encode(), b"", json.dumps(batch).encode(), b""]
    [replies] = replies_to(ctx, b"\r\n".join(lines))
    assert [(reply["id"], reply.get("error", {}).get("code")) for reply in replies] == [
        ("a", -32600),
        ("b", None),
        (None, -32600),
    ]


@only_cpu
def test_data_that_is_cut_short_or_finds_no_room(ctx, monkeypatch):
    assert replies_to(ctx, b"#100\n{}\nabc") == []
    real = framing._read_data

    def short_of_memory(pipe, nbytes):
        if nbytes > 1 << 20:
            raise MemoryError
        return real(pipe, nbytes)

    monkeypatch.setattr(framing, "_read_data", short_of_memory)
    refusal, answer = replies_to(ctx, b"#3000000\n" + request("hello") + bytes(3_000_000) + request("hello"))
    assert (refusal["error"]["message"], "result" in answer) == (
        "the server has no room for 3,000,000 bytes of data",
        True,
    )


def test_with_no_device_the_client_is_told():
    def open_context():
        return rawcuda.Context(9, driver="cpu")

    output = io.BytesIO()
    converse(Session(open_context), io.BytesIO(request("hello")), output, lambda method: method())
    assert b"there is no device 9" in output.getvalue()


def test_the_manual_has_every_method_and_a_true_example(cu):
    page = (ROOT / "docs/serve.md").read_text()
    assert [name for name in METHODS if f"| `{name}` |" not in page] == []
    lines = re.findall(r"^([<>]) (.*)$", page, re.MULTILINE)
    sent, expected = ("".join(f"{text}\n" for mark, text in lines if mark == side) for side in "><")
    done = subprocess.run(
        [sys.executable, "-m", "rawcuda", "serve"],
        input=sent,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert re.sub(r'"address":\d+', '"address":…', done.stdout) == expected.rstrip()
