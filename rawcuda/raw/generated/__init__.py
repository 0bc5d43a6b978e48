"""The declarations of the driver API, written by `python -m tools.bindings`."""
