import shutil

from tests.support import ROOT, python


def test_a_python_without_ensurepip_is_told_what_to_install(tmp_path):
    (tmp_path / "tools").mkdir()
    for name in ("pyproject.toml", "tools/run.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    script = (
        "import runpy, sys; sys.modules['ensurepip'] = None; runpy.run_path('tools/run.py', {}, '__main__')"
    )
    done = python("-c", script, "demo", cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert (done.returncode, (tmp_path / ".venv").exists()) == (1, False)
    assert "apt install python3-venv" in line
