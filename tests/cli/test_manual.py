"""The shell examples in docs/command-line.md, in order and as they are printed."""

import re
import shlex
import shutil

import numpy as np

from tests.support import ROOT, only_cpu, python


@only_cpu
def test_the_pages_commands_run(cu, tmp_path):
    for folder in ("ptx", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/command-line.md").read_text(), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        done = python("-m", *shlex.split(line), cwd=tmp_path)
        complaints = re.sub(r"rawcuda: checked \d+ launch(es)?\n", "", done.stderr)
        assert (done.returncode, complaints) == (0, ""), line
    assert np.array_equal(np.load(tmp_path / "halved.npy"), np.full((64, 20), 1.5))
