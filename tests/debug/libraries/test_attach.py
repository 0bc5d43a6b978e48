"""How `rawcuda debug` and the plugin reach a program, and what they say at its end."""

import re

import pytest

from rawcuda.debug.libraries.source_lines import with_line_directive
from rawcuda.debug.mode.places import Place
from tests.debug.libraries.support import debug_script
from tests.support import ROOT, only_linux, python

pytestmark = only_linux

NOTHING = "rawcuda: NO LAUNCH WAS CHECKED, so this run says nothing about the program's kernels\n"
LAUNCH = """
    from tests.support import kernel_of, once, rawcuda

    def launch():
        with rawcuda.Context() as ctx:
            once(kernel_of(ctx, "k"), ctx.alloc(1, "f"))
"""


@pytest.fixture(autouse=True)
def _on_the_cpu_driver(monkeypatch):
    monkeypatch.setenv("RAWCUDA_DRIVER", "cpu")


def test_a_run_that_checked_nothing_says_so_and_imports_no_library(tmp_path):
    done = debug_script(tmp_path, "import sys; print({'torch', 'triton', 'cupy'} & {*sys.modules}); exit(3)")
    assert (done.returncode, done.stdout, done.stderr) == (3, "set()\n", NOTHING)


def test_launches_that_were_not_checked_are_counted_with_the_reason(tmp_path):
    script = f"{LAUNCH}\n    launch(), launch()"
    assert debug_script(tmp_path, script).stderr == "rawcuda: checked 2 launches\n"
    unchecked = debug_script(tmp_path, script, "--no-check-kernels").stderr
    assert unchecked == f"{NOTHING}  Did not check 2 launches, because check_kernels is off: k\n"


def test_a_child_process_has_a_summary_only_if_it_launched(tmp_path):
    script = f"""{LAUNCH}
    import multiprocessing
    if __name__ == "__main__":
        for work in (launch, print):
            (child := multiprocessing.get_context("spawn").Process(target=work)).start()
            child.join()
    """
    printed = debug_script(tmp_path, script).stderr
    assert re.fullmatch(rf"rawcuda, in process \d+: checked 1 launch\n{NOTHING}", printed), printed


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("answer = 42")
    script = "import sys; print(sys.modules['sitecustomize'].answer)"
    done = debug_script(tmp_path, script, PYTHONPATH=f"{ROOT}:{site}")
    assert (done.stdout, done.stderr) == ("42\n", NOTHING)


@pytest.mark.parametrize("library", ["triton", "cupy"])
def test_a_library_that_cannot_be_attached_to_gets_a_warning_and_still_works(tmp_path, library):
    (tmp_path / f"{library}.py").write_text("__version__ = __name__ = '99.0'")
    script = f"""
        import importlib.util
        importlib.util.find_spec("{library}")  # Looking for a module is not yet importing it.
        print(importlib.import_module("{library}").__version__)
    """
    done = debug_script(tmp_path, script)
    reason = f"kernels are not checked: rawcuda cannot attach to {library} 99.0"
    assert (done.returncode, done.stdout, done.stderr.count(reason)) == (0, "99.0\n", 2)
    assert "UncheckedWarning" in done.stderr


def test_the_plugin_ends_with_the_summary_only_in_debug_mode(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    command = "-m", "pytest", "-p", "rawcuda.pytest_plugin"
    assert NOTHING in python(*command, "--rawcuda-debug", cwd=tmp_path).stdout
    assert "rawcuda:" not in python(*command, cwd=tmp_path).stdout


def test_the_lines_of_a_source_string_point_into_its_file(tmp_path):
    (path := tmp_path / 'é".py').write_text('first = 1\nSOURCE = """\nint a;\n"""\n', "utf-8")
    made = Place(str(path), 7, "")
    assert with_line_directive("\nint a;\n", made) == f'#line 2 "{tmp_path}/__.py"\n\nint a;\n'
    assert with_line_directive("int b;", made) == f'#line 1 "{tmp_path}/__.py:7:string"\nint b;'
