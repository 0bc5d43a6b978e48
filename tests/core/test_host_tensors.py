"""PyTorch's tensors in host memory: they are uploaded with their meaning, and refused as kernel arguments."""

import ml_dtypes
import numpy as np
import pytest

import rawcuda
from tests.core.stand_ins import HostTensor
from tests.support import in_child, load, needs_package, once, only_cpu, only_gpu, refused

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
ORDINARY = [
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


def values_of(buffer, name):
    return buffer.download().view(getattr(ml_dtypes, name) if name in NARROW else name).tolist()


def tensor_of(torch, name):
    return torch.tensor([[1.0, 2, 4], [8, 16, 32]]).to(getattr(torch, name))


@pytest.mark.parametrize("name", ORDINARY + NARROW)
def test_every_dtype_is_uploaded_and_written(ctx, torch, name):
    tensor = tensor_of(torch, name)
    buffer = ctx.upload(tensor)
    assert (repr(buffer).split()[1], values_of(buffer, name)) == (f"{name}[2,", tensor.tolist())
    for view in (tensor.T, tensor[:, ::2], tensor[0, 0], tensor[:0], tensor[0].expand(2, 3)):
        assert values_of(ctx.upload(view), name) == view.tolist()
    buffer[0].write(tensor[1])
    buffer[1].write_async(tensor[0])
    assert values_of(buffer, name) == tensor.tolist()[::-1]


def test_a_tensor_that_requires_a_gradient_is_uploaded(ctx, torch):
    parameter = torch.nn.Parameter(torch.ones(2))
    assert [ctx.upload(t).download().tolist() for t in (parameter, 2 * parameter)] == [[1, 1], [2, 2]]


def test_a_lazily_negated_or_conjugated_tensor_keeps_its_values(ctx, torch):
    conjugated = torch.tensor([1 + 2j, 3 + 4j]).conj()
    assert (conjugated.is_conj(), conjugated.imag.is_neg()) == (True, True)
    for tensor, values in [(conjugated, [1 - 2j, 3 - 4j]), (conjugated.imag, [-2, -4])]:
        buffer = ctx.upload(tensor)
        assert buffer.download().tolist() == values
        buffer.fill(0)
        buffer[:] = tensor
        assert buffer.download().tolist() == values
        with refused(rawcuda.ArgumentError, "is lazily"):
            ctx.as_buffer(tensor)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["sparse", "meta", "masked", "nested", "quantized", "complex32", "listed"])
def test_a_tensor_that_is_not_a_plain_array_is_refused(ctx, torch, kind):
    ones = torch.ones(2)
    tensor = {
        "sparse": ones.to_sparse,
        "meta": lambda: ones.to("meta"),
        "masked": lambda: torch.masked.masked_tensor(ones, ones > 1),
        "nested": lambda: torch.nested.nested_tensor([ones, ones[:1]]),
        "quantized": lambda: torch.quantize_per_tensor(ones, 0.1, 0, torch.qint8),
        "complex32": lambda: ones.to(torch.complex32),
        "listed": lambda: [ones.requires_grad_()],
    }[kind]()
    store = load(ctx, "timing").kernels["store"]
    for call in (ctx.upload, ctx.as_buffer, ctx.alloc(2, np.float32).write, lambda t: once(store, t, 1)):
        with pytest.raises(rawcuda.ArgumentError):
            call(tensor)


@pytest.mark.parametrize("library", ["PyTorch", "another"])
def test_a_host_tensor_is_refused_where_device_memory_belongs(request, ctx, library):
    array = np.ones(1, np.int32)
    tensor = HostTensor(array) if library == "another" else request.getfixturevalue("torch").from_numpy(array)
    store = load(ctx, "timing").kernels["store"]
    for call in (
        lambda: once(store, tensor, 1),
        lambda: once(store, tensor, 1, stream="current", strided=True),
        lambda: store.prepare(grid=1, block=1, stream="current")(tensor, 1),
        lambda: once(load(ctx, "arguments").kernels["plain"], tensor, 1, 1, 1, 1, 1, 1),
        lambda: load(ctx, "symbols").globals["current"].point_to(tensor),
    ):
        with refused(rawcuda.ArgumentError, "it is in host (CPU) memory"):
            call()
    with refused(rawcuda.ArgumentError, "for host data, use write"):
        ctx.alloc(1, np.int32).copy_from(tensor)
    with refused(rawcuda.ArgumentError, "is not pinned; ctx.upload copies it"):
        ctx.as_buffer(tensor)
    assert ctx.upload(tensor).download() == 1


@pytest.mark.parametrize("name", ORDINARY + NARROW)
def test_a_pinned_tensor_of_every_dtype_is_shared(ctx, on_gpu, torch, name):
    source = tensor_of(torch, name)
    if on_gpu and torch.cuda.is_available():
        tensor = source.pin_memory()
    else:
        memory = ctx.pinned(source.nbytes, np.uint8)
        tensor = torch.from_numpy(memory).view(source.dtype).reshape(2, 3).copy_(source)
    buffer = ctx.as_buffer(tensor.T)
    assert (buffer.address, values_of(buffer, name)) == (tensor.data_ptr(), source.T.tolist())
    buffer[0, 0].fill(1 if name == "bool" else 64)
    ctx.synchronize()
    assert tensor.tolist()[0][0] == (1 if name == "bool" else 64)


@only_cpu
@pytest.mark.parametrize("name", NARROW)
def test_a_narrow_float_reaches_pytorch_as_its_own_type(ctx, torch, name):
    for dtype in (name, getattr(torch, name), np.dtype([(name, "u2" if name == "bfloat16" else "u1")])):
        tensor = torch.from_dlpack(ctx.upload([0.5, 2], dtype))
        assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), [0.5, 2])


@needs_package("torch")
def test_dlpack_never_gives_pytorch_the_reversed_view_that_would_abort_it(cu, on_gpu):
    in_child(f"""
        import torch
        if {on_gpu} and not torch.cuda.is_available():
            sys.exit()
        matrix = rawcuda.Context().upload(np.float32([[1, 2], [3, 4]]))
        for view in (matrix[::-1], matrix[:, ::-1], matrix[0, ::-1]):
            with refused(BufferError, "pass the view's .copy()"):
                torch.from_dlpack(view)
            assert torch.from_dlpack(view.copy()).tolist() == view.download().tolist()
        assert torch.from_dlpack(matrix[:1][::-1]).tolist() == [[1, 2]]
    """)


@only_gpu
def test_a_device_tensor_arrives_with_its_meaning_or_is_refused(ctx, torch):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    conjugated = torch.tensor([1 + 2j, 3 + 4j], device="cuda").conj()
    scale, target = ctx.load("ptx/vector.ptx").kernels["scale"], ctx.alloc(1, np.float32)
    negated = conjugated.imag[:1]
    once(scale, torch.ones(1, device="cuda"), 2, 1)  # The launch stub now knows float32 tensors.
    for call in (
        lambda: ctx.as_buffer(conjugated),
        lambda: ctx.as_buffer(negated),
        lambda: target.copy_from(negated),
        lambda: once(scale, negated, 2, 1),
        lambda: once(scale, negated, 2, 1, stream="current", strided=True),
    ):
        with refused(rawcuda.ArgumentError, "is lazily"):
            call()
    with pytest.warns(rawcuda.LayoutWarning, match="Fortran order"):
        once(scale, torch.ones(2, 3, device="cuda").T, 2, 1)
