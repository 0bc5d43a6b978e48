"""The element types that a device can hold, including the floats that NumPy lacks.

bfloat16 and the 8-bit floats have two spellings, which count as one type everywhere. One is the dtype from
`ml_dtypes`. The other is a record whose only field has the type's name and holds its bits.
"""

from __future__ import annotations

import warnings
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rawcuda.core.adapters.pytorch import dtype_name as torch_dtype_name
from rawcuda.errors import ArgumentError, LayoutWarning
from rawcuda.user_code import stack_level_of_user

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
DType: TypeAlias = "np.dtype[Any]"

# These are the record spellings, by name.
NARROW_FLOATS: dict[str, DType] = {
    name: np.dtype([(name, "u2" if name == "bfloat16" else "u1")], align=True)
    for name in (
        *("bfloat16", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
        *(
            "float8_e5m2",
            "float8_e5m2fnuz",
            "float8_e8m0fnu",
            "float6_e2m3fn",
            "float6_e3m2fn",
            "float4_e2m1fn",
        ),
    )
}

# These PTX types say more than a size. The sign of an integer cannot be trusted: nvcc declares `int` as .u32.
PTX_NUMBERS: dict[str, DType] = {
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}


class DeclaresDType:
    """A base for classes that can be given wherever a dtype is expected."""

    @classmethod
    def _as_dtype(cls) -> DType:
        raise NotImplementedError


def device_dtype(dtype: DTypeLike) -> DType:
    """Return the dtype that a user asked for, in native byte order.

    Raises ArgumentError if it is not a dtype, or is one that a device cannot hold.
    """
    if dtype is None:
        raise ArgumentError("a dtype is needed, such as np.float32")
    if isinstance(dtype, type) and issubclass(dtype, DeclaresDType):
        dtype = dtype._as_dtype()
    elif type(dtype).__module__ == "torch":
        dtype = dtype_named(torch_dtype_name(dtype))
    elif isinstance(dtype, str) and dtype in NARROW_FLOATS:
        dtype = ml_dtype(dtype)
    try:
        found = np.dtype(dtype)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ArgumentError(f"{dtype!r} is not a dtype: {error}") from None
    if found.hasobject or not found.itemsize:
        raise ArgumentError(f"dtype {found} has no bytes of its own, so it cannot go to a device")
    return found if is_native(found) else found.newbyteorder("=")


def warn_if_byte_order_is_lost(asked: DTypeLike, stored: DType) -> None:
    """Warn if bytes that are already on a device are to be read as a dtype of the other byte order.

    `stored` is their present dtype. If that is the native form of `asked`, they were swapped on their way in.
    """
    # Types, PyTorch's dtypes and the names of narrow floats cannot state a byte order.
    is_narrow = isinstance(asked, str) and asked in NARROW_FLOATS
    has_order = isinstance(asked, np.dtype | str | list | tuple | dict) and not is_narrow
    if has_order and not is_native(np.dtype(asked)) and (native := device_dtype(asked)) != stored:
        warnings.warn(
            f"a device has only the native byte order, so these bytes are read as {native}, not as "
            f"{np.dtype(asked)}. View the data as that dtype on the host, and upload the result",
            LayoutWarning,
            stacklevel=stack_level_of_user(),
        )


def is_native(dtype: DType) -> bool:
    """Return whether all of a dtype is in native byte order. NumPy's `isnative` overlooks array fields."""
    base = dtype.base
    return all(is_native(base[name]) for name in base.names) if base.names else base.isnative


def dtype_named(name: str) -> DType:
    """Return the dtype that another library means by a name, with a narrow float in its record spelling."""
    if name in NARROW_FLOATS:
        return NARROW_FLOATS[name]
    if name not in np.sctypeDict or np.dtype(name).isbuiltin != 1:
        raise ArgumentError(f"rawcuda has no dtype for {name}; view the array as integers")
    return np.dtype(name)


def ml_dtype(name: str) -> DType:
    """Return the dtype that `ml_dtypes` has for a narrow float. That package is imported on first use."""
    import ml_dtypes

    found: DType = np.dtype(getattr(ml_dtypes, name))
    return found


@lru_cache(maxsize=256)
def narrow_float_name(dtype: DType) -> str | None:
    """Return the name of the narrow float that `dtype` is, in either spelling, or None if it is not one."""
    if dtype.names is None:
        return dtype.name if dtype.name in NARROW_FLOATS else None
    name = dtype.names[0] if dtype.names else ""
    return name if name in NARROW_FLOATS and dtype == NARROW_FLOATS[name] else None


def canonical(dtype: DType) -> DType:
    """Return `dtype` with every narrow float in it spelled as a record."""
    if name := narrow_float_name(dtype):
        return NARROW_FLOATS[name]
    if dtype.subdtype:
        return np.dtype((canonical(dtype.base), dtype.shape))
    if dtype.names and dtype.fields:
        formats = [canonical(dtype[name]) for name in dtype.names]
        if formats != [dtype[name] for name in dtype.names]:
            offsets = [dtype.fields[name][1] for name in dtype.names]
            return np.dtype(
                {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}
            )
    return dtype


def is_same_type(first: DType, second: DType) -> bool:
    """Return whether two dtypes are equal, apart from how they spell narrow floats."""
    return first == second or canonical(first) == canonical(second)


def is_floating(dtype: DType) -> bool:
    """Return whether the elements are real or complex floating-point numbers of any width."""
    return (
        dtype.kind in "fc"
        or bool(narrow_float_name(dtype))
        or "float" in dtype.name
        or "complex" in dtype.name
    )


def alignment_of(dtype: DType) -> int:
    """Return the alignment that the elements need. A narrow float needs the same in either spelling."""
    return dtype.itemsize if narrow_float_name(dtype) else dtype.alignment


@lru_cache(maxsize=256)  # NumPy takes microseconds to name a dtype.
def dtype_name(dtype: DType) -> str:
    """Return a short name for messages, such as "float32", "bfloat16" or "struct(x, y)"."""
    return narrow_float_name(dtype) or (f"struct({', '.join(dtype.names)})" if dtype.names else str(dtype))


def dtype_to_text(dtype: DType) -> str:
    """Describe a dtype as a .npy header does: `<f4`, or the text of a list for a record.

    Raises ArgumentError for a dtype that this text cannot describe exactly.
    """
    try:
        described = np.lib.format.dtype_to_descr(np.lib.format.drop_metadata(canonical(dtype)))
        text = described if isinstance(described, str) else ascii(described)
        if is_same_type(dtype_from_text(text), dtype):
            return text
    except ValueError:  # NumPy cannot describe fields that overlap or are out of order.
        pass
    raise ArgumentError(f"dtype {dtype} cannot be described to another process; use a view as plain numbers")


def dtype_from_text(text: str) -> DType:
    """Read what `dtype_to_text` wrote, or the name of a dtype."""
    import ast

    if text in NARROW_FLOATS:
        return NARROW_FLOATS[text]
    described: Any = ast.literal_eval(text) if text.startswith("[") else text
    dtype = device_dtype(np.lib.format.descr_to_dtype(described))
    return NARROW_FLOATS.get(narrow_float_name(dtype) or "", dtype)
