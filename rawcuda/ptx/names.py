"""Finds a symbol by the name that it has in the source code."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

from rawcuda.errors import SymbolError

_Symbol = TypeVar("_Symbol")
_MAX_LISTED = 8
_WHY_ABSENT = {
    "global": ". A compiler may drop a variable that is static, const or unused",
    "kernel": ". A template is compiled only for the instances that the source asks for",
}


class SourceName(NamedTuple):
    """A symbol's name in the source, such as `sim::step<float>`, and its parameter types if known."""

    short: str
    parameters: tuple[str, ...] | None

    @property
    def full(self) -> str:
        return self.short if self.parameters is None else f"{self.short}({', '.join(self.parameters)})"


@lru_cache(maxsize=4096)
def source_name(symbol: str) -> SourceName:
    """Demangle a symbol, and drop the prefixes that the compiler adds to keep `static` names apart."""
    if prefix := re.match(r"__nv_static_(\d{1,4})_", symbol):
        symbol = symbol[prefix.end() + int(prefix[1]) + 1 :] or symbol
    if not symbol.startswith("_Z"):
        return SourceName(symbol, None)
    import demangle

    try:
        parts = demangle.signature(symbol, language="itanium")
    except demangle.DemanglingError:
        return SourceName(symbol, None)
    name = re.sub(r"_INTERNAL_\w+::|\(anonymous namespace\)::", "", parts.qualified_name)
    if parts.parameters is None:
        return SourceName(name, None)
    # The demangler gives all the types of a parameter pack as one item.
    return SourceName(
        name, tuple(each for item in parts.parameters if item for each in split_parameters(item) or [item])
    )


def split_parameters(text: str) -> list[str] | None:
    """Split a C++ parameter list at its outermost commas. Return None if its brackets do not balance."""
    pieces, depth, start = [], 0, 0
    for mark in re.finditer(r"[<(\[\])>,]|$", text):
        depth += (mark[0] in ("<", "(", "[")) - (mark[0] in (">", ")", "]"))
        if mark[0] in (",", "") and not depth:
            pieces.append(text[start : mark.start()].strip())
            start = mark.end()
    return None if depth else pieces


class SymbolTable(Mapping[str, _Symbol]):
    """A mapping that finds a symbol by its mangled name, or by any unambiguous part of its source name.

    Iterating over it gives source names.
    """

    def __init__(
        self,
        noun: str,
        owner: str,
        symbols: Mapping[str, _Symbol],
        name_of: Callable[[str], SourceName] = source_name,
    ) -> None:
        self.noun = noun
        self.owner = owner
        self.by_symbol = symbols
        self._name_of = name_of

    def __getitem__(self, name: str) -> _Symbol:
        return self.by_symbol[self.symbol_for(name)]

    def __contains__(self, name: object) -> bool:
        return len(self.matches(name)) == 1

    def __iter__(self) -> Iterator[str]:
        return map(self._key, self.by_symbol)

    def __len__(self) -> int:
        return len(self.by_symbol)

    def __repr__(self) -> str:
        return f"<{self.noun}s of {self.owner}: {_listed(list(self)) or 'none'}>"

    def matches(self, name: object) -> list[str]:
        """Return the symbols that a name may mean."""
        if not isinstance(name, str):
            return []
        if name in self.by_symbol:
            return [name]
        whole, partial = self._spellings
        return whole.get(_squeezed(name)) or partial.get(_squeezed(name), [])

    def symbol_for(self, name: str) -> str:
        """Return the one symbol that a name means. Raises SymbolError if there is none, or more than one."""
        match self.matches(name):
            case [symbol]:
                return symbol
            case []:
                raise SymbolError(f"no {self.noun} {name!r} in {self.owner}; {self._suggestion(str(name))}")
            case several:
                candidates = _listed([self._key(symbol) for symbol in several])
                raise SymbolError(f"{name!r} is ambiguous in {self.owner}; it may mean {candidates}")

    def _key(self, symbol: str) -> str:
        name = self._name_of(symbol)
        return next(key for key in (name.short, name.full, symbol) if self.matches(key) == [symbol])

    @cached_property
    def _spellings(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Two indexes of the symbols: by whole name, and without outer scopes or template arguments."""
        whole, partial = defaultdict(list), defaultdict(list)
        for symbol in self.by_symbol:
            name = self._name_of(symbol)
            short, full = _squeezed(name.short), _squeezed(name.full)
            for spelling in {short, full}:
                whole[spelling].append(symbol)
            for spelling in {*_tails(short), *_tails(full), *_tails(_without_templates(short))}:
                partial[spelling].append(symbol)
        return dict(whole), dict(partial)

    def _suggestion(self, name: str) -> str:
        import difflib

        near = difflib.get_close_matches(_squeezed(name), self._spellings[1], cutoff=0.7)
        symbols = dict.fromkeys(symbol for spelling in near for symbol in self._spellings[1][spelling])
        if symbols:
            return f"did you mean {_listed([self._key(symbol) for symbol in symbols], ' or ')}?"
        present = f"it has {_listed(list(self))}" if self.by_symbol else f"it has no {self.noun}s"
        return present + _WHY_ABSENT.get(self.noun, "")


def _squeezed(name: str) -> str:
    return "".join(name.split())


def _without_templates(name: str) -> str:
    while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
        name = shorter
    return name


def _tails(name: str) -> Iterator[str]:
    """Yield a name with ever fewer outer scopes: `a::b::f`, `b::f` and `f`."""
    yield name
    depth = 0
    for mark in re.finditer(r"::|[<>()]", name):
        depth += (mark[0] in "<(") - (mark[0] in ">)")
        if mark[0] == "::" and not depth:
            yield name[mark.end() :]


def _listed(names: list[str], separator: str = ", ") -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return separator.join(map(repr, names[:_MAX_LISTED])) + more
