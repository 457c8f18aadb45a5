"""The subset of Python that a kernel may use."""

import ast
from collections.abc import Iterator

from ranvier.lint.module import Finding, Function, Kernel, Module, bound_names, error, warning

_LOOP = "use a `for` loop that appends to a list"
_UNSUPPORTED: dict[type[ast.AST], tuple[str, str]] = {
    ast.ListComp: ("a comprehension", _LOOP),
    ast.SetComp: ("a comprehension", _LOOP),
    ast.DictComp: ("a comprehension", "use a `for` loop that fills a dict"),
    ast.GeneratorExp: ("a generator", _LOOP),
    ast.Yield: ("a generator", "return a list"),
    ast.YieldFrom: ("a generator", "return a list"),
    ast.Lambda: ("`lambda`", "define a function at module level"),
    ast.Try: ("`try`", "test the condition with `if`"),
    ast.TryStar: ("`try`", "test the condition with `if`"),
    ast.Set: ("a set", "use a tuple"),
    ast.Await: ("`await`", "call the function directly"),
    ast.ClassDef: ("a class definition", "move it to module level"),
    ast.Global: ("`global`", "pass the value as an argument, since compiled kernels are cached by their arguments"),
    ast.Nonlocal: ("`nonlocal`", "keep what crosses iterations in a tensor made before the loop"),
}
_CLASS_BASES = ("nki.language.NKIObject", "enum.Enum", "enum.IntEnum")


def check_language(module: Module) -> Iterator[Finding]:
    entries = {kernel.function.name for kernel in module.kernels if module.jit_decorator(kernel.function)}
    for kernel in module.kernels:
        yield from _check_signature(kernel.function, is_entry=kernel.function.name in entries)
        yield from _check_closure(kernel)
        for node in kernel.nodes:
            yield from _check_node(node, module, entries)
    for node in module.nodes:
        if isinstance(node, ast.Call):
            yield from _check_launch(node, entries)


def _check_signature(function: Function, is_entry: bool) -> Iterator[Finding]:
    if isinstance(function, ast.AsyncFunctionDef):
        yield error(function, "unsupported-syntax", "a kernel cannot be `async`")
    if function.args.kwonlyargs:
        message = "a kernel cannot have keyword-only parameters; remove the `*`"
        yield error(function.args.kwonlyargs[0], "keyword-only", message)
    if is_entry:
        yield from (_list_argument(default) for default in function.args.defaults if isinstance(default, ast.List))


def _check_closure(kernel: Kernel) -> Iterator[Finding]:
    if kernel.outer is None:
        return
    captured = bound_names(kernel.outer) - bound_names(kernel.function)
    for node in kernel.nodes:
        if isinstance(node, ast.Name) and node.id in captured:
            message = (
                f"`{node.id}` is a local of `{kernel.outer.name}`, which a kernel cannot see; pass it as an argument"
            )
            yield error(node, "closure", message)


def _check_node(node: ast.AST, module: Module, entries: set[str]) -> Iterator[Finding]:
    if type(node) in _UNSUPPORTED:
        assert isinstance(node, ast.expr | ast.stmt)
        what, advice = _UNSUPPORTED[type(node)]
        yield error(node, "unsupported-syntax", f"a kernel cannot contain {what}; {advice}")
    elif isinstance(node, ast.Name):
        if node.id in module.classes:
            yield from _check_class(module.classes[node.id], module)
        elif node.id in entries:
            message = f"`{node.id}` is used inside a kernel; only the entry point should have `@nki.jit`"
            yield warning(node, "nested-jit", message)
    elif isinstance(node, ast.Compare):
        if any(isinstance(operator, ast.Is | ast.IsNot) for operator in node.ops):
            yield error(node, "identity-test", "a kernel cannot use `is` or `is not`; use `==` or `!=`")
    elif isinstance(node, ast.Constant):
        # Up to 2^32, a literal may be the bits of a uint32.
        if type(node.value) is int and node.value >= 2**32:
            yield error(node, "wide-integer", "this integer does not fit a kernel's 32 bits")
    elif isinstance(node, ast.Dict):
        for key in node.keys:
            if isinstance(key, ast.Constant) and not isinstance(key.value, str):
                yield error(key, "dict-key", "the keys of a dict in a kernel must be strings")
    elif isinstance(node, Function):
        yield from _check_signature(node, is_entry=False)


def _check_class(definition: ast.ClassDef, module: Module) -> Iterator[Finding]:
    if len(definition.bases) != 1 or module.resolve(definition.bases[0]) not in _CLASS_BASES:
        message = f"`{definition.name}` is used in a kernel, so its only base must be `nl.NKIObject` or `Enum`"
        yield error(definition, "class-base", message)


def _check_launch(call: ast.Call, entries: set[str]) -> Iterator[Finding]:
    callee = call.func.value if isinstance(call.func, ast.Subscript) else call.func
    if isinstance(callee, ast.Name) and callee.id in entries:
        values = [*call.args, *(keyword.value for keyword in call.keywords)]
        yield from (_list_argument(value) for value in values if isinstance(value, ast.List | ast.ListComp))


def _list_argument(node: ast.expr) -> Finding:
    return error(node, "list-argument", "an entry point cannot take a list; use a tuple")
