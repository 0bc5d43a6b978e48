"""Makes the line numbers of CUDA C++ in a Python string point into the Python file that has the string."""

from __future__ import annotations

import linecache
import re
from pathlib import Path

from rawcuda.debug.mode.places import Place


def with_line_directive(source: str, made: Place) -> str:
    """Return the source after a `#line` directive. `made` is the line that gave it to the compiler.

    If the source does not stand in that file as it is, a location reads as in `a.py:7:string:3`.
    """
    path, text = Path(made.file).absolute().as_posix(), "".join(linecache.getlines(made.file))
    if (position := text.find(source)) >= 0:
        name, line = path, text.count("\n", 0, position) + 1
    else:
        name, line = f"{path}:{made.line}:string", 1
    # PTX must be ASCII, and the name must not end the directive's string.
    printable = re.sub(r'[^ -~]|["\\]', "_", name)
    return f'#line {line} "{printable}"\n{source}'
