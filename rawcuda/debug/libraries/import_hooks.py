"""Calls a function as soon as the program has imported a module.

wrapt has such hooks too, but it goes by the module's `__name__`, which cuda.core changes as it loads.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` with a module once it has been imported, which may be now."""
    if module := sys.modules.get(name):
        hook(module)
    else:
        sys.meta_path.insert(0, _Finder(name, hook))


class _Finder:
    """Finds one module through the other finders, and gives it a `_Loader`."""

    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._name, self._hook = name, hook

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, specs), None)) and spec.loader:
            spec.loader = _Loader(spec, self._hook)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's own loader until the module runs, and then calls the hook."""

    def __init__(self, spec: ModuleSpec, hook: Callable[[ModuleType], None]) -> None:
        assert spec.loader
        self._loader: Loader = spec.loader
        self._spec, self._hook = spec, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)
