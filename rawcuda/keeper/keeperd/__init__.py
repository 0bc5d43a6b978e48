"""The keeper's daemon. It holds descriptors and never loads CUDA, so no kernel's fault can hurt it.

It runs as the top-level package `keeperd`, on the standard library alone. Hence the relative imports.
"""
