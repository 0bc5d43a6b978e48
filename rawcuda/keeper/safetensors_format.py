"""Reads and writes the header of a safetensors file.

The file starts with the header's length, as 8 little-endian bytes. The header is a JSON object that gives
each tensor's dtype, shape and range of bytes. The tensors follow, in C order and with no gaps between them.

The safetensors library is not used, because it does not tell where in the file a tensor lies.
"""

from __future__ import annotations

import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from rawcuda.core.types.dtypes import canonical, dtype_name, dtype_named
from rawcuda.core.types.layout import MAX_AXES, Layout
from rawcuda.errors import ArgumentError
from rawcuda.text import counted

MAX_HEADER_BYTES = 100_000_000  # The format sets this limit.

_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPES = {
    code: dtype_named(name)
    for code, name in {
        "BOOL": "bool",
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "C64": "complex64",
        "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
    }.items()
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
# Elements of these types share bytes, so no NumPy dtype describes them.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

PICKLE_ADVICE = (
    "a pickle checkpoint, which can run code when it is read. Convert it with "
    "safetensors.torch.save_file(torch.load(PATH, weights_only=True), 'model.safetensors')"
)
# These are the first bytes of what people mistake for a safetensors file.
_OTHER_FORMATS = {
    b"PK\x03\x04": f"it is a zip archive, so unless it comes from np.savez, it is {PICKLE_ADVICE}",
    **{bytes([0x80, protocol]): f"it is {PICKLE_ADVICE}" for protocol in (2, 3, 4, 5)},
    b"version ": "it is a Git LFS pointer to one; fetch the data with `git lfs pull`",
    b"\x93NUMPY": "it is a .npy file; give its array to keeper.put",
    b"GGUF": "it is a GGUF file",
}


class FormatError(ArgumentError):
    """A fault in a file. The message lacks its subject, as in "it is cut short"."""


class Tensor(NamedTuple):
    """A tensor as a header describes it. `code` is the format's name for its dtype, such as "BF16"."""

    name: str
    code: str
    shape: list[int]
    file_offset: int = 0

    @property
    def bits(self) -> int:
        """The size of one element."""
        return _PACKED_BITS.get(self.code) or 8 * _DTYPES[self.code].itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.bits // 8

    @property
    def is_packed(self) -> bool:
        return self.code in _PACKED_BITS

    @property
    def layout(self) -> Layout:
        """How it lies in memory. A packed tensor is bytes, in rows if each row is a whole number of them."""
        if not self.is_packed:
            return Layout.packed(self.shape, _DTYPES[self.code])
        row_bytes, rest = divmod(self.shape[-1] * self.bits, 8)
        return Layout.packed(self.nbytes if rest else [*self.shape[:-1], row_bytes], "uint8")


class Header(NamedTuple):
    """A file's tensors, in the order of their data, and its metadata."""

    tensors: list[Tensor]
    metadata: dict[str, str]


def read_header(descriptor: int) -> Header:
    """Read a file's header and check it against the file's size. Raise FormatError for any fault."""
    file_bytes, start = os.fstat(descriptor).st_size, os.pread(descriptor, _LENGTH_BYTES, 0)
    length = int.from_bytes(start, "little")
    if len(start) < _LENGTH_BYTES or length > min(MAX_HEADER_BYTES, file_bytes - _LENGTH_BYTES):
        raise FormatError(_explain_bad_length(start, length, file_bytes))
    try:
        fields = parse_object(os.pread(descriptor, length, _LENGTH_BYTES))
    except FormatError as error:
        raise FormatError(f"its header is damaged: {error}") from None
    metadata = fields.pop(_METADATA, None)
    if metadata is None:
        metadata = {}
    if type(metadata) is not dict or not all(type(value) is str for value in metadata.values()):
        raise FormatError(f"its {_METADATA} must map strings to strings, but is {metadata!r:.80}")
    data_start = _LENGTH_BYTES + length
    tensors = [_read_tensor(name, description, data_start) for name, description in fields.items()]
    tensors.sort(key=lambda tensor: (tensor.file_offset, tensor.nbytes))
    _check_coverage(tensors, data_start, file_bytes)
    return Header(tensors, metadata)


def tensor_for(name: str, layout: Layout) -> Tensor:
    """Describe an array as a tensor. Raise ArgumentError if the format has no such dtype."""
    if (code := _CODES.get(canonical(layout.dtype))) is None:
        raise ArgumentError(f"safetensors has no dtype for {name!r}, which is {dtype_name(layout.dtype)}")
    return Tensor(name, code, list(layout.shape))


def write_header(tensors: Iterable[Tensor], metadata: dict[str, str]) -> tuple[bytes, list[Tensor]]:
    """Return the bytes that a file of these tensors starts with, and the tensors with their offsets in it.

    Wider types come first, so that every tensor is aligned for a reader that maps the file.
    """
    fields: dict[str, object] = {_METADATA: metadata} if metadata else {}
    placed, end = [], 0
    for tensor in sorted(tensors, key=lambda tensor: -tensor.bits):
        if tensor.name == _METADATA:
            raise ArgumentError(f"safetensors reserves the name {_METADATA!r}, so no tensor can have it")
        placed.append(tensor._replace(file_offset=end))
        offsets = [end, end := end + tensor.nbytes]
        fields[tensor.name] = {"dtype": tensor.code, "shape": tensor.shape, "data_offsets": offsets}
    try:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise ArgumentError(f"names in safetensors are UTF-8, which cannot encode {character!r}") from None
    text += b" " * (-len(text) % _LENGTH_BYTES)
    start = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return start, [tensor._replace(file_offset=len(start) + tensor.file_offset) for tensor in placed]


def parse_object(data: bytes) -> dict[str, Any]:
    """Parse a JSON object in which no key is repeated. Raise FormatError for anything else."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise FormatError(f"it has the key {key!r:.200} twice")
        return found

    try:
        content = json.loads(data, object_pairs_hook=unique)
    except FormatError:
        raise
    except (ValueError, RecursionError) as error:
        raise FormatError(f"it is not JSON ({error!s:.120})") from None
    if not isinstance(content, dict):
        raise FormatError("it is not a JSON object")
    return content


def _explain_bad_length(start: bytes, length: int, file_bytes: int) -> str:
    for magic, explanation in _OTHER_FORMATS.items():
        # A real header's length can begin like a pickle, but it is small.
        if start.startswith(magic) and length > MAX_HEADER_BYTES:
            return explanation
    if len(start) < _LENGTH_BYTES:
        return f"it is cut short, with only {counted(file_bytes, 'byte')}" if start else "it is empty"
    if length > MAX_HEADER_BYTES:
        return f"its header is too large: it claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
    return f"it is cut short: its header needs {length:,} bytes, and the whole file has {file_bytes:,}"


def _read_tensor(name: str, description: Any, data_start: int) -> Tensor:
    def counts(key: str, allowed_lengths: range) -> list[int]:
        value = description.get(key)
        is_list = type(value) is list and len(value) in allowed_lengths
        if not (is_list and all(type(number) is int and 0 <= number < 2**63 for number in value)):
            raise FormatError(f"tensor {name!r:.200} has the invalid {key} {value!r:.80}")
        return list(value)

    if type(description) is not dict:
        raise FormatError(f"tensor {name!r:.200} must be described by a JSON object, got {description!r:.80}")
    code = description.get("dtype")
    if type(code) is not str or not (code in _DTYPES or code in _PACKED_BITS):
        raise FormatError(f"tensor {name!r:.200} has the unknown dtype {code!r:.80}")
    start, stop = counts("data_offsets", range(2, 3))
    tensor = Tensor(name, code, counts("shape", range(MAX_AXES + 1)), data_start + start)
    if math.prod(tensor.shape) * tensor.bits != 8 * (stop - start):
        raise FormatError(
            f"tensor {name!r:.200} has the data_offsets {[start, stop]}, which do not match its dtype {code} "
            f"and shape {tensor.shape!r:.80}"
        )
    return tensor


def _check_coverage(tensors: list[Tensor], data_start: int, file_bytes: int) -> None:
    """Raise FormatError unless each byte after the header belongs to exactly one tensor."""
    for tensor in tensors:
        if (stop := tensor.file_offset + tensor.nbytes) > file_bytes:
            raise FormatError(
                f"it is cut short, or its offsets are out of range: tensor {tensor.name!r:.200} ends at byte "
                f"{stop:,}, and the file has {file_bytes:,}"
            )
    end, previous = data_start, ""
    for tensor in tensors:
        if tensor.file_offset < end:
            raise FormatError(f"the data of tensors {previous!r:.200} and {tensor.name!r:.200} overlap")
        if gap := tensor.file_offset - end:
            raise FormatError(f"it has a gap of {counted(gap, 'byte')} before tensor {tensor.name!r:.200}")
        end, previous = end + tensor.nbytes, tensor.name
    if end < file_bytes:
        raise FormatError(f"it has {counted(file_bytes - end, 'byte')} after its last tensor")
