import shutil
import zipfile

from tests.support import ROOT, needs_package, python


@needs_package("setuptools")
def test_a_wheel_holds_every_file_of_the_package_and_nothing_else(tmp_path):
    # The build runs on a copy, because it writes beside the sources.
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("rawcuda", "ptx", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    (new_package := tmp_path / "rawcuda" / "core" / "added_later").mkdir()
    (new_package / "__init__.py").touch()
    expected = {
        f"{installed}/{path.relative_to(tmp_path / folder).as_posix()}"
        for folder, installed in [("rawcuda", "rawcuda"), ("ptx", "rawcuda/kernels")]
        for path in (tmp_path / folder).rglob("*")
        if path.is_file()
    }

    done = python("-B", "-c", "from setuptools import build_meta; build_meta.build_wheel('.')", cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
