"""Runs PTX on NumPy, many threads to an array operation.

`program` links a module, and `lowering` turns each function into basic blocks of Python closures, which
`instructions` supplies. `grid` cuts a launch into batches of thread blocks. A `batch` keeps the threads
that are at the same basic block together, as one `wave`.
"""
