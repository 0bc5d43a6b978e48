"""Debug mode for programs that use other libraries, and may never import rawcuda.

`attach` is the entry point, which `rawcuda debug` reaches through `startup`. It loads an adapter when the
program imports that adapter's library: `triton`, `triton_on_cpu`, `pytorch`, `cupy` or `cuda_core`. An
adapter gets the PTX of the library's kernels, and launches a `CheckedModule` in their place. `history`
watches the driver calls of every library through CUPTI, and `summary` says at exit what was checked.
"""
