"""Run a kernel 100 times on a matrix behind a module global, and check the result against NumPy."""

from __future__ import annotations

import argparse

import numpy as np

import rawcuda
from rawcuda.cli import options
from rawcuda.shipped import ptx_path

ROWS, COLUMNS, STEPS = 1024, 20, 100


configure = options.add_device


def run(arguments: argparse.Namespace) -> int:
    expected = np.random.default_rng(0).random((ROWS, COLUMNS), np.float32)
    increment = np.float32(3)

    with options.open_context(arguments) as ctx:
        print(f"Running on {ctx.device.name}")
        module = ctx.load(ptx_path("population"))
        population = ctx.upload(expected, pitched=True)
        module.globals["population"].point_to(population)
        module.globals["sim::increment"].write(increment)
        print(f"Global 'population' points to {population!r}, with rows {population.pitch_bytes} bytes apart")

        kernel = module.kernels["step"]
        step = kernel.prepare(grid=16, block=64)
        for _ in range(STEPS):
            step(ROWS, population.pitch_elements)
            expected += increment
        differences = np.count_nonzero(population.download() != expected)
        print(f"Launched {kernel.signature} {STEPS} times")
        print(f"{differences} of {expected.size} values differ from NumPy's")

        population.close()
        try:
            step(ROWS, population.pitch_elements)
        except rawcuda.ClosedError as error:
            print(f"With the buffer closed, a launch is refused: {error}")
    return 1 if differences else 0
