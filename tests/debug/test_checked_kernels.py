"""Bad accesses are skipped and reported, and the context goes on."""

import ctypes
import subprocess

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.cpu import CpuDriver
from rawcuda.debug import Debugger
from tests.cpu.test_faults import CASES
from tests.debug.support import rewriting
from tests.support import (
    HEADER,
    KERNELS,
    ROOT,
    in_child,
    load,
    needs_program,
    once,
    only_gpu,
    only_linux,
    refused,
)


@pytest.fixture(params=["own checks", "rewritten"])
def debugger(request, cu, on_gpu):
    if request.param == "own checks" and on_gpu:
        pytest.skip("only the CPU driver has checks of its own")
    return Debugger(cu.driver) if request.param == "own checks" else rewriting(cu)


@pytest.fixture
def kernels(debugged):
    return {**load(debugged, "mistakes").kernels, **load(debugged, "checked").kernels}


def report(kernel, *arguments, **options):
    try:
        kernel.launch(*arguments, **{"grid": 1, "block": 1, **options})
    except rawcuda.KernelError as error:  # pytest.raises would keep the frames, and so the arguments
        return str(error)
    pytest.fail("nothing was reported")


def test_the_whole_report_is_the_cpu_drivers_and_more(debugged, kernels):
    x, line = (
        debugged.upload(np.zeros(1000, np.int32)),
        test_the_whole_report_is_the_cpu_drivers_and_more.__code__.co_firstlineno + 1,
    )
    headline, *notes = report(kernels["store"], x, 1, grid=4, block=250).split("\n  ")
    with rawcuda.Context(driver=CpuDriver()) as cpu:
        theirs = cpu.alloc(1000, np.int32)
        once(load(cpu, "mistakes").kernels["store"], theirs, 1, grid=4, block=250)
        for ours in (x.address + 4000, x.address):
            headline = headline.replace(f"{ours:#x}", f"{ours - x.address + theirs.address:#x}")
        with refused(rawcuda.CudaError, f": {headline}. "):
            cpu.synchronize()
    assert "block (3, 0, 0), thread (249, 0, 0)" in headline
    assert notes[0] in [f"allocated at tests/debug/test_checked_kernels.py:{line + more}" for more in (0, 1)]
    assert notes[1].startswith("launched at tests/debug/test_checked_kernels.py:")
    assert notes[2] == "the access was skipped, and the context is still usable"
    assert x.download().tolist() == [0] + [1] * 999


@pytest.mark.parametrize("case", ["before", "null", "host", "misaligned", "atomic", "global"])
def test_each_kind_of_mistake(debugged, kernels, case):
    launch, _, message = CASES[case]
    if case == "host" and debugged.device.attributes["pageable_memory_access"]:
        pytest.skip("this device can use host memory")
    x = debugged.upload(np.ones(64, np.int32))
    name, *arguments = launch(x)
    assert message in report(kernels[name], *arguments)
    x.fill(1)
    once(kernels["count"], x)
    assert x[0].download() == 2


def test_a_refused_load_gives_zero_and_a_refused_store_changes_nothing(debugged, kernels):
    out, source, neighbour = (debugged.upload(np.full(4, 9, np.int32)) for _ in range(3))
    assert "4 accesses were skipped" in report(kernels["store"], source, 4, block=4)
    assert "2 accesses were skipped" in report(kernels["gather"], out, source, 2, block=4)
    assert (out.download().tolist(), neighbour.download().tolist()) == ([109, 109, 100, 100], [9] * 4)


def test_an_access_that_starts_inside_and_ends_outside(debugged, kernels):
    x = debugged.alloc(5, np.int32)
    assert "16-byte read" in (text := report(kernels["load4"], x.address, x.address + 16))
    assert "runs 12 bytes over the end of an allocation (20 bytes" in text


def test_freed_memory_is_found_among_many_and_through_a_table(debugged, kernels):
    rows = [debugged.upload(np.zeros(3, np.int32)) for _ in range(37)]
    table = debugged.upload([row.address for row in rows], np.uint64)
    for index, row in enumerate(rows):
        once(kernels["through"], table, index, 2)
        assert f"0 bytes past the end of an allocation (12 bytes at {row.address:#x})" in report(
            kernels["through"], table, index, 3
        )
    assert {tuple(row.download()) for row in rows} == {(0, 0, 7)}
    rows[20].close()
    text = report(kernels["through"], table, 20, 1)
    assert "is 4 bytes into an allocation (12 bytes at" in text
    assert [note.split(" at ")[0] for note in text.split("\n  ")[1:4]] == ["allocated", "freed", "launched"]


def test_data_taken_for_a_pointer(debugged, kernels):
    pixels = debugged.upload(np.float32([156, 160])).view(np.uint64)
    assert "its bits are the two float32 values 156.0 and 160.0" in report(kernels["through"], pixels, 0, 0)


