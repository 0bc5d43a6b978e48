"""Lists the public names with their signatures and docstrings, for the reference page and the surface test.

The imported objects are used only to find their source. Everything else is read from that source, whose text
does not vary with the version of Python or NumPy, and which also shows the attributes that `__init__` sets.
"""

from __future__ import annotations

import ast
import copy
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

MODULES = ["rawcuda", "rawcuda.trees", "rawcuda.ptx", "rawcuda.debug", "rawcuda.cpu", "rawcuda.raw"]

# Users call these classes. The others come from methods, and their constructors are private.
_CONSTRUCTED = {"Context", "CpuDriver", "Debugger", "Device", "Keeper", "Struct", "alignas"}
# These special methods are left out, because they give a user no operation to call.
_UNLISTED_METHODS = re.compile(
    "__(array|bool|class_getitem|copy|deepcopy|del|exit|init|init_subclass|new|reduce|repr|setattr|slots|str)__"
)


@dataclass
class Entry:
    """A public class, function, method or attribute.

    `parameters` is None for something that users do not call. `type` is the type of an attribute, or of a
    function's result. Only a named tuple has `fields`.
    """

    name: str
    doc: str = ""
    parameters: ast.arguments | None = None
    type: str = ""
    bases: list[str] = field(default_factory=list)
    members: list[Entry] = field(default_factory=list)
    fields: tuple[str, ...] = ()

    def parameter_list(self, *, annotated: bool) -> list[str]:
        """Return the parameters as they are written in a signature, including any `/` and `*`."""
        if self.parameters is None:
            return []
        given = self.parameters

        def spell(parameter: ast.arg, default: ast.expr | None = None, stars: str = "") -> str:
            hint = f": {ast.unparse(parameter.annotation)}" if annotated and parameter.annotation else ""
            value = f"{' = ' if hint else '='}{ast.unparse(default)}" if default else ""
            return f"{stars}{parameter.arg}{hint}{value}"

        positional = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(positional) - len(given.defaults)) + [*given.defaults]
        words = list(map(spell, positional, defaults))
        if given.posonlyargs:
            words.insert(len(given.posonlyargs), "/")
        if given.vararg or given.kwonlyargs:
            words.append(spell(given.vararg, stars="*") if given.vararg else "*")
        words += map(spell, given.kwonlyargs, given.kw_defaults)
        return [*words, spell(given.kwarg, stars="**")] if given.kwarg else words


def walk() -> Iterator[tuple[ModuleType, list[Entry]]]:
    """Yield each public module with its entries."""
    for name in MODULES:
        module = importlib.import_module(name)
        exports = _exports(module).items()
        yield module, [_alias(module, name) or _entry(name, value) for name, value in exports]


def docstring(module: ModuleType) -> str:
    return ast.get_docstring(_tree(module.__name__)) or ""


@cache
def _exports(module: ModuleType) -> dict[str, Any]:
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    if module.__name__ == "rawcuda.raw":
        return {name: value for name, value in values.items() if _is_hand_written(value)}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def _is_hand_written(value: object) -> bool:
    home = getattr(value, "__module__", "")
    return home.startswith("rawcuda.") and not home.startswith("rawcuda.raw.generated.")


def _is_exported(cls: type) -> bool:
    return any(cls in _exports(importlib.import_module(name)).values() for name in MODULES)


def _is_public(name: str) -> bool:
    return not name.startswith("_") or (name.endswith("__") and not _UNLISTED_METHODS.fullmatch(name))


@cache
def _tree(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[module]))


def _definition(value: Any) -> ast.ClassDef | ast.FunctionDef:
    nodes = (n for n in ast.walk(_tree(value.__module__)) if isinstance(n, ast.ClassDef | ast.FunctionDef))
    return next(node for node in nodes if node.name == value.__name__)


