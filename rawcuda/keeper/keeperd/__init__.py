"""The keeper's daemon. It only holds file descriptors and never loads CUDA, so no kernel's fault can end it.

It runs as the top-level package `keeperd` and uses only the standard library, which is why its imports are
relative. docs/keeper-protocol.md describes what it answers.
"""
