"""Attaches debug mode before the program's first line. It also runs the `sitecustomize` that it hides.

A child process may be another installation of Python, so this file must run on any version.
"""

import importlib
import os
import sys


def _run_hidden_module() -> None:
    """Import the `sitecustomize` that Python would have found without this folder, if there is one."""
    folder = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def _attach() -> None:
    try:
        from rawcuda.debug.libraries.attach import attach_to_process
    except (ImportError, SyntaxError) as error:
        print(f"rawcuda: nothing that {sys.executable} runs is checked: {error}", file=sys.stderr)
    else:
        attach_to_process()


if __name__ == "sitecustomize":
    try:
        _run_hidden_module()
    finally:
        _attach()
