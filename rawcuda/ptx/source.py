"""PTX text as people really have it, made fit to read and to load. Line numbers never change."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from rawcuda.errors import ImageError

if TYPE_CHECKING:
    from rawcuda.ptx.syntax import Instruction

INTEGER = r"(?:0[xX][0-9a-fA-F]{1,16}+|0[bB][01]{1,64}+|0[0-7]{0,22}+|[1-9][0-9]{0,19}+)U?"
MOST_IMAGE_BYTES = 1 << 30
ELF_MAGIC = b"\x7fELF"
BINARY_MAGIC = ELF_MAGIC, b"\x50\xed\x55\xba"  # a cubin's, and a fatbin's

# An unclosed comment runs to the end, so that a file full of openers is still read in one pass.
_STRING_OR_COMMENT = re.compile(r'"[^"\n]*+"|//[^\n]*+|/\*(?>(?:[^*]++|\*(?!/))*)(?:\*/)?')
_VERSION = re.compile(r"\.version[ \t]+\d+\.\d+")
_UP_TO_A_BRACE = re.compile(r'(?>(?:[^{}"]++|"[^"\n]*+"?|\{[^{}"]*+\})*)')


class Source:
    """One module's text. `code` is `text` with its comments blanked, so a position fits both."""

    def __init__(self, data: str | bytes, name: str) -> None:
        self.name = name
        check_size(name, len(data))
        text = data if isinstance(data, str) else data.decode("utf-8-sig", "replace")
        text = text.rstrip("\0\x1a").replace("\r\n", "\n").replace("\r", "\n")
        code = _STRING_OR_COMMENT.sub(_blank_comment, text)
        version = _VERSION.search(code)
        if version is None:
            raise ImageError(f"{name} is not PTX, a cubin or a fatbin: {_what_instead(text)}")

        # cuobjdump prints a banner above each module.
        start = version.start()
        end = banner if (banner := code.find("\nFatbin ", start)) >= 0 else len(code)
        lead = "\n" * text.count("\n", 0, start)
        self.text, self.code = lead + text[start:end], lead + code[start:end]
        if second := _VERSION.search(code, end):
            line = code.count("\n", 0, second.start()) + 1
            raise ImageError(f"{name}, line {line}: a second module begins here; keep one to a file")

    def for_driver(self) -> bytes:
        """The driver takes only ASCII, even in comments and `.file` paths, and stops at a zero byte."""
        if self.text.isascii() and "\0" not in self.text:
            return self.text.encode()
        return re.sub(r"[^\S\n]", " ", self.text).replace("\0", "?").encode("ascii", "replace")

    def edited(self, edits: Iterable[tuple[int, int, str]]) -> str:
        """The code with some spans replaced, each by one line. Edits at one place keep their order."""
        pieces: list[str] = []
        position = 0
        for start, end, text in sorted(edits, key=lambda edit: edit[0]):
            pieces += self.code[position:start], text, "\n" * self.code.count("\n", start, end)
            position = end
        return "".join(pieces) + self.code[position:]

    def line_at(self, position: int) -> int:
        return bisect.bisect(self._line_starts, position)

    def line_text(self, line: int) -> str:
        if not 1 <= line <= len(self._line_starts):
            return ""
        start = self._line_starts[line - 1]
        return " ".join(self.text[start : start + 200].partition("\n")[0].split())

    def place_of(self, instruction: Instruction, files: Mapping[int, str]) -> str:
        """`PTX line 52 (vector.cu:10): st.global.f32 [%rd7], %f4`"""
        location = instruction.location
        origin = f" ({files.get(location.file, '?')}:{location.line})" if location and location.line else ""
        return f"PTX line {instruction.line}{origin}: {self.line_text(instruction.line).rstrip(';')}"

    def error(self, position: int, problem: str) -> ImageError:
        line = self.line_at(position)
        return ImageError(f"{self.name}, line {line}: {problem}\n    {self.line_text(line)}".rstrip())

    def skip_braces(self, opening: int) -> int:
        """The position after the brace that closes the one at `opening`."""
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
    if nbytes > MOST_IMAGE_BYTES:
        raise ImageError(f"{name} has more than {MOST_IMAGE_BYTES:,} bytes, the limit for a module")


def integer(literal: str) -> int:
    """PTX spells them as C does, so a leading zero means octal."""
    digits = literal.removesuffix("U")
    return int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)


def match_end(pattern: re.Pattern[str], text: str, position: int) -> int:
    """Where a match at `position` ends, or `position` if there is none."""
    match = pattern.match(text, position)
    return match.end() if match else position


def _blank_comment(match: re.Match[str]) -> str:
    found = match[0]
    if found[0] == '"':
        return found
    if found[1] == "/":
        return " " * len(found)
    return "\n".join(" " * len(line) for line in found.split("\n"))


def _what_instead(text: str) -> str:
    if not text.strip():
        return "it is empty"
    if ".version" in text.replace("\0", "") and "\0" in text:
        return "it looks like PTX saved as UTF-16; save it as UTF-8"
    if re.search(r"__global__|__device__|#include", text):
        return "it looks like CUDA C++; compile it first, with `nvcc -ptx`"
    return "it has no .version directive"
