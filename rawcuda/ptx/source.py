"""Normalises the text of a PTX module, so that the parser and the driver can both read it.

It deals with line endings, byte order marks, comments and cuobjdump's banners. Every line keeps its number.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable
from functools import cached_property

from rawcuda.errors import ImageError
from rawcuda.ptx.fatbin import FATBIN_MAGIC

INTEGER = r"(?:0[xX][0-9a-fA-F]{1,16}+|0[bB][01]{1,64}+|0[0-7]{0,22}+|[1-9][0-9]{0,19}+)U?"
UP_TO_A_SEMICOLON = r'(?>(?:[^;"]++|"[^"\n]*+")*)'
MAX_IMAGE_BYTES = 1 << 30
ELF_MAGIC = b"\x7fELF"
BINARY_MAGIC = ELF_MAGIC, FATBIN_MAGIC  # A cubin is an ELF file.

# An unclosed comment runs to the end of the text. Otherwise a file full of `/*` would take quadratic time.
_STRING_OR_COMMENT = re.compile(r'"[^"\n]*+"|//[^\n]*+|/\*(?>(?:[^*]++|\*(?!/))*)(?:\*/)?')
_VERSION = re.compile(r"\.version[ \t]+\d+\.\d+")
_UP_TO_A_BRACE = re.compile(r'(?>(?:[^{}"]++|"[^"\n]*+"?|\{[^{}"]*+\})*)')


class Source:
    """The text of one PTX module.

    `code` is `text` with spaces in place of its comments, so a position means the same in both. The
    constructor raises ImageError if the data is not PTX, or holds more than one module.
    """

    def __init__(self, data: str | bytes, name: str) -> None:
        self.name = name
        check_size(name, len(data))
        text = data if isinstance(data, str) else data.decode("utf-8-sig", "replace")
        text = text.rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
        code = _STRING_OR_COMMENT.sub(_blank_comment, text)
        version = _VERSION.search(code)
        if version is None:
            raise ImageError(f"{name} is not PTX, a cubin or a fatbin: {_why_not_ptx(text)}")

        # cuobjdump prints a banner above each image, so the module runs from `.version` to the next banner.
        start = version.start()
        end = banner if (banner := code.find("\nFatbin ", start)) >= 0 else len(code)
        lead = "\n" * text.count("\n", 0, start)
        self.text, self.code = lead + text[start:end], lead + code[start:end]
        if second := _VERSION.search(code, end):
            line = code.count("\n", 0, second.start()) + 1
            raise ImageError(f"{name}, line {line}: a second module begins here; keep one to a file")

    def for_driver(self) -> bytes:
        """Return the text as bytes that the driver accepts.

        The driver takes only ASCII, even in comments and `.file` paths, and it stops at a zero byte.
        """
        if self.text.isascii() and "\0" not in self.text:
            return self.text.encode()
        return re.sub(r"[^\S\n]", " ", self.text).replace("\0", "?").encode("ascii", "replace")

    def edited(self, edits: Iterable[tuple[int, int, str]]) -> str:
        """Return `code` with each `(start, end, text)` edit applied, and with every line number unchanged.

        A replacement must not contain a newline. Edits at the same position keep their order.
        """
        pieces: list[str] = []
        position = 0
        for start, end, text in sorted(edits, key=lambda edit: edit[0]):
            pieces += self.code[position:start], text, "\n" * self.code.count("\n", start, end)
            position = end
        return "".join(pieces) + self.code[position:]

    def line_at(self, position: int) -> int:
        return bisect.bisect(self._line_starts, position)

    def line_text(self, line: int) -> str:
        """Return the start of a line with its white space collapsed, for quoting in a message."""
        if not 1 <= line <= len(self._line_starts):
            return ""
        start = self._line_starts[line - 1]
        return " ".join(self.text[start : start + 200].partition("\n")[0].split())

    def error(self, position: int, problem: str) -> ImageError:
        line = self.line_at(position)
        return ImageError(f"{self.name}, line {line}: {problem}\n    {self.line_text(line)}".rstrip())

    def skip_braces(self, opening: int) -> int:
        """Return the position after the brace that closes the one at `opening`."""
        code, position, depth = self.code, opening + 1, 1
        while depth:
            position = match_end(_UP_TO_A_BRACE, code, position)
            if position == len(code):
                raise self.error(opening, "this brace is never closed; was the file cut short?")
            depth += 1 if code[position] == "{" else -1
            position += 1
        return position

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(newline.end() for newline in re.finditer("\n", self.text))]


def check_size(name: str, nbytes: int) -> None:
    """Raise ImageError if an image is too large to load."""
    if nbytes > MAX_IMAGE_BYTES:
        raise ImageError(f"{name} has more than {MAX_IMAGE_BYTES:,} bytes, the limit for a module")


def parse_integer(literal: str) -> int:
    """Return the value of an integer literal. As in C, a leading zero means octal."""
    digits = literal.removesuffix("U")
    return int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)


def match_end(pattern: re.Pattern[str], text: str, position: int) -> int:
    """Return the end of the match at `position`, or `position` itself if the pattern does not match there."""
    match = pattern.match(text, position)
    return match.end() if match else position


def _blank_comment(match: re.Match[str]) -> str:
    found = match[0]
    if found[0] == '"':
        return found
    if found[1] == "/":
        return " " * len(found)
    return "\n".join(" " * len(line) for line in found.split("\n"))


def _why_not_ptx(text: str) -> str:
    if not text.strip():
        return "it is empty"
    if ".version" in text.replace("\0", "") and "\0" in text:
        return "it looks like PTX saved as UTF-16; save it as UTF-8"
    if re.search(r"__global__|__device__|#include", text):
        return "it looks like CUDA C++; compile it first, with `nvcc -ptx`"
    return "it has no .version directive"
