"""The Octave client, in the real GNU Octave."""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, environment, eventually, is_running, needs_program, only_cpu, only_linux

pytestmark = [only_linux, needs_program("octave-cli")]

OCTAVE = ["octave-cli", "--quiet", "--norc", "--no-history", "--path", ROOT / "rawcuda" / "octave"]
START = """
    function expect (id, pattern, action)
      try, action (); catch problem
        assert (problem.identifier, id);
        assert (! isempty (regexp (problem.message, pattern, "once")), problem.message);
        return;
      end
      error ("no error");
    end
    gpu = rawcuda.Gpu ();
    timing = gpu.load ("tests/kernels/timing.ptx");
"""


def octave(*arguments, **variables):
    variables = environment(**{"RAWCUDA_PYTHON": sys.executable} | variables)
    done = subprocess.run(
        [*OCTAVE, *arguments], env=variables, cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def script(text):
    return octave("--eval", START + text)


@pytest.mark.parametrize(
    ("name", "last_line"),
    [
        ("pointer_between_calls", "the second function found a 48 x 64 image, whose last pixel is now 61440"),
        ("resident_matrix", "the product sums to 3.3"),
    ],
)
def test_the_examples(cu, name, last_line):
    assert octave(f"examples/octave/{name}.m").splitlines()[-1].startswith(last_line)


def test_the_code_in_the_manual(cu):
    [code] = re.findall(r"```octave\n(.*?)```", (ROOT / "docs/octave.md").read_text(), re.DOTALL)
    assert octave("--eval", code).split() == ["y", "=", "2", "4", "6"]


def test_classes_complex_values_and_shapes_survive(cu):
    printed = script("""
        values = {pi, single([1 NaN; -Inf -0]), true(2, 1, 3), zeros(0, 3), 1:4, complex([1 2; 3 4], 0), ...
                  single([1+2i 3-4i]), intmax("int64") - int64([0 1]), intmax("uint64"), ...
                  reshape(1:24, 2, 3, 4)};
        for type = {"int8", "uint8", "int16", "uint16", "int32", "uint32"}
          values{end + 1} = [intmin(type{1}) 10; 35 intmax(type{1})];
        end
        for value = values
          for order = "FC"
            back = gpu.download (gpu.upload (value{1}, "device_order", order));
            assert (back, value{1});
            assert ({class(back), iscomplex(back)}, {class(value{1}), iscomplex(value{1})});
          end
        end
        disp (numel (values));
    """)
    assert printed == "16\n"


def test_python_and_octave_see_one_matrix(keeper):
    keeper.put("from Python", np.int32([[1, 2, 3], [4, 5, 6]]))
    name = 'é "%s" \\n'
    script(f"""
        assert (gpu.download (gpu.keep_get ("from Python")), int32 ([1 2 3; 4 5 6]));
        gpu.keep_put ('{name}', [1 2; 3 4]);
        assert (gpu.keep_names (), {{"from Python"; '{name}'}});
        expect ("rawcuda:NameTakenError", '"%s"', @() gpu.keep_put ('{name}', 1));
    """)
    kept = keeper.get(name)
    assert (kept.download().tolist(), kept.strides) == ([[1, 2], [3, 4]], (8, 16))


def test_one_tensor_of_a_model(keeper):
    keeper.put("model", {"bias": np.float32([1]), 'a "b"': np.int32([[1, 2, 3], [4, 5, 6]])})
    script("""
        assert (gpu.keep_tensors ("model"), {"bias"; 'a "b"'});
        weight = gpu.keep_get ("model", "tensor", 'a "b"');
        assert (gpu.download (weight), int32 ([1 2 3; 4 5 6]));
        expect ("rawcuda:ArgumentError", "is a model", @() gpu.keep_get ("model"));
        expect ("rawcuda:SymbolError", "no array", @() gpu.keep_get ("model", "tensor", "x"));
    """)


def test_globals_and_arguments(cu):
    printed = script("""
        module = gpu.load ("ptx/population.ptx");
        population = gpu.upload (zeros (4, 20, "single"), "device_order", "C", "pitched", true);
        gpu.point_to (module, "population", population);
        gpu.set_global (module, "sim::increment", 1.5);
        gpu.launch (module, "step", {int32(3), uint64(population.strides(1) / 4)}, "grid", 1, "block", 4);
        assert (gpu.download (population)(:, 20), single ([1.5; 1.5; 1.5; 0]));
        assert (gpu.get_global (module, "population"), uint64 (population.address));
        gpu.set_global (module, "increment", -Inf);
        gpu.set_global (module, "traits", int32 ([7 8]), "offset", 160);
        assert (gpu.get_global (module, "traits", "int32")(41:42), int32 ([7; 8]));
        gpu.point_to (module, "population", []);
        disp (gpu.get_global (module, "increment"));
    """)
    assert printed == "-Inf\n"


def test_errors_arrive_as_octave_errors(cu):
    printed = script("""
        x = gpu.zeros (1, "int32");
        store = @(varargin) @() gpu.launch (timing, "store", varargin, "elements", 1);
        expect ("rawcuda:ArgumentError", "takes an integer, got the float 1.5", store (x, 1.5));
        expect ("rawcuda:ArgumentError", "takes a Buffer", store ([1 2 3], 1));
        expect ("rawcuda:SymbolError", "did you mean 'store'", @() gpu.launch (timing, "stor", {}));
        expect ("rawcuda:ArgumentError", "takes int32, got an array of float64", @() gpu.write (x, 1));
        expect ("rawcuda:ArgumentError", "not a cell", @() gpu.upload ({1}));
        expect ("rawcuda:ArgumentError", "not a sparse one", @() gpu.upload (speye (2)));
        expect ("rawcuda:ProtocolError", "'gird'", @() gpu.launch (timing, "store", {}, "gird", 1));
        expect ("rawcuda:FileNotFoundError", "absent.ptx", @() gpu.load ("absent.ptx"));
        expect ("rawcuda:ArgumentError", "has no option 'order'", @() gpu.upload ([1 2; 3 4], "order", "C"));
        expect ("rawcuda:ArgumentError", "'timeout' takes finite", @() gpu.synchronize ("timeout", NaN));
        expect ("rawcuda:ArgumentError", "pairs of a name and a value", @() gpu.synchronize (1, 2));
        expect ("rawcuda:ArgumentError", "zero or more", ...
                @() gpu.launch (timing, "store", {x, 7}, "elements", 1, "timeout", -1));
        gpu.synchronize ("timeout", Inf);
        assert ({gpu.download(x), gpu.handles}, {int32(0), [1 2]});
        gpu.free (x);
        expect ("rawcuda:ClosedError", "handle 2 was freed", @() gpu.download (x));
        expect ("rawcuda:DriverError", "did not start", @() rawcuda.Gpu ("python", "/bin/false"));
        expect ("rawcuda:ArgumentError", "there is no device 99", @() rawcuda.Gpu ("device", 99));
        disp (gpu.handles);
    """)
    assert printed == "1\n"


def test_after_a_fault_there_is_a_new_server_and_kept_entries_remain(cu):
    printed = script("""
        x = gpu.upload (int32 (5));
        gpu.keep_put ("kept", x);
        wild = @() gpu.launch (timing, "store", {8, 1}, "grid", 1, "block", 1);
        expect ("rawcuda:CudaError", "ILLEGAL_ADDRESS.*These handles are gone: .1 2.. Kept", wild);
        expect ("rawcuda:ClosedError", "handle 2 went with an earlier server", @() gpu.download (x));
        kept = gpu.keep_get ("kept");
        printf ("%d %d\\n", kept.buffer, gpu.download (kept));
    """)
    assert printed == "3 5\n"


@only_cpu
def test_the_server_goes_with_octave_even_during_an_endless_kernel(cu):
    printed = script("""
        gpu.launch (timing, "latch", {gpu.zeros(1, "int32")}, "grid", 1, "block", 1, "wait", false);
        expect ("rawcuda:WaitTimeoutError", "still busy", @() gpu.synchronize ("timeout", 0.1));
        printf ("%s", fileread (sprintf ("/proc/%d/task/%d/children", getpid (), getpid ())));
    """)
    [server] = printed.split()
    eventually(lambda: not is_running(server))
