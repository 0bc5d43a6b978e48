"""The functions that debug mode puts in front of the driver's, one module for each part of the API.

Importing a module registers its interceptors; see `table.intercepts`.
"""

from rawcuda.debug.mode.interceptors import (  # noqa: F401
    allocations,
    contexts,
    copies,
    graph_nodes,
    launches,
    mappings,
    modules,
    streams,
)
