import shutil
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import IS_FREE_THREADED, ROOT, needs_package, needs_program, python

EXTENSIONS = "rawcuda/core/launch/_accelerator", "rawcuda/debug/libraries/history/_relay."
# Debian's Python has no headers without python3-dev, and a free-threaded Python has no limited API.
CAN_BUILD_EXTENSIONS = Path(sysconfig.get_path("include"), "Python.h").exists() and not IS_FREE_THREADED


@needs_package("setuptools")
@pytest.mark.parametrize("compiler", [pytest.param("cc", marks=needs_program("cc")), "no-such-compiler"])
def test_a_wheel_from_the_sdist_holds_every_file_of_the_package_and_nothing_else(tmp_path, compiler):
    # The build runs on a copy, because it writes beside the sources.
    for name in ("pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("rawcuda", "ptx", "tools"):
        shutil.copytree(
            ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", ".*", "*.so")
        )
    (new_package := tmp_path / "rawcuda" / "core" / "added_later").mkdir()
    (new_package / "__init__.py").touch()
    expected = {
        f"{installed}/{path.relative_to(tmp_path / folder).as_posix()}"
        for folder, installed in [("rawcuda", "rawcuda"), ("ptx", "rawcuda/kernels")]
        for path in (tmp_path / folder).rglob("*")
        if path.is_file() and path.suffix != ".c"
    }

    build("sdist", tmp_path)
    assert not python(
        "-m", "tarfile", "-e", next(tmp_path.glob("*.tar.gz")), tmp_path / "unpacked"
    ).returncode
    build("wheel", source := next((tmp_path / "unpacked").iterdir()), CC=compiler)

    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    built = {name for name in names if name.startswith(EXTENSIONS)}
    assert names - built == expected
    assert len(built) == len(EXTENSIONS) * (compiler == "cc" and CAN_BUILD_EXTENSIONS)


def build(kind, folder, **variables):
    done = python(
        "-B", "-c", f"from setuptools import build_meta as b; b.build_{kind}('.')", cwd=folder, **variables
    )
    assert done.returncode == 0, done.stderr
