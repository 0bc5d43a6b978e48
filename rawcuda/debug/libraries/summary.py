"""Words the summary of how many launches were checked, and why the others were not."""

from __future__ import annotations

from collections import Counter, defaultdict

from rawcuda.debug.libraries.history.records import HISTORY, kernel_name
from rawcuda.debug.mode.monitor import monitor_of
from rawcuda.debug.mode.tally import TALLY
from rawcuda.raw import loader
from rawcuda.text import counted

_MAX_NAMES = 3


def has_launches() -> bool:
    HISTORY.catch_up()
    return bool(TALLY.checked or TALLY.unchecked)


def text(prefix: str) -> str:
    """Return the summary, whose first line begins with `prefix`."""
    HISTORY.catch_up()
    checked, mistakes, unchecked, notes = TALLY.to_plain()
    headline = f"checked {_launches(checked)}" if checked else "NO LAUNCH WAS CHECKED"
    if mistakes:
        headline += f", and reported {counted(mistakes, 'mistake')}"
    elif not checked:
        headline += ", so this run says nothing about the program's kernels"
    by_reason = defaultdict[str, Counter[str]](Counter)
    for (reason, symbol), count in unchecked.items():
        by_reason[reason][kernel_name(symbol)] += count
    lines = [
        f"Did not check {_launches(kernels.total())}, because {reason}: {_most_launched(kernels)}"
        for reason, kernels in sorted(by_reason.items(), key=lambda item: -item[1].total())
    ]
    # A driver that checks addresses itself refuses the accesses that debug mode lets through.
    monitors = filter(None, map(monitor_of, loader.loaded()))
    if stray := sum(one.unchecked_count for one in monitors if not one.cu.capabilities.checks_addresses):
        lines.append(f"Did not check {stray:,} of the kernels' accesses, which went to unknown memory")
    return "\n  ".join([f"{prefix}: {headline}", *lines, *notes])


def _launches(count: int) -> str:
    return f"{count:,} launch{'' if count == 1 else 'es'}"


def _most_launched(kernels: Counter[str]) -> str:
    names = ", ".join(name for name, _ in kernels.most_common(_MAX_NAMES))
    return f"{names} and {len(kernels) - _MAX_NAMES:,} more" if len(kernels) > _MAX_NAMES else names
