"""Parses PTX text into a description of its kernels and globals. It needs no driver."""

from rawcuda.ptx.description import Description, Function
from rawcuda.ptx.parser import parse
from rawcuda.ptx.variables import Parameter, Variable

__all__ = ["Description", "Function", "Parameter", "Variable", "parse"]
