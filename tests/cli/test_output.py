"""Standard streams that are closed, full or no longer read."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT, environment, only_linux

pytestmark = only_linux


def shell(words, **streams):
    command = ["sh", "-c", f'"$0" -m rawcuda {words}', sys.executable]
    variables = environment(RAWCUDA_DRIVER="cpu", PYTHONUNBUFFERED="")
    done = subprocess.run(command, env=variables, cwd=ROOT, stderr=subprocess.PIPE, text=True, **streams)
    return done.returncode, done.stderr


@pytest.mark.parametrize("words", ["--help", "path include", "inspect ptx/vector.ptx"])
def test_a_pipe_whose_reader_has_gone(words):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        assert shell(words, stdout=pipe) == (1, "")


@pytest.mark.parametrize(
    ("words", "outcome"),
    [
        ("inspect ptx/vector.ptx >/dev/full", (1, "rawcuda: standard output: No space left on device\n")),
        ("path include >&-", (0, "")),
        ("run ptx/vector.ptx scale zeros:f4:1 2 1 --save 1=/dev/null 2>&-", (1, "")),
        ("serve <&-", (1, "rawcuda: standard input and output must both be open to serve requests\n")),
        (
            "serve >&- </dev/null",
            (1, "rawcuda: standard input and output must both be open to serve requests\n"),
        ),
    ],
)
def test_closed_and_full_streams(words, outcome):
    assert shell(words) == outcome
