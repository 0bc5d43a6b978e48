"""bfloat16, the 8-bit floats and PyTorch's host tensors as entries."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import rawcuda
from rawcuda.core.types.dtypes import NARROW_FLOATS
from tests.keeper.support import entries, in_release
from tests.support import only_linux, refused

pytestmark = only_linux

VALUES = [[0.5, 1.0, 2.0], [4.0, 1.0, 0.5]]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_both_spellings_of_a_narrow_float_are_one_type(ctx, keeper, name):
    array = np.array(VALUES).astype(getattr(ml_dtypes, name))
    keeper.put("array", array)
    keeper.put("record", array.view(NARROW_FLOATS[name]))
    keeper.put("buffer", ctx.upload(array))
    with keeper.create("created", array.shape, name) as draft:
        draft.write(VALUES)
    assert len({entry["dtype"] for entry in entries(keeper)}) == 1
    for kept in map(keeper.get, keeper.names()):
        assert kept.download(np.empty_like(array)).tolist() == VALUES
        with pickle.loads(pickle.dumps(kept[1])) as row:
            assert row.download().view(array.dtype).tolist() == VALUES[1]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_host_tensor_is_kept_with_its_values(keeper, torch, name):
    parameter = torch.nn.Parameter(torch.tensor(VALUES).to(getattr(torch, name)))
    keeper.put("transposed", parameter.T)
    back = torch.from_dlpack(keeper.get("transposed")).cpu()
    assert (back.dtype, back.float().T.tolist()) == (parameter.dtype, VALUES)


def test_a_tensor_arrives_with_its_meaning_or_is_refused(keeper, torch):
    keeper.put("negated", torch.tensor([1 + 2j]).conj().imag)
    assert keeper.get("negated").download().tolist() == [-2]
    with pytest.warns(UserWarning, match="prototype"):
        masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    with refused(rawcuda.ArgumentError, "would lose a masked array's mask"):
        keeper.put("masked", masked)
    with refused(rawcuda.ArgumentError, "put cannot read"):
        keeper.put("sparse", torch.eye(2).to_sparse())
    assert keeper.names() == ["negated"]


def test_the_release_has_the_same_spelling(keeper):
    keeper.put("new", np.array([1.5, -2], ml_dtypes.bfloat16))
    printed = in_release("""
        import pickle
        new = keeper.get("new")
        keeper.put("old", new.download()[::-1])
        print(new.download().dtype.names, pickle.dumps(keeper.get("old")[:1]).hex())
    """)
    names, reference = printed.split()
    assert names == "('bfloat16',)"
    assert keeper.get("old").download().view(ml_dtypes.bfloat16).tolist() == [-2, 1.5]
    with pickle.loads(bytes.fromhex(reference)) as view:
        assert view.download().view(ml_dtypes.bfloat16).tolist() == [-2]
