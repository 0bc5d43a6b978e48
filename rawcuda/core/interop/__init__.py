"""Shares memory with kernels, other libraries and other processes."""
