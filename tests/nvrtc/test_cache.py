"""The disk cache of `ctx.compile`. It does not depend on the driver, so these tests use the CPU driver."""

import errno
import os
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest

import rawcuda
from rawcuda.nvrtc import cache, compiler, dependencies
from tests.support import in_child, needs_package, only_cpu, only_linux, running_child

pytestmark = needs_package("cuda-bindings")

VALUE = "__device__ int value = VALUE;\n"


@pytest.fixture
def value_of(monkeypatch, tmp_path):
    """Compile some lines that define VALUE in a scratch folder. Return it, and whether NVRTC was run."""
    run, runs = compiler._run, []
    monkeypatch.setattr(compiler, "_run", lambda *arguments: runs.append(1) or run(*arguments))
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)

    def compile_and_read(source, *options, **keywords):
        runs.clear()
        source = source if isinstance(source, Path) else f"{source}\n{VALUE}"
        value = ctx.compile(source, options, **keywords).globals["value"].read()
        return value, "compiled" if runs else "cached"

    with rawcuda.Context(driver="cpu") as ctx:
        yield compile_and_read


@pytest.fixture(params=["new files", "old files"])
def any_age(request, monkeypatch):
    """A file that changed just before a compilation is compared by content, and others by stamp."""
    if request.param == "old files":
        monkeypatch.setattr(dependencies, "_MAX_TICK_NS", 0)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_the_key_has_the_source_and_the_options(value_of):
    for outcome in ("compiled", "cached"):
        assert value_of("#define VALUE 1") == (1, outcome)
        assert value_of("#define VALUE 2") == (2, outcome)
        assert value_of("", "-DVALUE=3") == (3, outcome)
        assert value_of("", "-DVALUE=4") == (4, outcome)


def test_the_key_has_the_architecture(value_of, monkeypatch):
    assert value_of("", "-DVALUE=1") == (1, "compiled")
    monkeypatch.setattr("rawcuda.nvrtc.modules._architecture", lambda _device: 80)
    assert value_of("", "-DVALUE=1") == (1, "compiled")


def test_the_key_has_the_installed_packages(value_of, monkeypatch, tmp_path):
    monkeypatch.setattr("site.getsitepackages", lambda: [tmp_path])
    monkeypatch.setattr(cache, "describe_installation", dependencies.describe_installation.__wrapped__)
    for package, outcome in [
        ("nvidia_cuda_nvrtc-13.0.88", "compiled"),
        ("requests-2.0", "cached"),
        ("nvidia_cuda_nvrtc-13.1.0", "compiled"),
    ]:
        (tmp_path / f"{package}.dist-info").mkdir()
        assert value_of("#define VALUE 1") == (1, outcome)


@pytest.mark.parametrize("changed", ["libnvrtc.so", "include/toolkit.h"])
def test_a_new_process_sees_a_change_to_the_toolkit(value_of, monkeypatch, tmp_path, changed):
    write(tmp_path / "libnvrtc.so", "")
    write(tmp_path / "include/toolkit.h", "#define VALUE 1\n")
    monkeypatch.setattr(compiler, "_toolkit_folders", lambda: [str(tmp_path / "include")])
    monkeypatch.setattr(compiler, "_library_path", lambda: str(tmp_path / "libnvrtc.so"))
    assert [value_of("#include <toolkit.h>")[1] for _ in range(2)] == ["compiled", "cached"]
    write(tmp_path / changed, "#define VALUE (1)\n")
    dependencies._toolkit_is_unchanged.cache_clear()
    assert value_of("#include <toolkit.h>") == (1, "compiled")


