"""Runs launches with their accesses checked, and reports what they did wrong.

`arguments` reads a launch's pointers, and `access_map` says which memory each of them may reach. The `runner`
starts a `run` and waits for it. On a GPU the checks are in the rewritten PTX, which reads the `watch`. A
driver that interprets kernels calls the `checker` instead. Both lead to the same `report`.
"""