def _alias(module: ModuleType, name: str) -> Entry | None:
    """Return the entry of a type alias that a module imports, or None if the name is something else."""
    for node in ast.walk(_tree(module.__name__)):
        if isinstance(node, ast.ImportFrom) and node.module and any(n.name == name for n in node.names):
            for line in _tree(node.module).body:
                if isinstance(line, ast.AnnAssign) and line.value and ast.unparse(line.target) == name:
                    return Entry(name, f"This is the type alias `{ast.unparse(line.value)}`.")
    return None


def _entry(name: str, value: Any) -> Entry:
    node = _definition(value)
    if isinstance(node, ast.FunctionDef):
        return _function(node, value.__module__, is_method=False)

    # The members of an exported base class are listed under that class, and those of a private one here.
    lineage = [cls for cls in value.__mro__ if _is_hand_written(cls)]
    listed = {cls for base in lineage[1:] if _is_exported(base) for cls in base.__mro__}
    members: dict[str, Entry] = {}
    for cls in (cls for cls in lineage if cls not in listed):
        for member in _members(cls):
            members.setdefault(member.name, member)

    entry = Entry(name, ast.get_docstring(node) or "")
    entry.members = [members[name] for name in members if _is_public(name)]
    bases = [base for base in value.__bases__ if base is not object]
    entry.bases = [base.__name__ for base in bases if _is_exported(base) or base.__module__ == "builtins"]
    entry.fields = getattr(value, "_fields", ())
    if name in _CONSTRUCTED and (constructor := members.get("__init__")):
        entry.parameters, entry.doc = constructor.parameters, f"{entry.doc}\n\n{constructor.doc}".strip()
    elif name in _CONSTRUCTED:
        fields = [ast.arg(field, ast.Name(members[field].type)) for field in entry.fields]
        entry.parameters = ast.arguments([], fields, None, [], [], None, [])
    return entry


def _members(cls: type) -> Iterator[Entry]:
    for node in _definition(cls).body:
        if isinstance(node, ast.FunctionDef):
            yield _function(node, cls.__module__, is_method=True)
        for statement in ast.walk(node) if getattr(node, "name", "") == "__init__" else ():
            yield from _assigned(statement, prefix="self.")
        yield from _assigned(node, prefix="")


def _assigned(node: ast.AST, prefix: str) -> Iterator[Entry]:
    """Yield an entry for each name that a statement assigns after `prefix`, such as "self."."""
    if isinstance(node, ast.Assign):
        targets, hint = [t for target in node.targets for t in getattr(target, "elts", [target])], ""
    elif isinstance(node, ast.AnnAssign):
        targets, hint = [node.target], ast.unparse(node.annotation)
    else:
        return
    for text in map(ast.unparse, targets):
        if text.startswith(prefix) and text.removeprefix(prefix).isidentifier():
            yield Entry(text.removeprefix(prefix), type=hint)


def _function(node: ast.FunctionDef, module: str, *, is_method: bool) -> Entry:
    entry = Entry(node.name, ast.get_docstring(node) or "", type=ast.unparse(node.returns or ast.Name("")))
    decorators = set(map(ast.unparse, node.decorator_list))
    if decorators & {"property", "cached_property"}:
        return entry
    if "contextmanager" in decorators:
        entry.type = entry.type.replace("Iterator", "AbstractContextManager", 1)
    entry.parameters = given = copy.deepcopy(node.args)
    if is_method and "staticmethod" not in decorators:
        del (given.posonlyargs or given.args)[0]
    given.defaults = [_resolved(default, module) for default in given.defaults]
    given.kw_defaults = [default and _resolved(default, module) for default in given.kw_defaults]
    return entry


def _resolved(default: ast.expr, module: str) -> ast.expr:
    """Replace a default that names a constant with its value, which tells a reader more."""
    value = vars(sys.modules[module]).get(default.id) if isinstance(default, ast.Name) else None
    return ast.Constant(value) if isinstance(value, int | float | str) else default
