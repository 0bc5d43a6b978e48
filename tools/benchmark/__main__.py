from __future__ import annotations

import argparse
import dataclasses
import json
import platform
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path

import rawcuda
from tools.benchmark import (
    compiling,
    cpu,
    debug,
    decoder,
    graphs,
    keeper,
    launch,
    libraries,
    memory,
    octave,
    pools,
    races,
    scaling,
    startup,
    transfers,
    trees,
)
from tools.benchmark.measure import Result

BENCHMARKS: dict[str, Callable[[], Result]] = {
    "launch": partial(launch.run, 4),
    "launch-20": partial(launch.run, 20),
    "launch-60": partial(launch.run, 60),
    "launch-memory": launch.run_memory,
    "graph": launch.run_graph,
    "update": graphs.run_update,
    "record": graphs.run_record,
    "upload": transfers.run_upload,
    "download": transfers.run_download,
    "sweep": transfers.run_sweep,
    "pool": pools.run_repeated,
    "pool-changing": pools.run_changing,
    "pool-reserved": pools.run_reserved,
    "growth": memory.run_growth,
    "copy-batch": memory.run_batch,
    "compile-warm": compiling.run_warm_hit,
    "compile-fresh": compiling.run_fresh_hit,
    "measure": compiling.run_measure,
    "import": startup.run_import,
    "parse": startup.run_parse,
    "tree-up": trees.run_upload,
    "tree-down": trees.run_download,
    "tree-growth": trees.run_growth,
    "flat": trees.run_flat,
    "pitch": trees.run_pitch,
    "keeper": keeper.run_get,
    "model-attach": keeper.run_attach,
    "model-load": keeper.run_load,
    "decode": decoder.run_decode,
    "first-token": decoder.run_first_token,
    "daemon": keeper.run_daemon,
    "debug": debug.run,
    "debug-growth": debug.run_growth,
    "debug-libraries": libraries.run,
    "octave": octave.run,
    "cpu": cpu.run,
    "races": races.run,
    "races-growth": races.run_growth,
    "scaling": scaling.run,
}
PEERS = {"cuda-bindings", "cuda-core", "numba", "numpy", "safetensors", "torch", "transformers", "triton"}


def machine() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform()}
    for package in metadata.distributions():
        if package.name in PEERS or package.name.startswith("cupy"):
            found[package.name] = package.version
    try:
        found["device"] = rawcuda.Device().name
        found["driver"] = "CUDA {}.{}".format(*rawcuda.raw.load().version)
    except rawcuda.Error:
        found["device"] = "none"
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmark", description="rawcuda beside its peers."
    )
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--json", type=Path, default=Path("benchmark.json"), help="default: %(default)s")
    arguments = parser.parse_args()

    about, results = machine(), {}
    print(", ".join(f"{name} {value}" for name, value in about.items()))
    for name in arguments.only:
        try:
            result = BENCHMARKS[name]()
        except (rawcuda.DriverError, ModuleNotFoundError) as error:
            print(f"\n{name} was not measured: {error}")
            continue
        print(f"\n{result}")
        results[name] = dataclasses.asdict(result)
        # This is saved every time, so that a run which is cut short keeps what it has measured.
        report = {"format": 1, "machine": about, "results": results}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
