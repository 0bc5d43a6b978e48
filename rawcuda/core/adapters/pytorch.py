"""The adapter for PyTorch's tensors."""

from __future__ import annotations

from typing import Any

from rawcuda.core.adapters.adapter import Adapter, ArrayDescription, Probes


class PyTorchAdapter(Adapter):
    """Reads `torch.Tensor` and `torch.nn.Parameter`, whether or not they require a gradient."""

    name = "PyTorch"
    module_name = "torch"
    # A complex tensor can also be lazily conjugated, so the launch stubs leave those to the general path.
    probes = Probes("data_ptr()", "dtype", "get_device()", "is_contiguous()", is_lazy="is_neg()")

    def bind(self) -> list[type]:
        torch = self.library
        # torch.cuda.current_stream() builds an object, which takes longer than a launch. Triton and the code
        # that torch.compile generates call this function too. A build without CUDA does not have it.
        self.current_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream,
        )
        self._default_streams: dict[int, object] = {}
        return [torch.Tensor, torch.nn.Parameter]

    def describe(self, array: Any, ordinal: int) -> ArrayDescription | None:
        is_dense = array.layout == self.library.strided and not (array.is_nested or array.is_quantized)
        if not (self.is_on_device(array, ordinal) and is_dense):
            return None
        strides = tuple(stride * array.itemsize for stride in array.stride())
        return ArrayDescription(array.data_ptr(), tuple(array.shape), strides, dtype_name(array.dtype))

    def is_on_device(self, array: Any, ordinal: int) -> bool:
        return bool(array.is_cuda and array.get_device() == ordinal)

    def view_on_host(self, array: Any) -> tuple[Any, str]:
        """Return a host tensor's memory as a NumPy array, and the name of its dtype.

        NumPy lacks some of PyTorch's dtypes, so the array holds integers or complex numbers of the same size.
        """
        plain = array.detach().resolve_conj().resolve_neg()
        if array.itemsize <= 8:
            plain = plain.view(getattr(self.library, f"int{8 * array.itemsize}"))
        return plain.numpy(), dtype_name(array.dtype)

    def owner_of_current_stream(self, ordinal: int) -> object | None:
        stream = self.library.cuda.current_stream(ordinal)
        return None if self.permanent_handle(stream) is None else stream

    def record_use(self, array: Any, ordinal: int, stream: object) -> bool:
        if stream is None:
            if (stream := self._default_streams.get(ordinal)) is None:
                stream = self._default_streams[ordinal] = self.library.cuda.default_stream(ordinal)
        elif self.permanent_handle(stream) is None:
            return False
        # record_stream ignores storage from another allocator. Only such storage cannot be resized.
        if not array.untyped_storage().resizable():
            return False
        array.record_stream(stream)
        return True

    def exchange_table(self) -> object | None:
        return getattr(self.library.Tensor, "__dlpack_c_exchange_api__", None)

    def permanent_handle(self, stream: Any) -> int | None:
        if not isinstance(stream, self.library.cuda.Stream):
            return None
        # PyTorch identifies a stream that it has only borrowed by its handle, and its own by small numbers.
        handle: int = stream.cuda_stream
        return None if handle and stream.stream_id == handle else handle


def dtype_name(dtype: object) -> str:
    """Return the name that NumPy or ml_dtypes has for a `torch.dtype`."""
    return str(dtype).removeprefix("torch.")
