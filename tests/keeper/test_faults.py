"""Processes that die, stall or run out, on either side of the socket."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import rawcuda
from rawcuda import raw
from rawcuda.keeper import connection
from rawcuda.keeper.keeperd.ranges import SLOT, Ranges
from rawcuda.keeper.keeperd.wire import RefusalError
from tests.keeper.support import daemon_of, descriptor_count, entries, kill_both, started, states
from tests.support import (
    eventually,
    in_child,
    only_cpu,
    only_linux,
    refused,
    running_child,
    stop_daemon,
)

pytestmark = only_linux

ONE = np.int32([1])


@pytest.mark.parametrize(
    "moment", ["cuMemCreate", "cuMemcpyHtoDAsync", "cuStreamSynchronize", "cuMemUnmap", "afterwards"]
)
def test_the_creator_is_killed(keeper, moment):
    daemon = daemon_of(keeper)
    before = descriptor_count(daemon)
    with running_child(f"""
        spy = Spy(raw.load().driver)
        keeper = rawcuda.Keeper(rawcuda.Context(driver=spy))
        spy.hooks[{moment!r}] = lambda: input("there\\n")
        keeper.put("x", np.arange(1000))
        input("there\\n")
    """) as child:
        assert child.says() == "there"
    if moment in ("cuMemUnmap", "afterwards"):
        assert keeper.get("x").download().tolist() == list(range(1000))
    else:
        eventually(lambda: entries(keeper) == [] and descriptor_count(daemon) == before)
        keeper.put("x", ONE)


@pytest.mark.parametrize("target", ["x", "8"])
def test_a_client_that_faults_harms_nobody(keeper, target):
    keeper.put("x", ONE)
    printed = in_child(
        started(f"""
        x = keeper.get("x", read_only=True)
        once(load(ctx, "timing").kernels["store"], {target}, 2)
        with pytest.raises(rawcuda.CudaError) as caught:
            ctx.synchronize()
        x.close()
        print(caught.value.name)
    """)
    )
    assert printed == "CUDA_ERROR_ILLEGAL_ADDRESS\n"
    eventually(lambda: states(keeper) == [("x", "kept", 0)])
    assert keeper.get("x").download() == 1


def test_the_daemon_and_its_standby_are_killed(ctx, keeper, keeper_path):
    keeper.put("x", ONE)
    kept, daemon = keeper.get("x"), daemon_of(keeper)
    kill_both(keeper)
    for call in (keeper.names, lambda: keeper.get("x"), lambda: keeper.put("y", ONE)):
        with refused(
            rawcuda.KeeperError, f"daemon (process {daemon}) was killed or has crashed, and no standby took"
        ):
            call()
    kept.write([2])
    assert kept.download() == 2
    assert keeper_path.is_socket()  # and stale
    assert rawcuda.Keeper(ctx).names() == []


@pytest.mark.parametrize("end", [kill_both, "stop"])
def test_a_new_daemon_leaves_held_addresses_alone(keeper, keeper_path, end):
    keeper.put("x", ONE)
    kept = keeper.get("x")
    end(keeper) if callable(end) else stop_daemon(keeper_path)
    with pytest.raises(rawcuda.KeeperError):
        keeper.names()
    address = kept.address
    ranges, region = Ranges.open(keeper_path.with_suffix(".lock")), range(address, address + SLOT)
    with pytest.raises(RefusalError, match="no free range"):
        ranges.find_free(1, address, region)
    kept.close()
    assert ranges.find_free(1, address, region).start == address


@only_cpu
def test_a_suspended_daemon_is_reported_and_its_late_reply_ignored(keeper, monkeypatch):
    keeper.put("x", ONE)
    daemon = daemon_of(keeper)
    monkeypatch.setattr(connection, "REPLY_TIMEOUT_SECONDS", 0.2)
    keeper._connection._channel.settimeout(0.2)
    before = descriptor_count()
    os.kill(daemon, signal.SIGSTOP)
    try:
        with refused(rawcuda.KeeperError, "has not answered in 0.2 s; is it suspended?"):
            keeper.get("x")
    finally:
        os.kill(daemon, signal.SIGCONT)
    keeper._connection._channel.settimeout(30)
    assert states(keeper) == [("x", "kept", 0)]
    assert descriptor_count() == before


def test_a_forked_child_closes_what_it_inherited(keeper):
    keeper.put("x", ONE)
    with running_child(
        started("""
        import warnings; warnings.simplefilter("ignore")
        x = keeper.get("x")
        with keeper.create("y", 1, np.int32):
            if os.fork():
                os._exit(0)
            links = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
            print([link for link in links if "keeper.lock" in link or "memfd:rawcuda" in link])
            with pytest.raises(rawcuda.CudaError, match="spawn"):
                keeper.get("x")
            input("alive\\n")
            os._exit(0)
    """)
    ) as parent:
        assert (parent.says(), parent.says()) == ("[]", "alive")
        eventually(lambda: states(keeper) == [("x", "kept", 0)])


def test_64_clients_at_once_get_one_daemon(keeper_path):
    """Forked before any driver is loaded, which is what makes so many affordable."""
    printed = in_child(
        """
        import multiprocessing, rawcuda.cpu, rawcuda.keeper.client
        from tests.keeper.support import daemon_of
        forking = multiprocessing.get_context("fork")
        barrier = forking.Barrier(64)

        def client(number):
            ctx = rawcuda.Context()
            barrier.wait()
            keeper = rawcuda.Keeper(ctx)
            keeper.put(str(number), np.int32([number]))
            barrier.wait()
            return daemon_of(keeper), int(keeper.get(str(63 - number)).download()[0])

        with forking.Pool(64) as pool:
            daemons, values = zip(*pool.map(client, range(64), 1))
        print(len(set(daemons)), values == tuple(range(63, -1, -1)))
    """,
        RAWCUDA_DRIVER="cpu",
        OPENBLAS_NUM_THREADS="1",
    )
    assert printed == "1 True\n"


def test_device_memory_runs_out(ctx, keeper):
    for nbytes in (ctx.device.total_bytes - (1 << 20), 1 << 60):
        _ballast = ctx.alloc(4 << 20, np.uint8)
        with refused(MemoryError, f"{nbytes:,} bytes asked"), keeper.create("x", nbytes, np.uint8):
            pass
    assert entries(keeper) == []


@pytest.mark.parametrize(
    "call",
    ["cuMemCreate", "cuMemExportToShareableHandle", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"],
)
def test_a_failed_driver_call_leaves_nothing(keeper, spy, call):
    with rawcuda.Context(driver=spy) as ctx:
        spied = rawcuda.Keeper(ctx)
        spied.put("first", ONE)
        before = descriptor_count()
        spy.calls.clear()
        spy.fail_once(call, raw.CUDA_ERROR_UNKNOWN)
        with refused(rawcuda.CudaError, call):
            spied.put("x", ONE)
    assert (states(keeper), descriptor_count()) == ([("first", "kept", 0)], before)
    for undo, do in [
        ("cuMemRelease", "cuMemCreate"),
        ("cuMemAddressFree", "cuMemAddressReserve"),
        ("cuMemUnmap", "cuMemMap"),
    ]:
        assert spy.calls.count(undo) == spy.calls.count(do) - (do == call)


def test_a_client_runs_out_of_descriptors(keeper):
    keeper.put("x", ONE)
    printed = in_child(
        started("""
        import resource
        keeper.get("x").close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        hoard = []
        with suppress(OSError):
            while True:
                hoard.append(os.dup(1))
        for call in (lambda: keeper.get("x"), lambda: keeper.put("y", np.int32([2]))):
            with pytest.raises(rawcuda.Error, match="file descriptor|open files"):
                call()
        list(map(os.close, hoard))
        keeper.put("y", np.int32([2]))
        print(keeper.get("x").download(), keeper.get("y").download())
    """)
    )
    assert printed == "[1] [2]\n"


def test_the_daemon_runs_out_of_descriptors(keeper, keeper_path):
    import resource

    daemon = daemon_of(keeper)
    resource.prlimit(daemon, resource.RLIMIT_NOFILE, (20, 20))
    with refused(rawcuda.KeeperError, "daemon has used its 20 file descriptors; drop some entries"):
        [keeper.put(str(number), ONE) for number in range(20)]
    with refused(rawcuda.KeeperError, "daemon has used its 20 file descriptors"):
        connection.Connection(keeper_path, may_start=False)
    assert keeper.get("0").download() == 1
    for name in keeper.names()[:4]:
        keeper.drop(name)
    keeper.put("again", ONE)
    connection.Connection(keeper_path, may_start=False).close()


def test_many_cycles_leak_nothing(ctx, keeper, on_gpu):
    """It does 10,000 if RAWCUDA_TEST_AT_FULL_SIZE is set."""

    def usage():
        daemon = daemon_of(keeper)
        statm, maps = (Path("/proc", name).read_text() for name in (f"{daemon}/statm", "self/maps"))
        return descriptor_count(), descriptor_count(daemon), int(statm.split()[1]), maps.count("\n")

    def cycle(count):
        for _ in range(count):
            keeper.put("x", ONE)
            keeper.drop("x")

    cycle(100)
    before, free = usage(), ctx.free_bytes()
    cycle(10_000 if os.environ.get("RAWCUDA_TEST_AT_FULL_SIZE") else 300)
    ours, theirs, pages, mappings = np.subtract(usage(), before)
    assert (ours, theirs, entries(keeper)) == (0, 0, [])
    assert pages < 128
    assert mappings < 100
    # Other processes use a GPU too. At full size, a leak of each entry would be 20 GiB.
    assert free - ctx.free_bytes() <= (10 << 30 if on_gpu else 0)
