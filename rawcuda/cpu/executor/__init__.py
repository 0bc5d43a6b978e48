"""Runs PTX kernels with NumPy, so that one array operation runs an instruction for many threads.

When a module is loaded, `program` allocates its variables, and `lowering` turns each function into basic
blocks of Python closures. The handlers in `instructions` make those closures, with the help of `decoder`.

When a kernel is launched, `grid` cuts the grid into batches of thread blocks. `scheduler` runs one batch at a
time. It gives each basic block the `ActiveThreads` that have reached it.
"""
