"""Open a context, and answer JSON-RPC 2.0 on standard input and output until the parent process ends."""

from __future__ import annotations

import argparse
from functools import partial

from rawcuda.cli import options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "docs/serve.md describes the protocol."
    options.add_debug(parser)
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    # The import is here so that the other commands start without loading the server.
    from rawcuda.server.process import serve

    serve(partial(options.open_context, arguments))
