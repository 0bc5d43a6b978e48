"""What several tests of debug mode need."""

import pytest

import rawcuda
from rawcuda import raw
from tests.support import once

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
        if symbol == raw.CAPABILITIES_SYMBOL:
            capabilities = raw.load(self.inner).capabilities
            return capabilities._replace(check_module=None, wait_for_all_streams=None).report
        real = super().resolve(symbol, version, argtypes)

        def get_attribute(answer, attribute, device):
            status = real(answer, attribute, device)
            if attribute == raw.CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK:
                answer.value = 8 << 20  # The CPU driver spreads shared variables over this many addresses.
                return raw.CUDA_SUCCESS
            return status

        return get_attribute if symbol == "cuDeviceGetAttribute" else real


def rewriting(cu):
    """Return a debugger that rewrites PTX, even on the CPU driver."""
    return rawcuda.debug.Debugger(WithoutOwnChecks(cu.driver) if cu.capabilities.check_module else cu.driver)


def caught(function, *arguments, **options):
    """Return the kind and the text of the KernelError that a call raises."""
    try:
        function(*arguments, **options)
    except rawcuda.KernelError as error:  # pytest.raises would keep the frames, and so the arguments.
        return error.kind, str(error)
    pytest.fail("nothing was reported")


def mistake(kernel, *arguments, **options):
    return caught(once, kernel, *arguments, **options)
