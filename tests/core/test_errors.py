"""A mistake gets one of rawcuda's own errors, whose message names the cause."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from tests.core.stand_ins import ByDLPack, ByInterface
from tests.support import HEADER, kernel_of, load, once, only_cpu, only_gpu, refused


class Unreadable:
    """Another library's host array, which fails when NumPy asks for it."""

    def __array__(self, dtype=None, copy=None):
        raise ValueError("the file is closed")


ODD_VALUES = [
    *(None, True, -1, 2**70, 10**400, 1.5, float("nan"), 1j, "text", b"\xff", object(), object, print),
    *([], [[1], [1, 2]], [None], ("x", 1), {"x": 1}, {1}, slice(1.5), range(3), Unreadable()),
    *(
        np.ones(3),
        np.ones((0, 2)),
        np.array([object()]),
        np.array("text"),
        np.datetime64("2020"),
        np.ma.masked,
    ),
    b"[" * 100_000,
]

# Each of these is tried with every odd value in the place of `v`.
CALLS = [
    *("ctx.alloc(v, 'f4')", "ctx.alloc(1, v)", "ctx.alloc(1, 'f4', order=v)", "ctx.zeros(1, 'f4', stream=v)"),
    *("ctx.upload(v)", "ctx.upload(v, 'f4')", "ctx.upload(v, 'i4,f4')", "ctx.upload(v, 'bfloat16')"),
    *("ctx.upload(v, 'S2')", "ctx.upload([1], v)", "ctx.upload(np.ones(1), order=v)", "ctx.as_buffer(v)"),
    *("ctx.register(v)", "ctx.lookup(v)", "ctx.admit(v)", "ctx.open_ipc(v)", "ctx.borrow(v, 1, 'f4')"),
    *("ctx.synchronize(v)", "ctx.limits[v]", "ctx.resident[v]"),
    "ctx.limits.__setitem__('max_l2_fetch_granularity', v)",  # This is a hint, so it harms no later test.
    *("ctx.resident.__setitem__(v, x)", "ctx.device.attributes[v]", "ctx.device.can_access(v)"),
    *("x[v]", "x[:v]", "x.__setitem__(0, v)", "x.__setitem__(..., v)", "x.reshape(v)", "x.view(v)"),
    *("x.view('u1', v)", "x.write(v)", "x.write_async(v)", "x.fill(v)", "x.copy_from(v)", "x.download(v)"),
    *("x.download_async(v)", "x.download(stream=v)", "rawcuda.Device(v)"),
    *(
        "g.write(v)",
        "g.write(1, offset=v)",
        "g.read(v)",
        "g.read('u1', v)",
        "g.point_to(v)",
        "g.target(offset=v)",
    ),
    *("ctx.as_buffer(ByInterface(x, shape=v))", "ctx.as_buffer(ByInterface(x, strides=v))"),
    *("ctx.as_buffer(ByInterface(x, typestr=v))", "ctx.as_buffer(ByInterface(x, data=(v, False)))"),
    *("k.prepare(elements=v)", "k.prepare(grid=1, block=1, priority=v)", "ctx.open_ipc_event(v)"),
    *("k.attributes.__setitem__('preferred_shared_memory_carveout', v)", "ctx.create_pool(keep_bytes=v)"),
    *("ctx.create_stream(priority=v)", "ctx.create_stream(multiprocessors=v)", "ctx.reserve(v, 'f4')"),
    *("ctx.reserve(1, 'f4').resize(v)", "ctx.texture(v)", "ctx.surface(v, 'f4')", "x.tensor_map(v)"),
    *("ctx.copy_batch(v, v)", "ctx.copy_batch([x], [v])", "ctx.stream.wait(v)", "ctx.stream.record(v)"),
]


@only_cpu
def test_no_odd_argument_gets_another_librarys_exception(ctx):
    assert_only_our_errors(ctx, ODD_VALUES)


@only_cpu
def test_a_tensor_with_no_data_gets_none_of_pytorchs_exceptions(ctx):
    torch = pytest.importorskip("torch")
    assert_only_our_errors(ctx, [torch.empty(shape, dtype=torch.int64, device="meta") for shape in [(), 2]])


def assert_only_our_errors(ctx, values):
    names = {"ctx": ctx, "x": ctx.alloc(3, np.float32), "ByInterface": ByInterface}
    names["g"] = ctx.load(f"{HEADER}.visible .global .align 8 .u64 g;".encode()).globals["g"]
    names["k"] = kernel_of(ctx, "k")
    leaks = {}
    for call in CALLS:
        for index, value in enumerate(values):
            try:
                eval(call, globals(), names | {"v": value})
            except rawcuda.Error:
                pass
            except Exception as error:
                leaks.setdefault(call, []).append(f"value {index}: {error!r:.70}")
    assert not leaks, "\n".join(f"{call}: {errors}" for call, errors in leaks.items())


