"""What the CPU driver does with the features of sm_90, apart from the results that a GPU has recorded."""

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from tests.cpu.checking import HEADER, checked_context
from tests.support import needs_package, refused
from tools.record.kernels.case import KernelCase, TensorMap, run, wait_for_phase

MATRIX = TensorMap("UINT16", (72, 20), (160,), (16, 4))
SIGNAL = "mbarrier::complete_tx::bytes"
LOAD = f"cp.async.bulk.tensor.2d.shared::cluster.global.{SIGNAL}"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"


@pytest.fixture
def run_body(cpu, machine):
    """Return a function that runs some PTX in one thread that has an mbarrier, and returns two words."""

    def run_body(body, tensor_map=MATRIX):
        body = f"mbarrier.init.shared.b64 [bar], 1; {body}"
        case = KernelCase("", body, np.arange(1024, dtype="u4"), np.zeros(2, "u4"), 1, tensor_map=tensor_map)
        return run(cpu, raw.load(machine), case).view("u4").tolist()

    return run_body


def test_a_bulk_copy_arrives_only_when_it_is_waited_for(run_body):
    body = f"""mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;
        cp.async.bulk.shared::cluster.global.{SIGNAL} [s], [in+16], 16, [bar];
        cp.async.wait_all; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; bar.sync 0;
        ld.shared.b32 r0, [s]; {wait_for_phase()} ld.shared.b32 r1, [s];
        st.global.v2.b32 [out], {{r0, r1}};"""
    assert run_body(body) == [0xCDCDCDCD, 4]


# An H100 ends each of the first four with the same status.
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (f"{LOAD} [s], [map, {{3, 3}}], [bar];", "ILLEGAL_INSTRUCTION", "and not at element 3"),
        (f"{STORE} [map, {{-8, -1}}], [s];", "ILLEGAL_INSTRUCTION", "a negative coordinate, got [-8, -1]"),
        (f"{LOAD} [s+64], [map, {{8, 3}}], [bar];", "MISALIGNED_ADDRESS", "it needs a multiple of 128"),
        (
            "mbarrier.arrive.shared.b64 d0, [bar], 3;",
            "LAUNCH_FAILED",
            "3 arrivals at an mbarrier that waits for 1",
        ),
        (f"{STORE} [in, {{0, 0}}], [s];", "ILLEGAL_INSTRUCTION", "the tensor map is not valid"),
        (
            f"{STORE.replace('2d', '1d')} [map, {{0}}], [s];",
            "ILLEGAL_INSTRUCTION",
            "has 2 axes, and the copy 1",
        ),
        (f"{STORE} [map, {{0, 0}}], [s+8192];", "ILLEGAL_ADDRESS", "0 bytes past the end of shared variable"),
        ("cp.async.bulk.global.shared::cta.bulk_group [in], [s], 24;", "ILLEGAL_INSTRUCTION", "got 24"),
        ("mbarrier.init.shared.b64 [bar], 0;", "LAUNCH_FAILED", "must be 1 to 1,048,575, got 0"),
        ("mbarrier.init.b64 [in], 1;", "ILLEGAL_ADDRESS", "must be in shared memory"),
        (
            "mbarrier.arrive.noComplete.shared.b64 d0, [bar], 1;",
            "LAUNCH_FAILED",
            "has completed its mbarrier's",
        ),
        (
            "mbarrier.inval.shared.b64 [bar]; mbarrier.arrive.shared.b64 _, [bar];",
            "LAUNCH_FAILED",
            "invalidated",
        ),
        ("barrier.cluster.arrive; barrier.cluster.arrive;", "LAUNCH_FAILED", "without having waited"),
        ("movmatrix.sync.aligned.m8n8.trans.b16 r0, r1;", "LAUNCH_FAILED", "only 0x00000001 do"),
    ],
)
def test_a_mistake_is_a_fault_without_debug_mode(run_body, body, status, words):
    with pytest.raises(rawcuda.CudaError) as caught:
        run_body(body)
    assert words in str(caught.value)
    assert caught.value.code == getattr(raw, f"CUDA_ERROR_{status}")


@pytest.mark.parametrize(
    "instruction",
    [
        "wgmma.fence.sync.aligned",
        "mma.sp.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {r0, r1}, {r0, r1}, {r0, r1}, {r0, r1}, r2, 0",
        f"cp.async.bulk.tensor.3d.shared::cluster.global.im2col.{SIGNAL} [s], [map, {{0,0,0}}], [bar], {{0}}",
    ],
)
def test_what_is_unsupported_is_named(run_body, instruction):
    with refused(rawcuda.CudaError, f"the CPU driver does not run {instruction.split()[0]}, at PTX line"):
        run_body(f"{instruction};")


def test_a_copy_through_an_interleaved_map_is_refused(run_body):
    interleaved = TensorMap("UINT16", (8, 6, 4), (16, 96), (8, 2, 2), interleave=1)
    with refused(rawcuda.CudaError, "does not run copies with an interleaved tensor map"):
        run_body(f"{STORE.replace('2d', '3d')} [map, {{0, 0, 0}}], [s];", interleaved)


def test_clusters_stay_whole_in_a_large_grid_and_in_a_graph(ctx):
    """Each block outputs the `blockIdx.y` of the first block of its cluster."""
    if ctx.device.compute_capability < (9, 0):
        pytest.skip("needs sm_90")
    body = """.entry k(.param .u64 out) { .reg .b32 x, y, r; .reg .b64 a; .shared .b32 own;
        mov.u32 x, %ctaid.x; mov.u32 y, %ctaid.y; st.shared.b32 [own], y;
        barrier.cluster.arrive; barrier.cluster.wait;
        mov.u32 r, own; mapa.shared::cluster.u32 r, r, 0; ld.shared::cluster.b32 r, [r];
        barrier.cluster.arrive; barrier.cluster.wait;
        ld.param.u64 a, [out]; mad.lo.u32 x, y, 10, x; mad.wide.u32 a, x, 4, a; st.global.b32 [a], r; }"""
    kernel, out = ctx.load(f"{HEADER}{body}".encode()).kernels["k"], ctx.zeros((9, 10), np.int32)
    with ctx.capture() as graph:
        kernel.launch(out, grid=(10, 9), block=1024, cluster=(2, 3))
    graph.launch()
    assert out.download().tolist() == [[row // 3 * 3] * 10 for row in range(9)]


@needs_package("triton")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_product_from_triton_with_tensor_maps_passes_every_check():
    from tests.cpu.foreign import triton_descriptors

    compiled, matrix = triton_descriptors.compiled(), np.random.default_rng(0).integers(-4, 5, (104, 104))
    with checked_context() as ctx:
        kernel = ctx.load(compiled.asm["ptx"].encode()).kernels["add_square"]
        total = ctx.upload(np.ones(matrix.shape, np.float32))
        scratch = ctx.alloc(8 * compiled.metadata.global_scratch_size, np.uint8)
        arguments = total, ctx.upload(matrix.astype(np.float16)), len(matrix), scratch, None
        kernel.launch(*arguments, grid=(4, 2), block=128, shared_bytes=compiled.metadata.shared)
        assert np.array_equal(total.download(), 1 + matrix @ matrix)