def test_a_pointer_of_a_destroyed_context(debugger, debugged, kernels):
    with rawcuda.Context.create(driver=debugger) as doomed, doomed.activate():
        raw.load(debugger).cuMemAlloc(address := raw.CUdeviceptr(), 64)
    with rawcuda.Context.create(driver=debugger) as successor:
        _newer = [successor.alloc(64, np.uint8) for _ in range(3)]
        text = report(load(successor, "mistakes").kernels["store"], address.value, 1)
    assert "4 bytes into an allocation (64 bytes" in text
    assert "\n  destroyed with its context at tests/debug/test_checked_kernels.py:" in text


def test_shared_local_and_heap_memory_give_no_false_report(debugger, debugged, kernels):
    out = debugged.alloc(32, np.int32)
    once(kernels["everywhere"], out, False, block=32)
    assert (out.download().tolist(), rawcuda.debug.unchecked_accesses(driver=debugger)) == ([11, 12] * 16, 0)
    once(kernels["everywhere"], out, True, block=32)
    assert out.download().tolist() == [1011, 1012] * 16
    assert "4-byte read" in report(kernels["everywhere"], out[1:], False, block=32)


def test_another_librarys_memory_is_checked_if_it_is_passed_or_declared(ctx, debugger, debugged, kernels):
    foreign = ctx.upload(np.zeros(4, np.int32))  # made behind the debugger's back
    table = debugged.upload([foreign.address], np.uint64)

    def unchecked(*arguments):
        before = rawcuda.debug.unchecked_accesses(driver=debugger)
        once(*arguments)
        return rawcuda.debug.unchecked_accesses(driver=debugger) - before

    assert unchecked(kernels["store"], foreign.address, 0) == 0
    assert unchecked(kernels["through"], table, 0, 1) == 1
    with rawcuda.debug.declare(foreign.address, 16, driver=debugger):
        assert unchecked(kernels["through"], table, 0, 2) == 0
    with rawcuda.debug.declare(foreign.address, 16, read_only=True, driver=debugger):
        assert "a declared range (16 bytes at" in report(kernels["through"], table, 0, 3)
    with debugged.borrow(foreign.address, 4, np.int32):
        assert unchecked(kernels["through"], table, 0, 1) == 0
    assert unchecked(kernels["through"], table, 0, 1) == 1
    assert foreign.download().tolist() == [1, 7, 7, 0]


@only_linux
def test_a_kept_entry_has_its_own_bounds_and_may_be_read_only(debugged, kernels):
    keeper = rawcuda.Keeper(debugged)
    keeper.put("x", np.int32([5, 6]))
    with keeper.get("x") as kept:
        for index in (2, 1 << 20):
            assert "past the end of kept entry 'x' (8 bytes" in report(kernels["store"], kept, index)
    with keeper.get("x", read_only=True) as kept:
        assert ", which is read-only" in report(kernels["store"], kept, 0)
        once(kernels["gather"], out := debugged.alloc(1, np.int32), kept, 1)
        address = kept.address
    assert out.download() == 106
    assert "\n  unmapped at " in report(kernels["store"], address, 0)


def test_an_asynchronous_copy_is_checked_for_what_it_reads(debugged, kernels):
    out, source = debugged.alloc(4, np.int32), debugged.upload(np.int32([1, 2]))
    for start, nbytes, expected in [(source.address, 8, [1, 2, 0, 0]), (source.address + 16, 0, [0] * 4)]:
        once(kernels["copy_some"], out, start, nbytes)
        assert out.download().tolist() == expected
    assert " the end of an allocation (8 bytes" in report(kernels["copy_some"], out, source, 12)


def test_an_instruction_that_is_switched_off_is_not_checked(debugged, kernels):
    x = debugged.upload(np.int32([1]))
    once(kernels["guarded"], x, 0)
    assert "4 bytes before the start" in report(kernels["guarded"], x, 1)
    assert x.download() == 2


def test_the_checks_leave_the_largest_block_launchable(ctx, debugged, kernels):
    plain, results = load(ctx, "checked").kernels["hungry"], []
    threads = plain.attributes["max_threads_per_block"]
    for context, kernel in [(ctx, plain), (debugged, kernels["hungry"])]:
        x = context.upload(np.linspace(0, 0.5, 128 + threads, dtype=np.float32))
        once(kernel, x, 3, block=threads)
        results.append(x.download())
    np.testing.assert_array_equal(*results)


def test_globals_keep_their_size_and_values(debugged):
    text = HEADER + ".global .u32 open[] = {1, 2, 3};\n.global .u32 grid[2][2] = {{1, 2}, {3, 4}};"
    text += ".entry k() { .reg .b32 a; ld.global.u32 a, [open+8];"
    text += "st.global.u32 [grid+4], a; st.u32 [open+12], a; }"
    module = debugged.load(text.encode())
    assert "0 bytes past the end of global 'open' (12 bytes" in report(module.kernels["k"])
    assert [module.globals[name].read().tolist() for name in ("open", "grid")] == [
        [1, 2, 3],
        [[1, 3], [3, 4]],
    ]


