"""Allocates device memory, and describes memory that comes from elsewhere."""
