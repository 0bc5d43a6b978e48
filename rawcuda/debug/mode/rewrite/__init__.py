"""Rewrites PTX so that its memory accesses are checked on a GPU.

`accesses` says what memory an instruction uses, and `origins` finds the object that each pointer came from.
`segments` cuts a function into straight runs of code. At the start of each, `addresses` computes all its
addresses ahead of time, and a `fast_check` tests them together. Only if that fails does an `exact_check`
decide on each access, with the device functions of ptx/check.cu. The accesses themselves are made conditional
on that decision by `skipping`. `module` puts the pieces together.
"""
