"""Debug mode, and the types that `rawcuda.explain` and `rawcuda.diagram` return."""

from rawcuda.debug.diagrams import Diagram
from rawcuda.debug.explanation import Explanation
from rawcuda.debug.mode.debugger import Debugger
from rawcuda.debug.mode.leaks import Leak
from rawcuda.debug.mode.switch import declare, enable, leaks, unchecked_accesses
from rawcuda.errors import UncheckedWarning

__all__ = [
    "Debugger",
    "Diagram",
    "Explanation",
    "Leak",
    "UncheckedWarning",
    "declare",
    "enable",
    "leaks",
    "unchecked_accesses",
]
