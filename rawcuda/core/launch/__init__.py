"""Checks a kernel's arguments and launch configuration, and calls the driver."""