def test_every_included_header_counts(value_of, any_age):
    write("include/outer.h", "#define HEADER(name) <lib/name>\n#include HEADER(inner.h)\n")
    write("include/lib/inner.h", '#include "../../value.h"\n#if 0\n#include "unused.h"\n#endif\n')
    write("include/lib/unused.h", "")
    write("value.h", "#define VALUE 1 + MORE\n")
    write("first.h", "#define MORE 0\n")

    def value():
        return value_of("#include <outer.h>", "-I", "include", "--pre-include=first.h")

    assert value() == (1, "compiled")
    write("include/lib/unused.h", "anything")
    write("value.h", "#define VALUE 1 + MORE\n")
    assert value() == (1, "cached")
    before = Path("value.h").stat()
    write("value.h", "#define VALUE 2 + MORE\n")
    os.utime("value.h", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert value() == (2, "compiled")
    write("first.h", "#define MORE 10\n")
    assert (value(), value()) == ((12, "compiled"), (12, "cached"))
    Path("value.h").unlink()
    with pytest.raises(rawcuda.CompileError, match="cannot open source file"):
        value()


def test_a_header_that_newly_shadows_another_counts(value_of, any_age):
    write("outer/outer.h", '#include "lib/value.h"\n')
    write("second/lib/other.h", "")
    for number, folder in enumerate(["third", "second", "first", "outer"]):
        write(f"{folder}/lib/value.h", f"#define VALUE {number}\n")
        for outcome in ("compiled", "cached"):
            options = " -Ifirst ", "--include-path=second/", "-I=./third"
            assert value_of('#include "outer/outer.h"', *options) == (number, outcome)


def test_a_header_that_newly_shadows_one_of_cudas_counts(value_of, any_age):
    source = '#include "cuda_fp16.h"\n#ifndef VALUE\n#define VALUE 1\n#endif'
    assert value_of(source) == (1, "compiled")
    write("result.npy", "")
    assert value_of(source) == (1, "cached")
    write("cuda_fp16.h", "#define VALUE 2\n")
    assert value_of(source) == (2, "compiled")


def test_the_same_relative_paths_in_two_projects(value_of, any_age, monkeypatch):
    for number in (1, 2):
        write(f"{number}/value.h", f"#define VALUE {number}\n")
        write(f"{number}/k.cu", f'#include "value.h"\n{VALUE}')
    for number in (1, 2, 1):
        with monkeypatch.context() as patch:
            patch.chdir(str(number))
            assert (value_of(Path("k.cu"))[0], value_of('#include "value.h"')[0]) == (number, number)


def test_a_header_that_changes_during_the_compilation_is_not_cached(value_of, monkeypatch):
    write("value.h", "#define VALUE 1\n")
    run = compiler._run

    def run_and_edit(*arguments):
        compiled = run(*arguments)
        write("value.h", "#define VALUE 2\n")
        return compiled

    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_run", run_and_edit)
        assert value_of('#include "value.h"') == (1, "compiled")
    assert value_of('#include "value.h"') == (2, "compiled")


def test_a_failure_inside_a_header_does_not_hide_the_headers_of_later_compilations(value_of):
    write("outer.h", '#include "inner.h"\n')
    write("inner.h", '#include "value.h"\n')
    with pytest.raises(rawcuda.CompileError, match="cannot open source file"):
        value_of('#include "outer.h"')
    for number in (1, 2):
        write("value.h", f"#define VALUE {number}\n")
        assert [value_of('#include "outer.h"') for _ in range(2)] == [
            (number, "compiled"),
            (number, "cached"),
        ]


def test_what_is_never_cached(value_of, compile_cache, monkeypatch):
    assert value_of("#define VALUE 1", "--pch") == (1, "compiled")
    assert value_of("#define VALUE 1", cache=False) == (1, "compiled")
    monkeypatch.setattr("tempfile.TemporaryDirectory", lambda **_: nullcontext("no such folder"))
    assert value_of("#define VALUE 1") == (1, "compiled")
    assert not compile_cache.exists()


def test_a_damaged_entry_is_compiled_again(value_of, compile_cache):
    value_of("#define VALUE 7")
    [entry] = entries(compile_cache)
    whole = entry.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 8, 12, 16, 24, 50)]
    for damaged in [b"", whole[:20], whole[:-1], whole + b"\0", whole.replace(b"= 7", b"= 8"), *flipped]:
        entry.write_bytes(damaged)
        assert [value_of("#define VALUE 7") for _ in range(2)] == [(7, "compiled"), (7, "cached")]


