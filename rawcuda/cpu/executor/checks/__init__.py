"""The checks that debug mode adds to a running kernel. Without debug mode, none of this code runs.

`checker` runs each instruction, and shows every access and every synchronization to three analyses:

- `bounds` follows each pointer from the object that it came from.
- `initialization` follows each bit that was never written.
- `races` finds two accesses with no order between them.

The first two keep their state in `shadows` of the registers, and all use the facts in `operations`.
"""

from rawcuda.cpu.executor.checks.checker import LaunchChecks

__all__ = ["LaunchChecks"]
