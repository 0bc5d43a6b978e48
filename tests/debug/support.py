"""What several tests of debug mode need."""

import pytest

import rawcuda
from rawcuda import raw
from tests.support import once

only_rewritten = pytest.mark.parametrize("driver", ["cuda", "cpu, rewritten"], indirect=True)
only_on_gpu = pytest.mark.parametrize("driver", ["cuda"], indirect=True)


class PassThrough:
    """A wrapper that knows nothing but the `Driver` protocol."""

    location = "a wrapper"

    def __init__(self, driver):
        self.inner = driver

    def resolve(self, symbol, version, argtypes):
        return self.inner.resolve(symbol, version, argtypes)


class WithoutOwnChecks(PassThrough):
    """The CPU driver as if it were a GPU, with no checks for kernels and no wait for all streams."""

    def resolve(self, symbol, version, argtypes):
        if symbol != raw.CAPABILITIES_SYMBOL:
            return super().resolve(symbol, version, argtypes)
        return raw.load(self.inner).capabilities._replace(check_module=None, wait_for_all_streams=None).report


def caught(function, *arguments, **options):
    """Return the kind and the text of the KernelError that a call raises."""
    try:
        function(*arguments, **options)
    except rawcuda.KernelError as error:  # pytest.raises would keep the frames, and so the arguments.
        return error.kind, str(error)
    pytest.fail("nothing was reported")


def mistake(kernel, *arguments, **options):
    return caught(once, kernel, *arguments, **options)
