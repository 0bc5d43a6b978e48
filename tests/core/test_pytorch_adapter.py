"""Launches on the real PyTorch's tensors, by both kinds of stub.

On a GPU these are CUDA tensors. On the CPU driver they are host tensors over the driver's own memory, and
the adapter is told to take those for device tensors.
"""

import sys
import warnings
import weakref
from unittest.mock import Mock

import numpy as np
import pytest

import rawcuda
from rawcuda.core.adapters import PYTORCH
from rawcuda.core.launch.accelerator import describe_launch_path
from rawcuda.core.types import location
from tests.core.test_launch_stubs import needs_accelerator
from tests.support import ROOT, load, refused

torch = pytest.importorskip("torch")


@pytest.fixture
def to_device(ctx, on_gpu, monkeypatch, request):
    """A function that copies a tensor to the device."""
    if on_gpu:
        request.getfixturevalue("torch")  # It tidies up the context that PyTorch leaves current.
        return torch.Tensor.cuda
    PYTORCH.is_bound_by(torch.Tensor)
    monkeypatch.setattr(PYTORCH, "probes", PYTORCH.probes._replace(device="is_meta"))  # False equals 0.
    monkeypatch.setattr(PYTORCH, "dlpack_device_type", location.DL_CPU)
    monkeypatch.setattr(PYTORCH, "is_on_device", lambda array, ordinal: array.is_cpu)
    monkeypatch.setattr(PYTORCH, "current_stream", lambda ordinal: 0)
    monkeypatch.setattr(PYTORCH, "record_use", lambda *_: False)
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", lambda _: (location.DL_CUDA, 0))

    def copy(tensor):
        memory = torch.from_numpy(ctx.pinned(tensor.nbytes, np.uint8))
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    return copy


@pytest.fixture(params=[pytest.param("1", marks=needs_accelerator), "0"], ids=["C", "Python"], autouse=True)
def _each_kind_of_stub(request, monkeypatch):
    monkeypatch.setenv("RAWCUDA_ACCELERATOR", request.param)


@pytest.fixture(params=["prepared", "one-shot"])
def scale(request, ctx, to_device):
    """`scale(tensor, factor, count, **options)` on the current stream, after it has seen a good tensor."""
    kernel, prepared = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"], {}

    def launch(*arguments, strided=False):
        options = {"grid": 1, "block": 32, "stream": "current", "strided": strided}
        if request.param == "one-shot":
            kernel.launch(*arguments, **options)
        else:
            prepared.setdefault(strided, kernel.prepare(**options))(*arguments)
        ctx.synchronize()

    for _ in range(2):
        launch(to_device(torch.ones(4)), 1, 4)
    return launch


def python_calls_in(function):
    """Return the names of the Python functions that run during a call."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


def test_only_the_first_tensor_of_a_dtype_takes_the_general_path(ctx, to_device):
    scale = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"].prepare(grid=1, block=4, stream="current")
    tensor = to_device(torch.ones(4))
    assert ["pack" in python_calls_in(lambda: scale(tensor, 2, 4)) for _ in range(3)] == [True, False, False]
    ctx.synchronize()
    assert tensor.tolist() == [8] * 4


def test_ctrl_c_while_a_stub_learns_about_pytorch_is_not_lost(ctx, to_device, monkeypatch):
    if describe_launch_path() != "the C accelerator":
        pytest.skip("only the C stubs use DLPack's table of functions")
    scale = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"].prepare(grid=1, block=4, stream="current")
    scale(tensor := to_device(torch.ones(4)), 2, 4)
    fresh = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"].prepare(grid=1, block=4, stream="current")
    with monkeypatch.context() as patch:
        patch.setattr(PYTORCH, "exchange_table", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            fresh(tensor, 2, 4)
    fresh(tensor, 3, 4)
    ctx.synchronize()
    assert tensor.tolist() == [6] * 4


def test_tensors_that_require_a_gradient(scale, to_device):
    parameter, leaf = torch.nn.Parameter(to_device(torch.ones(2))), to_device(torch.ones(3)).requires_grad_()
    scale(parameter, 2, 2)
    scale(leaf[1:], 3, 2)
    assert (parameter.tolist(), leaf.tolist()) == ([2, 2], [1, 3, 3])


def test_an_empty_tensor_and_one_with_no_axes(scale, to_device):
    one = to_device(torch.ones(1))
    scale(one[:0], 2, 0)
    scale(one[0], 2, 1)
    assert one.tolist() == [2]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.view(torch.int32), "takes float32 data, got a Tensor (int32[4, 6])"),
        (lambda t: t.view(torch.bfloat16), "takes float32 data, got a Tensor (bfloat16[4, 12])"),
        (lambda t: t[:, ::2], "with gaps"),
        (lambda t: t[:, :3], "with gaps"),
        (lambda t: t[0].expand(2, 6), "strided=True"),
        (lambda t: t._neg_view(), "lazily negated"),
        (lambda t: torch.empty(4, device="meta"), "argument 1 (float*)"),
        (lambda t: t.to_sparse(), "argument 1 (float*)"),
    ],
)
def test_having_accepted_a_tensor_does_not_excuse_the_next(scale, to_device, spoil, message):
    tensor = to_device(torch.ones(4, 6))
    for _ in range(2):
        with refused(rawcuda.ArgumentError, message):
            scale(spoil(tensor), 2, 1)
    assert tensor.eq(1).all()


@pytest.mark.parametrize(
    ("view", "first"),
    [
        (lambda t: t[0, 1, :, 2:], 8),
        (lambda t: t[1, 0, 0].expand(5, 3), 12),
        (lambda t: t.permute(0, 3, 1, 2), 0),
    ],
)
def test_strided_takes_any_view(scale, to_device, view, first):
    tensor = to_device(torch.ones(2, 2, 2, 3))
    for _ in range(2):
        scale(view(tensor), 2, 1, strided=True)
    assert tensor.flatten().tolist() == [4 if index == first else 1 for index in range(24)]
    with refused(rawcuda.ArgumentError, "strided=True"):
        scale(view(tensor), 2, 1)


def test_a_transposed_tensor_gets_one_warning(scale, to_device):
    tensor = to_device(torch.ones(2, 3))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        scale(tensor.T, 2, 6, strided=True)
        assert not seen
        scale(tensor.T, 2, 6)
        scale(tensor.T, 2, 6)
    assert [(w.category, w.filename) for w in seen] == [(rawcuda.LayoutWarning, __file__)]
    assert tensor.eq(8).all()


def test_alignment_is_checked_at_every_launch(ctx, to_device):
    kernel = load(ctx, "arguments").kernels["echo<float4>"]
    echo, tensor = kernel.prepare(grid=1, block=1, stream="current"), to_device(torch.zeros(8))
    for _ in range(2):
        echo(tensor[4:], (1, 2, 3, 4))
    with refused(rawcuda.ArgumentError, "needs 16-byte alignment"):
        echo(tensor[1:], (5, 5, 5, 5))
    ctx.synchronize()
    assert tensor.tolist() == [0, 0, 0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("stream", ["current", None])
def test_a_tensor_is_let_go(ctx, to_device, stream):
    scale = ctx.load(ROOT / "ptx/vector.ptx").kernels["scale"].prepare(grid=1, block=1, stream=stream)
    for _ in range(2):
        tensor = to_device(torch.ones(1))
        scale(tensor, 2, 0)
        alive = weakref.ref(tensor)
        del tensor
        if stream is None:
            ctx.synchronize()
        assert alive() is None
