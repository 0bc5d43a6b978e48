"""A stand-in for CUPTI, through which a test reports driver calls to the real relay. It needs no GPU."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_void_p

from rawcuda import raw
from rawcuda.debug.libraries.history import cupti
from rawcuda.raw.arguments import declarations

DECLARATIONS = {symbol: declaration for (symbol, _), declaration in sorted(declarations().items())}
# CUPTI names functions as the driver exports them, and lists their old versions too.
NAMES = ["INVALID", "cuMemAlloc", *(f"{name}_v2_ptsz" for name in DECLARATIONS)]
CONTEXT = 0x1000


class CallbackData(ctypes.Structure):
    _fields_ = [
        ("site", c_int),
        ("name", c_char_p),
        ("parameters", c_void_p),
        ("status", POINTER(c_int)),
        ("symbol", c_char_p),
        ("context", c_void_p),
        ("context_number", c_uint32),
    ]


class FakeCupti:
    def __init__(self, subscription_status=0):
        self.subscription_status = subscription_status

    def cuptiSubscribe(self, _subscriber, callback, _user_data):
        arguments = None, c_void_p, c_int, c_int, c_void_p
        self.without_gil = ctypes.CFUNCTYPE(*arguments)(callback.value)
        self.with_gil = ctypes.PYFUNCTYPE(*arguments)(callback.value)
        return self.subscription_status

    def cuptiGetCallbackName(self, _domain, number, name):
        name._obj.value = NAMES[number].encode() if number < len(NAMES) else None
        return int(number >= len(NAMES))

    def cuptiEnableDomain(self, *_):
        return 0

    cuptiEnableCallback = cuptiEnableDomain

    def prepare(self, name, *arguments, status=0, context=CONTEXT, symbol=None):
        """Return the callback's arguments for a call that has ended."""
        fields = [(f"_{index}", kind) for index, kind in enumerate(DECLARATIONS[name].argtypes)]
        parameters = type(name, (ctypes.Structure,), {"_fields_": fields})(*arguments)
        data = CallbackData(1, None, None, ctypes.pointer(c_int(status)), symbol, context, context >> 12)
        data.parameters, data.kept = ctypes.addressof(parameters), parameters
        return None, cupti.DRIVER_DOMAIN, NAMES.index(f"{name}_v2_ptsz"), ctypes.pointer(data)

    def call(self, *arguments, **options):
        self.without_gil(*self.prepare(*arguments, **options))

    def allocate(self, address, nbytes, **options):
        self.call("cuMemAlloc", ctypes.pointer(raw.CUdeviceptr(address)), nbytes, **options)

    def change_context(self, event, handle):
        self.without_gil(None, cupti.RESOURCE_DOMAIN, event, ctypes.byref(c_void_p(handle)))
