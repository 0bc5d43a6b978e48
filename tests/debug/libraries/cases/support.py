"""What the cases share."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest

import rawcuda
from rawcuda.debug.mode.tally import TALLY


def line_marked(file, mark):
    """Return text such as "a.py:3" for the one line of a file that ends in a comment with this mark."""
    lines = Path(file).read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if re.search(rf"(#|//) {mark}$", line)]
    return f"{Path(file).name}:{number}"


@contextmanager
def reported(kind, *phrases):
    """Expect a KernelError of a kind, whose message has all these phrases."""
    with pytest.raises(rawcuda.KernelError) as caught:
        yield
    message = str(caught.value)
    assert (caught.value.kind, [phrase for phrase in phrases if phrase not in message]) == (kind, []), message


@contextmanager
def checks(count):
    """Expect that exactly this many launches are checked."""
    before = TALLY.checked
    yield
    assert TALLY.checked - before == count, TALLY.unchecked


def reasons_for(symbol):
    return [reason for reason, name in TALLY.unchecked if name == symbol]