def test_the_least_recently_used_entries_make_room(value_of, compile_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 16 * 3 * cache._MIN_ENTRY_BYTES)
    entry_path = cache.entry_path
    monkeypatch.setattr(
        cache, "entry_path", lambda request: f"{compile_cache}/a/0/{entry_path(request)[-64:]}"
    )
    write(notes := compile_cache / "a/0/notes.txt", "This file is not ours.")
    write(abandoned := compile_cache / f"a/0/{'0' * 64}.ab.partial", "Its writer was killed.")
    for number in range(3):
        value_of(f"#define VALUE {number}")
        for path in entries(compile_cache):
            os.utime(path, (time.time(), path.stat().st_mtime - 10_000))
    assert value_of("#define VALUE 0")[1] == "cached"
    value_of("#define VALUE 3")
    assert (len(entries(compile_cache)), notes.exists(), abandoned.exists()) == (4, True, False)
    assert [value_of(f"#define VALUE {n}")[1] for n in (0, 2, 3, 1)] == [*["cached"] * 3, "compiled"]


def test_an_entry_larger_than_its_share_is_not_kept(value_of, compile_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    assert (value_of("#define VALUE 1"), compile_cache.exists()) == ((1, "compiled"), False)


def test_a_folder_that_cannot_be_written_gives_a_warning(value_of, compile_cache):
    compile_cache.write_text("This is a file.")
    with pytest.warns(RuntimeWarning, match="cannot be cached in .*Set RAWCUDA_CACHE") as caught:
        assert value_of("#define VALUE 1") == (1, "compiled")
    assert caught[0].filename == __file__


def test_a_full_disk_gives_a_warning_and_leaves_no_file(value_of, compile_cache, monkeypatch):
    def write_half(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert value_of("#define VALUE 1") == (1, "compiled")
    assert entries(compile_cache) == []


@only_linux
def test_the_default_folder_is_the_platforms(value_of, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("RAWCUDA_CACHE")
    value_of("#define VALUE 1")
    assert len(entries(tmp_path / "rawcuda")) == 1


@pytest.mark.parametrize("name", ["plain", "generic<float>"])
def test_a_hit_knows_the_names_and_types_without_the_demangler(cu, name):
    script = f"""
        rawcuda.ptx.Function.source_name = "kernel"  # The CPU driver would demangle this for its reports.
        source = "__global__ void plain(float* x) {{}} template <class T> __global__ void generic(T* x) {{}}"
        kernel = rawcuda.Context().compile(source, instances=["generic<float>"]).kernels[{name!r}]
        print(kernel.signature, "demangle" in sys.modules)
    """
    assert [in_child(script), in_child(script)] == [f"{name}(float*) True\n", f"{name}(float*) False\n"]


@only_linux
@only_cpu
def test_processes_share_an_entry_and_a_hit_does_not_load_nvrtc(cu, compile_cache):
    script = """
        ctx = rawcuda.Context()
        if os.environ.get("TOGETHER"):
            print("ready")
            input()
        module = ctx.compile('#include <cuda_fp16.h>\\nextern "C" __global__ void k(half* x) { *x = 2; }')
        once(module.kernels["k"], x := ctx.zeros(1, np.float16))
        print(x.download()[0], "libnvrtc" in Path("/proc/self/maps").read_text())
    """
    with ExitStack() as stack:
        children = [stack.enter_context(running_child(script, TOGETHER="1")) for _ in range(3)]
        assert [child.says() for child in children] == ["ready"] * 3
        for child in children:
            child.go_on()
        results = [child.says() for child in children]
    assert "2.0 True" in results
    assert set(results) <= {"2.0 True", "2.0 False"}
    assert (len(entries(compile_cache)), in_child(script)) == (1, "2.0 False\n")
