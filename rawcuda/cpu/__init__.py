"""A second implementation of the driver API, which runs PTX on the CPU and checks every access.

`driver="cpu"` selects an instance that the whole process shares. Each `CpuDriver()` is a separate machine.
"""

from rawcuda.cpu.driver import CpuDriver

__all__ = ["CpuDriver"]
