from pathlib import Path

import rawcuda
from rawcuda.cli import demo, main
from tests.support import python


def test_the_demo_agrees_with_numpy(cu, capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "0 of 20480 values differ from NumPy's" in printed
    assert "global 'population' points to a buffer (float32[1024, 20]) that was closed" in printed


def test_the_demo_can_fail(cu, capsys, monkeypatch):
    monkeypatch.setattr(demo, "STEPS", 1)
    monkeypatch.setattr(rawcuda.Global, "write", lambda *_: None)
    assert main(["demo"]) == 1
    assert "20480 of 20480 values differ" in capsys.readouterr().out


def test_the_command_chooses_a_driver_and_says_which():
    done = python("-m", "rawcuda", "demo", RAWCUDA_DRIVER="", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr) == (0, "rawcuda: using the CPU driver\n")


def test_an_error_is_one_line(capsys, monkeypatch):
    monkeypatch.setenv("RAWCUDA_DRIVER", "nonsense")
    assert main(["demo"]) == 1
    assert capsys.readouterr().err.startswith("rawcuda: driver is 'nonsense'")


def test_path_finds_the_sample_kernels():
    folder = Path(python("-m", "rawcuda", "path", "kernels").stdout.strip())
    assert "step" in rawcuda.ptx.parse((folder / "population.ptx").read_text()).kernels
