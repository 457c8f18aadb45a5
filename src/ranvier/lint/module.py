"""A parsed module: what its names refer to, and which of its functions are kernel code."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef

_KERNEL_API = ("nki.isa.", "nki.language.", "nki.collectives.")
_ALSO_ON_HOST = ("nki.isa.get_nc_", "nki.collectives.ReplicaGroup")


class Finding(NamedTuple):
    line: int
    column: int
    severity: Literal["error", "warning"]
    """The vendor's compiler rejects an error. A warning is deprecated or known to be fragile."""
    rule: str
    message: str

    def __str__(self) -> str:
        return f"{self.line}:{self.column}: {self.severity} [{self.rule}] {self.message}"


def error(node: ast.expr | ast.stmt | ast.keyword | ast.arg, rule: str, message: str) -> Finding:
    return Finding(node.lineno, node.col_offset + 1, "error", rule, message)


def warning(node: ast.expr | ast.stmt | ast.keyword | ast.arg, rule: str, message: str) -> Finding:
    return error(node, rule, message)._replace(severity="warning")


class Kernel(NamedTuple):
    """An entry point, or a function or method that runs inside one."""

    function: Function
    nodes: list[ast.AST]
    """Everything in its body, but for annotations."""
    outer: Function | None
    """The host function in which it is defined, if any."""


class Module:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.nodes = list(ast.walk(tree))
        self.classes = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}
        self._imports = dict(_imports(self.nodes))

    def resolve(self, node: ast.AST) -> str:
        """The dotted name of something imported, such as `nki.isa.dma_copy` for `nisa.dma_copy`; else empty."""
        attributes = []
        while isinstance(node, ast.Attribute):
            attributes.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id in self._imports:
            return ".".join([self._imports[node.id], *reversed(attributes)])
        return ""

    def jit_decorator(self, function: Function) -> ast.expr | None:
        for decorator in function.decorator_list:
            name = self.resolve(decorator.func if isinstance(decorator, ast.Call) else decorator)
            if name in ("nki.jit", "neuronxcc.nki.jit"):
                return decorator
        return None

    @cached_property
    def kernels(self) -> list[Kernel]:
        """Entry points, functions that issue instructions or make tensors, and whatever those call."""
        candidates = list(self._functions(self.tree.body))
        named: dict[str, list[Kernel]] = {}
        for kernel in candidates:
            named.setdefault(kernel.function.name, []).append(kernel)
        for name, definition in self.classes.items():
            named[name] = [kernel for kernel in candidates if kernel.function in definition.body]
        top_level = {node.name for node in self.tree.body if isinstance(node, Function | ast.ClassDef)}

        found = [kernel for kernel in candidates if self._is_root(kernel)]
        seen = {kernel.function for kernel in found}
        for kernel in found:
            visible = top_level - bound_names(kernel.function)
            for name in {node.id for node in kernel.nodes if isinstance(node, ast.Name)} & visible:
                fresh = [callee for callee in named[name] if callee.function not in seen]
                seen.update(callee.function for callee in fresh)
                found += fresh
        return found

    def _functions(self, body: list[ast.stmt]) -> Iterator[Kernel]:
        pending: list[ast.AST] = list(body)
        for node in pending:
            if not isinstance(node, Function):
                pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
                continue
            nodes = body_nodes(node)
            inner = [each for each in nodes if isinstance(each, Function) and self.jit_decorator(each)]
            if inner and not self.jit_decorator(node):
                yield from (Kernel(function, body_nodes(function), node) for function in inner)
            else:
                yield Kernel(node, nodes, None)

    def _is_root(self, kernel: Kernel) -> bool:
        if self.jit_decorator(kernel.function):
            return True
        called = (self.resolve(node.func) for node in kernel.nodes if isinstance(node, ast.Call))
        return any(name.startswith(_KERNEL_API) and not name.startswith(_ALSO_ON_HOST) for name in called)


def body_nodes(function: Function) -> list[ast.AST]:
    nodes: list[ast.AST] = list(function.body)
    for node in nodes:
        skipped = getattr(node, "annotation", None), getattr(node, "returns", None)
        nodes += [child for child in ast.iter_child_nodes(node) if child not in skipped]
    return nodes


def argument(call: ast.Call, position: int, name: str) -> ast.expr | None:
    by_name = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return next(by_name, call.args[position] if position < len(call.args) else None)


def bound_names(function: Function) -> set[str]:
    """The function's parameters and the names that it assigns."""
    names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    stored = (node for node in body_nodes(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return names | {node.id for node in stored}


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)
