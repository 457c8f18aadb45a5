"""Device loops, whose bodies are the only nested functions that a kernel may have."""

import ast
from collections.abc import Iterator

from ranvier.lint.module import Finding, Function, Module, argument, body_nodes, error, warning
from ranvier.sim.reported.catalogue import explain

_BODY_POSITION = {"nki.language.fori_loop": 2, "nki.language.while_loop": 1}


def check_loops(module: Module) -> Iterator[Finding]:
    for kernel in module.kernels:
        nested = [node for node in kernel.nodes if isinstance(node, Function)]
        names = {function.name for function in nested}
        bodies = set()
        for node in kernel.nodes:
            if isinstance(node, ast.Call):
                if isinstance(node.func, ast.Name) and node.func.id in names:
                    message = f"`{node.func.id}` is a nested function, which only a device loop may call; move it out"
                    yield error(node, "nested-function", message)
                elif module.resolve(node.func) in _BODY_POSITION:
                    body = argument(node, _BODY_POSITION[module.resolve(node.func)], "body_fun")
                    bodies.add(body.id if isinstance(body, ast.Name) else "")
            elif isinstance(node, ast.For) and _starts_loop(node.iter, module) and isinstance(node.target, ast.Name):
                inside = [each for statement in node.body for each in ast.walk(statement)]
                yield from _check_body(node.target.id, inside, module)
            elif isinstance(node, ast.With) and any(_is_no_reorder(item.context_expr, module) for item in node.items):
                for loop in _loops_in(list(ast.walk(node)), module):
                    yield error(loop, "device-loop", "a device loop cannot be inside `no_reorder`")

        for function in nested:
            if function.name not in bodies:
                message = f"`{function.name}` is not the body of a device loop, so it must be defined at module level"
                yield error(function, "nested-function", message)
            elif len(function.args.args) != 1:
                yield error(function, "device-loop", "the body of a device loop takes one argument, its register")
            else:
                yield from _check_body(function.args.args[0].arg, body_nodes(function), module)


def _check_body(counter: str, nodes: list[ast.AST], module: Module) -> Iterator[Finding]:
    for loop in _loops_in(nodes, module):
        yield warning(loop, "nested-device-loop", f"R24: {explain('R24', 'this device loop is inside another')}")
    if any(isinstance(node, ast.For) and getattr(node.target, "id", "") == counter for node in nodes):
        return  # An inner loop reuses the name.
    for node in nodes:
        if not isinstance(node, ast.expr | ast.stmt):
            continue
        if any(isinstance(operand, ast.Name) and operand.id == counter for operand in _evaluated(node)):
            message = (
                f"`{counter}` is a register, whose value Python cannot compute with or test; "
                "use it as an offset, or copy it to a tile with `nisa.register_store`"
            )
            yield error(node, "register-arithmetic", message)


def _evaluated(node: ast.AST) -> list[ast.expr]:
    """The operands whose values the front end would have to know."""
    match node:
        case ast.BinOp():
            return [node.left, node.right]
        case ast.UnaryOp():
            return [node.operand]
        case ast.BoolOp():
            return node.values
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.AugAssign():
            return [node.target, node.value]
        case ast.If() | ast.IfExp():
            return [node.test]
    return []


def _loops_in(nodes: list[ast.AST], module: Module) -> list[ast.Call]:
    return [node for node in nodes if isinstance(node, ast.Call) and _starts_loop(node, module)]


def _starts_loop(node: ast.expr, module: Module) -> bool:
    return isinstance(node, ast.Call) and module.resolve(node.func) in (*_BODY_POSITION, "nki.language.dynamic_range")


def _is_no_reorder(node: ast.expr, module: Module) -> bool:
    return isinstance(node, ast.Call) and module.resolve(node.func) == "nki.language.no_reorder"
