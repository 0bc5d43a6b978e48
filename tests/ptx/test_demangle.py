"""What the `demangle` package makes of our kernels' symbols. Run this before admitting a new version of it.

Argument checks and name look-ups read these strings, so even a change of spelling matters.
"""

import re
import subprocess

import pytest

from rawcuda.ptx.names import source_name
from tests.support import KERNELS, ROOT, needs_program


@pytest.mark.parametrize(
    ("symbol", "name", "parameters"),
    [
        ("_Z4bumpv", "bump", ()),
        ("_Z4axpyPfPKffi", "axpy", ("float*", "float const*", "float", "int")),
        ("_Z10address_ofPmPKvm", "address_of", ("unsigned long*", "void const*", "unsigned long")),
        ("_Z8by_valuePic3Odds", "by_value", ("int*", "char", "Odd", "short")),
        ("_Z5relayPViPi", "relay", ("int volatile*", "int*")),
        ("_Z4deepPiPPS_", "deep", ("int*", "int***")),
        ("_Z4callPFvvE", "call", ("void (*)()",)),
        ("_ZN3sim4tickEPi", "sim::tick", ("int*",)),
        ("_Z4echoI6__halfEvPT_S1_", "echo<__half>", ("__half*", "__half")),
        ("_Z4echoIaEvPT_S0_", "echo<signed char>", ("signed char*", "signed char")),
        ("_Z5raiseIhLi5EEvPi", "raise<unsigned char, 5>", ("int*",)),
        ("_ZNK6Square4areaEv", "Square::area", ()),
        ("_ZN42_INTERNAL_00000000_14_linked_main_cu_apply5tweakEi", "tweak", ("int",)),
        ("_ZN3sim5inner5depthE", "sim::inner::depth", None),
        ("_ZL7offsets", "offsets", None),
        ("_Z7zero_ofIiE", "zero_of<int>", None),
        ("_ZZ12async_copiesPiE4tile", "async_copies(int*)::tile", None),
        (
            "_ZN40_INTERNAL_00000000_10_symbols_cu_counter42_GLOBAL__N__00000000_10_symbols_cu_counter8namelessE",
            "nameless",
            None,
        ),
        ("_Z99cut_short", "_Z99cut_short", None),
    ],
)
def test_each_form_of_symbol_keeps_its_spelling(symbol, name, parameters):
    found = source_name(symbol)
    assert (found.short, found.parameters) == (name, parameters)


@needs_program("c++filt")
def test_the_parameters_of_every_kernel_agree_with_cxxfilt():
    files = [*(ROOT / "ptx").glob("*.ptx"), *KERNELS.glob("*.ptx")]
    symbols = [symbol for file in files for symbol in re.findall(r"\.entry (_Z\w+)", file.read_text())]
    printed = subprocess.check_output(["c++filt", "--no-strip-underscore", *symbols], text=True)
    assert len(symbols) > 100
    # c++filt also prints the return type of a template.
    expected = [line.removeprefix("void ") for line in printed.splitlines()]
    assert [source_name(symbol).full for symbol in symbols] == expected