@pytest.mark.parametrize("use", ["download", "fill", "launch", "synchronize", "alloc"])
def test_a_callback_that_uses_cuda_is_told_so(ctx, use):
    x, store = ctx.upload(np.int32([1])), load(ctx, "timing").kernels["store"].prepare(grid=1, block=1)
    store(x, 1)
    uses = {"download": x.download, "fill": lambda: x.fill(2), "launch": lambda: store(x, 2)}
    uses |= {"synchronize": ctx.synchronize, "alloc": lambda: ctx.alloc(1, np.int8)}
    ctx.stream.call(uses[use])
    with refused(rawcuda.CudaError, "a stream's callback must not use CUDA"):
        ctx.synchronize(timeout=20)
    assert x.download() == 1


def test_another_librarys_reason_is_passed_on(ctx):
    class Unwilling(ByDLPack):
        def __dlpack__(self, **_options):
            raise BufferError("it is sharded")

    with refused(rawcuda.ArgumentError, "upload cannot read an Unreadable: the file is closed"):
        ctx.upload(Unreadable())
    with refused(rawcuda.ArgumentError, "got an Unwilling that will not be shared: it is sharded"):
        ctx.as_buffer(Unwilling(ctx.alloc(1, np.int8)))


def test_a_kernel_that_needs_dynamic_shared_memory_is_not_launched_without_it(ctx):
    kernels, out = load(ctx, "launching").kernels, ctx.upload(np.int32([9]))
    for mistake in (
        lambda: once(kernels["through_shared"], out, 0),
        lambda: kernels["through_shared"].launch(out, 0, elements=1),
        lambda: kernels["through_shared"].prepare(grid=1, block=1),
    ):
        with refused(rawcuda.ArgumentError, "uses dynamic shared memory"):
            mistake()
    once(kernels["iota"], out, 1)  # It is in the same module, but does not use the array.
    assert out.download() == 0


def test_a_kernel_that_asks_how_much_dynamic_shared_memory_it_has_may_get_none(ctx):
    body = """.reg .pred %q; mov.u32 %r, %dynamic_smem_size; setp.ne.u32 %q, %r, 0;
        @%q st.shared.u32 [room], %r; st.u32 [%out], %r;"""
    kernel = kernel_of(ctx, "k", body=body, before=".extern .shared .align 4 .b8 room[];")
    once(kernel, out := ctx.upload(np.int32([9])))
    assert out.download() == 0


REQUIRED_BLOCK = f"{HEADER}.visible .entry k() .reqntid 32, 3 {{ ret; }}"


def assert_block_is_required(kernel):
    assert kernel.best_block() == 96
    kernel.launch(elements=1000)
    with refused(rawcuda.ArgumentError, "it was compiled for block=(32, 3, 1), got (96, 1, 1)"):
        kernel.launch(grid=1, block=96)


def test_the_block_that_ptx_requires(ctx):
    assert_block_is_required(ctx.load(REQUIRED_BLOCK.encode()).kernels["k"])


@only_gpu
@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_the_block_that_a_cubin_requires(ctx, tmp_path):
    (tmp_path / "k.ptx").write_text(REQUIRED_BLOCK)
    architecture = "-arch=sm_{}{}".format(*ctx.device.compute_capability)
    subprocess.run(["ptxas", architecture, "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
    assert_block_is_required(ctx.load(tmp_path / "k.cubin").kernels["k"])
    ctx.synchronize()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Event", "ctx.stream.wait(v)"),
        ("Event", "ctx.stream.record(v)"),
        ("Event", "ctx.create_event().milliseconds_since(v)"),
        ("Stream", "ctx.zeros(1, 'f4', stream=v)"),
        ("Buffer", "ctx.admit(v)"),
        ("Context", "rawcuda.Keeper(v)"),
        ("Device", "rawcuda.compile_ptx('', device=v)"),
    ],
)
def test_another_librarys_class_is_told_from_ours_of_the_same_name(ctx, name, call):
    value = type(name, (), {"__module__": "peer.cuda._private"})()
    with refused(rawcuda.ArgumentError, f"got a peer.cuda.{name}"):
        eval(call, globals(), {"ctx": ctx, "v": value})


def test_an_array_is_no_count_and_numpys_numbers_are_numbers(ctx):
    with refused(rawcuda.ArgumentError, "runs takes an integer from 1"):
        rawcuda.measure(print, runs=np.arange(3))
    ctx.create_pool(keep_bytes=np.prod([1024, 1024]))
    for seconds in (np.int64(60), np.float32(60)):
        ctx.synchronize(seconds)


@pytest.mark.parametrize("name", ["a\0b", "\ud800"])
def test_a_path_that_no_file_can_have(ctx, name):
    for read in (ctx.load, ctx.link, ctx.compile):
        with refused(rawcuda.ArgumentError, "has a character that no file name can have"):
            read(Path(name))


def test_an_events_handle_is_not_a_buffers(ctx):
    with refused(rawcuda.ArgumentError, "buffer.ipc_handle() gives: it has no field 'handle'"):
        ctx.open_ipc(ctx.create_event(interprocess=True).ipc_handle())
