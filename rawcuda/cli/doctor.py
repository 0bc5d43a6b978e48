"""Check the driver, each device and the keeper by using them, and say how to fix what fails."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import rawcuda
from rawcuda import raw
from rawcuda.cli import npy, options
from rawcuda.core.launch.accelerator import describe_launch_path
from rawcuda.nvrtc import newest_ptx_version
from rawcuda.shipped import ptx_path

FORMAT = 1  # This is the version of the JSON report.

_REMEDIES = {
    "driver": "Install NVIDIA's driver, release 525 or later. To work without a GPU, set RAWCUDA_DRIVER=cpu",
    "devices": "Check nvidia-smi, CUDA_VISIBLE_DEVICES, and your access to /dev/nvidia*",
    "launch": "nvidia-smi shows whether the device is full, or in a mode that excludes other processes",
    "ptx": "Reinstall the driver: its JIT compiler, libnvidia-ptxjitcompiler, may be missing",
    "keeper": "It needs Linux, a driver that can share memory, and a private folder for RAWCUDA_KEEPER",
}


class Check(NamedTuple):
    """The result of one check. Its fields are also the keys in the JSON report."""

    name: str
    ok: bool
    finding: str
    remedy: str | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_driver(parser, default="cuda")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    checks = list(_run_checks(arguments.driver))
    if arguments.json:
        report = {
            "format": FORMAT,
            "rawcuda": rawcuda.__version__,
            "launch_path": describe_launch_path(),
            "checks": [check._asdict() for check in checks],
        }
        print(json.dumps(report, indent=2))
    else:
        rows = [("", "launch path", describe_launch_path())]
        for name, ok, finding, remedy in checks:
            rows += [
                ("ok" if ok else "FAILED", name, finding),
                *([("", "", f"Remedy: {remedy}")] if remedy else ()),
            ]
        options.print_table(rows)
    return 0 if all(check.ok for check in checks) else 1


def _run_checks(driver: str) -> Iterator[Check]:
    """Run the checks in order, leaving out those that depend on one that failed."""
    for name, check_function in [("driver", _check_driver), ("devices", _check_devices)]:
        yield (check := _run_check(name, partial(check_function, driver)))
        if not check.ok:
            return
    devices = rawcuda.devices(driver=driver)
    launches = [_run_check("launch", partial(_check_launch, device)) for device in devices]
    yield from launches
    if usable := [device for device, check in zip(devices, launches, strict=True) if check.ok]:
        yield _run_check("ptx", partial(_check_ptx, usable[0]))
        yield _run_check("keeper", partial(_check_keeper, usable[0]))


def _run_check(name: str, check_function: Callable[[], str]) -> Check:
    """Run one check, which returns its finding or raises an error."""
    try:
        return Check(name, True, check_function())
    except (rawcuda.Error, OSError) as error:
        return Check(name, False, " ".join(str(error).split()), _REMEDIES[name])


def _check_driver(driver: str) -> str:
    cu = raw.load(driver)
    return "{}, for CUDA {}.{}".format(cu.driver.location, *cu.version)


def _check_devices(driver: str) -> str:
    if not (devices := rawcuda.devices(driver=driver)):
        raise rawcuda.DriverError("the driver sees no device")
    return "; ".join(
        "{}: {}, sm_{}{}, {}".format(d.ordinal, d.name, *d.compute_capability, npy.shown_size(d.total_bytes))
        for d in devices
    )


def _check_launch(device: rawcuda.Device) -> str:
    values = np.arange(1000, dtype=np.float32)
    with rawcuda.Context(device) as ctx:
        x = ctx.upload(values)
        ctx.load(ptx_path("vector")).kernels["scale"].launch(x, 3, len(x), elements=len(x))
        ctx.synchronize(timeout=30)
        if not np.array_equal(x.download(), 3 * values):
            raise rawcuda.DriverError(f"a kernel on device {device.ordinal} gave wrong results")
    return f"a kernel ran on device {device.ordinal}, and its results are right"


def _check_ptx(device: rawcuda.Device) -> str:
    with rawcuda.Context(device) as ctx:
        return f"the driver takes PTX up to version {newest_ptx_version(ctx)}"


def _check_keeper(device: rawcuda.Device) -> str:
    """Store and read back an entry, in a temporary daemon that leaves the user's entries and quota alone."""
    if sys.platform != "linux":
        return "not checked, because the keeper works only on Linux; nothing else needs it"
    from rawcuda.keeper.connection import Connection, NotRunningError
    from rawcuda.keeper.startup import socket_path

    path = socket_path(None)
    # The folder is in /tmp because a path under TMPDIR can be too long for a socket.
    with rawcuda.Context(device) as ctx, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        keeper = rawcuda.Keeper(ctx, path=(trial_path := Path(folder, "keeper")))
        try:
            keeper.put("trial", np.arange(8))
            if keeper.get("trial").download().tolist() != list(range(8)):
                raise rawcuda.KeeperError(
                    "an entry that was stored in the keeper was read back with other values"
                )
        finally:
            with closing(Connection(trial_path, may_start=False)) as connection:
                connection.ask("stop", force=True)
    try:
        Connection(path, may_start=False).close()
    except NotRunningError:
        return f"an entry was stored and read back; a daemon will start at {path} on first use"
    return f"an entry was stored and read back; a daemon is running at {path}"
