"""Describes data: dtypes, layouts, C++ types and host values. Nothing here calls the driver."""
