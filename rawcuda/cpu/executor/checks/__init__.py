"""The checks that debug mode adds to a running kernel. Without debug mode, none of this code runs.

`checker` runs each instruction, and shows every access and every synchronization to three analyses:

- `bounds` follows each pointer from the object that it came from.
- `initialization` follows each bit that was never written.
- `races` finds two accesses with no order between them.

The first two keep their state in `shadows` of the registers, and all use the facts in `operations`.
`exchanges` carries unwritten bits through shuffles and votes.

A new instruction is covered if it reaches memory through `access.load`, `store` or `update`, and gives its
`Access` the pointer, order and scope of its operand. If it orders threads in another way, it must tell
`batch.checker`.
"""

from rawcuda.cpu.executor.checks.checker import LaunchChecks

__all__ = ["LaunchChecks"]
