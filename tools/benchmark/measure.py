"""Timing, and the form that results take."""

from __future__ import annotations

import random
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass
class Target:
    claim: str
    measured: float
    at_most: float

    def __str__(self) -> str:
        verdict = "met" if self.measured <= self.at_most else "MISSED"
        return f"{verdict}: {self.claim} is {self.measured:.3f}, target {self.at_most:g}"


@dataclass
class Result:
    """One table. Each figure is also shown as a ratio to the first."""

    title: str
    unit: str
    figures: dict[str, float]
    targets: list[Target]
    notes: list[str] = field(default_factory=list)
    shows_ratios: bool = True

    def __str__(self) -> str:
        first, width = next(iter(self.figures.values())), max(map(len, self.figures))
        return "\n".join(
            [
                self.title,
                *(
                    f"  {name:{width}} {v:10.3f} {self.unit}" + f" {v / first:8.2f}x" * self.shows_ratios
                    for name, v in self.figures.items()
                ),
                *(f"  {t}" for t in self.targets),
                *(f"  {note}" for note in self.notes),
            ]
        )


def interleaved(
    candidates: Mapping[str, Callable[[], object]], rounds: int, settle: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """Each candidate's median seconds. Every round runs them all in a new order, after one to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(candidates), len(candidates)):
            start = time.perf_counter()
            candidates[name]()
            seconds[name].append(time.perf_counter() - start)
            settle()
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
