"""Gathers a kernel, and all that it refers to, into text that needs only `nki`, NumPy and Python's own library."""

import ast
import builtins
import dataclasses
import hashlib
import inspect
import math
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ranvier.errors import UnsupportedError
from ranvier.graph.handwritten import NKI_MODULES

_SIMULATED = "ranvier.sim."
_SUFFIX = "_0suffix0"
"""Ends each name that the text defines, until the text's digest is known."""
_Scope = ast.FunctionDef | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp | ast.ClassDef


@dataclasses.dataclass(frozen=True)
class Operand:
    """Stands for a tensor among a kernel's arguments."""

    number: int


def is_kernel(value: object) -> bool:
    return _is_of_nki(type(value)) and isinstance(getattr(value, "func", None), FunctionType)


def bundle(kernel: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any], operands: int) -> tuple[str, str]:
    """The text, and the name of its function that takes the operands and makes the call."""
    bundler = _Bundler(kernel.__name__)
    call = ast.Call(
        bundler.spell(kernel),
        [bundler.spell(value) for value in args],
        [ast.keyword(name, bundler.spell(value)) for name, value in kwargs.items()],
    )
    entry = bundler.fresh_name(f"call_{kernel.__name__}")
    parameters = ", ".join(f"in{number}" for number in range(operands))
    text = "\n\n\n".join([*bundler.parts, f"def {entry}({parameters}):\n    return {ast.unparse(call)}"]) + "\n"
    suffix = f"_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return text.replace(_SUFFIX, suffix), entry.replace(_SUFFIX, suffix)


def _is_of_nki(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return name.startswith(_SIMULATED) or name.partition(".")[0] == "nki"


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in {*sys.stdlib_module_names, "numpy"}


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _nki_names() -> dict[int, str]:
    """How the text spells each object of the simulator's `nki`, and of the vendor's if that is imported."""
    names: dict[int, str] = {}
    modules: dict[int, str] = {}
    for name, alias in reversed(NKI_MODULES.items()):
        for module in filter(None, [sys.modules.get(name), import_module(_SIMULATED + name)]):
            public = {key: value for key, value in vars(module).items() if not key.startswith("_")}
            names |= {id(value): f"{alias}.{key}" for key, value in public.items() if _is_of_nki(value)}
            modules[id(module)] = alias
    return names | modules


class _Bundler:
    def __init__(self, kernel: str) -> None:
        self.parts: list[str] = []
        self._kernel = kernel
        self._nki = _nki_names()
        self._defined: dict[int, tuple[str, object]] = {}
        self._taken: set[str] = set()

    def refusal(self, problem: str, advice: str) -> UnsupportedError:
        return UnsupportedError("unsupported-kernel", f"the kernel {self._kernel} {problem}. {advice}")

    def fresh_name(self, wanted: str) -> str:
        while wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted + _SUFFIX

    def spell(self, value: Any) -> ast.expr:
        """An expression that gives `value`. What it needs is added to the text."""
        if isinstance(value, Operand):
            return ast.Name(f"in{value.number}")
        if id(value) in self._nki:
            return _expression(self._nki[id(value)])
        if isinstance(value, Enum):
            return ast.Attribute(self.spell(type(value)), value.name)
        if isinstance(value, np.generic):
            return self.spell(value.item())
        if isinstance(value, np.dtype):
            return _expression(f"nl.{value.name}")
        if isinstance(value, float) and math.isnan(value):
            return _expression("float('nan')")
        if isinstance(value, int | float) and math.copysign(1, value) < 0:
            return ast.UnaryOp(ast.USub(), self.spell(-value))
        if isinstance(value, float) and math.isinf(value):
            return _expression("float('inf')")
        if value is None or type(value) in (bool, int, float, str):
            return ast.Constant(value)
        if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
            return (ast.List if isinstance(value, list) else ast.Tuple)([self.spell(item) for item in value])
        if isinstance(value, dict):
            return ast.Dict([self.spell(key) for key in value], [self.spell(item) for item in value.values()])
        if is_kernel(value):
            return self.spell(value.func)
        if isinstance(value, ModuleType | type) or inspect.isroutine(value):
            return self._named(value)
        return self._instance(value)

    def _named(self, value: Any) -> ast.expr:
        if id(vars(builtins).get(value.__name__)) == id(value):
            return ast.Name(value.__name__)
        if isinstance(value, ModuleType) and _is_library(value.__name__):
            if id(value) not in self._defined:
                self.parts.append(f"import {value.__name__} as {self._define(value)}")
        elif isinstance(value, ModuleType) or _is_of_nki(value) or inspect.ismethod(value):
            raise self.refusal(f"uses {value.__name__} as a value", "Refer to the function or constant itself.")
        elif _is_library(value.__module__ or ""):
            return ast.Attribute(self.spell(sys.modules[value.__module__]), value.__name__)
        elif id(value) not in self._defined:
            self._add_definition(value, self._define(value))
        return ast.Name(self._defined[id(value)][0])

    def _define(self, value: Any) -> str:
        name = self.fresh_name(value.__name__.rpartition(".")[2].strip("<>"))
        self._defined[id(value)] = name, value
        return name

    def _instance(self, value: Any) -> ast.expr:
        kind = type(value)
        if dataclasses.is_dataclass(value):
            given = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        else:
            given = value._asdict() if isinstance(value, tuple) else getattr(value, "__dict__", {})  # type: ignore[attr-defined]
        try:
            is_rebuilt = hasattr(value, "_fields") or vars(kind(**given)) == vars(value)
        except (TypeError, ValueError, RuntimeError):
            is_rebuilt = False
        if not is_rebuilt or not (isinstance(value, tuple) or any(map(_is_of_nki, kind.__mro__))):
            problem = f"uses a {kind.__name__}, which cannot be written into the package's source"
            raise self.refusal(problem, "Pass tensors as arguments, and constants as numbers, tuples or NKIObjects.")
        return ast.Call(self.spell(kind), [], [ast.keyword(name, self.spell(item)) for name, item in given.items()])

    def _add_definition(self, value: Any, name: str) -> None:
        try:
            text = inspect.getsource(getattr(value, "__code__", value))
            # Unlike dedenting, this leaves alone the strings and comments that start further left.
            tree = ast.parse(f"if True:\n{text}").body[0].body[0] if text[0].isspace() else ast.parse(text).body[0]  # type: ignore[attr-defined]
        except (OSError, TypeError, SyntaxError):
            tree = None
        if not isinstance(tree, ast.FunctionDef | ast.ClassDef) or value.__name__ == "<lambda>":
            raise self.refusal(f"needs {value.__name__}, whose source cannot be read", "Define it by `def`, in a file.")
        if isinstance(tree, ast.FunctionDef):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            outer = ChainMap({key: cell.cell_contents for key, cell in cells}, value.__globals__)
            tree.decorator_list, tree.args.defaults, tree.args.kw_defaults = [], [], []
            _Resolver(self, outer).visit(tree)
            tree.args.defaults = [self.spell(default) for default in value.__defaults__ or ()]
            named = value.__kwdefaults__ or {}
            tree.args.kw_defaults = [self.spell(named[x.arg]) if x.arg in named else None for x in tree.args.kwonlyargs]
        else:
            _Resolver(self, ChainMap({}, {value.__name__: value}, vars(sys.modules[value.__module__]))).visit(tree)
        tree.name = name
        self.parts.append(ast.unparse(ast.fix_missing_locations(tree)))


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Those inside `scope`, down to the scopes that are nested in it."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, _Scope):
            yield from _own_nodes(child)


def _bound_in(scope: ast.AST) -> set[str]:
    names = set()
    for node in _own_nodes(scope):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg | ast.FunctionDef | ast.ClassDef):
            names.add(node.arg if isinstance(node, ast.arg) else node.name)
    return names