def test_a_raw_launch_is_checked_too(debugger, debugged):
    cu, x = raw.load(debugger), debugged.alloc(1, np.int32)
    pointer = ctypes.c_void_p(x.address)
    with debugged.activate():
        cu.cuModuleLoad(module := raw.CUmodule(), bytes(KERNELS / "mistakes.ptx"))
        cu.cuModuleGetFunction(count := raw.CUfunction(), module, b"_Z5countPi")
        arguments = count, 1, 1, 1, 2, 1, 1, 0, None, (ctypes.c_void_p * 1)(ctypes.addressof(pointer)), None
        with refused(rawcuda.KernelError, "thread (1, 0, 0): the 4-byte atomic update"):
            cu.cuLaunchKernel(*arguments)
        cu.cuModuleUnload(module)
        with refused(rawcuda.KernelError, "belongs to a module that was unloaded\n  loaded at tests/debug/"):
            cu.cuLaunchKernel(*arguments)


def test_a_mistake_in_ptx_is_reported_as_without_debug_mode(debugged):
    with refused(rawcuda.CudaError, "4 | .entry k() { frob; }"):
        debugged.load(f"{HEADER}.entry k() {{ frob; }}".encode())


@pytest.mark.parametrize("debugger", ["rewritten"], indirect=True)
def test_ptx_that_cannot_be_rewritten_runs_with_a_warning(debugged):
    with pytest.warns(rawcuda.debug.UncheckedWarning, match="runs unchecked"):
        module = debugged.load(f"{HEADER}.global .u32 __rawcuda_check; .entry k() {{ ret; }}".encode())
    once(module.kernels["k"])


def test_a_wild_access_is_blamed_on_its_launch(cu):
    printed = in_child(
        """
        from tests.debug.support import rewriting
        ctx = rawcuda.Context(driver=rewriting(raw.load()))
        x, store = ctx.alloc(1, np.int32), load(ctx, "mistakes").kernels["store"]
        store.launch(x, 0, grid=1, block=1)
        for call in (lambda: store.launch(0x123400000000, 0, grid=1, block=1), x.download):
            try:
                call()
            except rawcuda.CudaError as error:
                print(error)
    """
    )
    assert printed.startswith("kernel store faulted with CUDA_ERROR_ILLEGAL_ADDRESS")
    assert "the 4-byte write at 0x123400000000" in printed
    assert "(mistakes.cu:7): st.global.u32" in printed
    assert "\n  launched at <string>:9\n  only a new process can use CUDA again\n" in printed
    assert "first seen when kernel store, launched at <string>:9, faulted" in printed


@only_linux
@pytest.mark.parametrize(("options", "shift"), [("guard_pages", 3), ("guard_pages,guard_alignment=16", 4)])
def test_guard_pages_catch_what_is_not_rewritten(cu, options, shift):
    printed = in_child(
        f"""
        ctx = rawcuda.Context()
        x, store = ctx.upload(np.zeros(3, np.int32)), load(ctx, "mistakes").kernels["store"]
        once(store, x, {shift - 1})
        gone = ctx.alloc(3, np.int32)
        address = gone.address
        gone.close()
        for arguments in [(address, 0), (x, {shift})]:
            with pytest.raises(rawcuda.KernelError) as caught:
                once(store, *arguments)
            print(caught.value)
    """,
        RAWCUDA_DEBUG=f"{options},check_kernels=0",
    )
    assert printed.startswith("kernel store was given 0x")
    assert "\nkernel store faulted with CUDA_ERROR_ILLEGAL_ADDRESS" in printed


@only_gpu
@needs_program("nvcc")
def test_guard_pages_with_a_real_cubin(cu, tmp_path):
    architecture = "sm_{}{}".format(*rawcuda.Device().compute_capability)
    cubin = tmp_path / "vector.cubin"
    subprocess.run(
        ["nvcc", "-cubin", f"-arch={architecture}", "-o", cubin, ROOT / "ptx/vector.cu"], check=True
    )
    printed = in_child(
        f"""
        ctx = rawcuda.Context()
        x, scale = ctx.upload(np.ones(1001, np.float32)), ctx.load({str(cubin)!r}).kernels["scale"]
        once(scale, x, 2, 1001, block=1024)
        print(x.download().sum())
        with refused(rawcuda.KernelError, "kernel scale faulted"):
            once(scale, x, 2, 1002, block=1024)
    """,
        RAWCUDA_DEBUG="guard_pages",
    )
    assert printed == "2002.0\n"


def test_a_debugger_of_a_debugger_is_one(debugger):
    assert Debugger(debugger).location == debugger.location


def test_an_address_in_a_register_parameter_is_checked(debugged):
    text = """.func poke(.reg .b64 q) { st.global.u32 [q+64], 1; ret; }
        .entry k(.param .u64 p) { .reg .b64 a; ld.param.u64 a, [p]; call poke, (a); ret; }"""
    kernel = debugged.load((HEADER + text).encode()).kernels["k"]
    assert "the access was skipped" in report(kernel, debugged.alloc(1, np.int32))
