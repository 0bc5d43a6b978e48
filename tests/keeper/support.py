from pathlib import Path

from rawcuda.keeper.connection import listing

START = "ctx = rawcuda.shared_context(); keeper = rawcuda.Keeper(ctx)\n"


def started(script):
    """A child's script, after a line that gives it `ctx` and `keeper`."""
    indent = script[1 : len(script) - len(script.lstrip())]
    return f"\n{indent}{START}{script}"


def entries(keeper):
    return listing(keeper._connection)["entries"]


def states(keeper):
    return [(entry["name"], entry["state"], len(entry["holders"])) for entry in entries(keeper)]


def daemon_of(keeper):
    keeper.names()
    return keeper._connection.process


def descriptor_count(process="self"):
    return len(list(Path("/proc", str(process), "fd").iterdir()))