class _Resolver(ast.NodeTransformer):
    """Replaces each name that a definition takes from outside by the text's own spelling of its value."""

    def __init__(self, bundler: _Bundler, outer: ChainMap[str, Any]) -> None:
        self._bundler, self._outer = bundler, outer.new_child()
        self._scopes: list[tuple[ast.AST, set[str]]] = []

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.AnnAssign) and not hasattr(builtins, getattr(node.annotation, "id", "")):
            node.annotation = ast.Name("object", ast.Load())
        elif isinstance(node, ast.Global):
            raise self._bundler.refusal(f"writes the global {node.names[0]}", "Return the value.")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            importer = {key: self._outer.get(key) for key in ("__builtins__", "__package__", "__name__")}
            exec(ast.unparse(node), importer, self._outer.maps[0])
            return ast.Pass()
        if not isinstance(node, _Scope):
            return super().visit(node)
        bound = _bound_in(node)
        if hidden := bound & set(NKI_MODULES.values()):
            raise self._bundler.refusal(f"has a variable named {hidden.pop()}", "Rename it.")
        self._scopes.append((node, bound))
        self.generic_visit(node)
        self._scopes.pop()
        return node

    def _is_outer(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Name) or node.id not in self._outer:
            return False
        # A class's names are not seen from its methods.
        seen = [each for each in self._scopes[:-1] if not isinstance(each[0], ast.ClassDef)] + self._scopes[-1:]
        return not any(node.id in names for _, names in seen)

    def _module(self, node: ast.expr) -> ModuleType | None:
        value = None
        if isinstance(node, ast.Attribute):
            value = getattr(self._module(node.value), node.attr, None)
        elif isinstance(node, ast.Name) and self._is_outer(node):
            value = self._outer[node.id]
        return value if isinstance(value, ModuleType) else None

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._bundler.spell(self._outer[node.id]) if self._is_outer(node) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        module = self._module(node.value)
        if module is None or not hasattr(module, node.attr):
            return self.generic_visit(node)
        if (_is_of_nki(module) or _is_library(module.__name__)) and not self._module(node):
            return ast.Attribute(self._bundler.spell(module), node.attr)
        return self._bundler.spell(getattr(module, node.attr))
