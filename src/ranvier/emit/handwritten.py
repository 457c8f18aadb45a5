"""The launch around a kernel that the user wrote. It takes and gives flat tensors, and writes no argument."""

import ast
import math
from collections.abc import Iterator

from ranvier.graph.handwritten import Handwritten

_ON_ONE_CORE = {"nl.program_id": 0, "nl.num_programs": 1}


def definitions(kernel: Handwritten, cores: int) -> tuple[str, str]:
    """The kernel's text for a launch on `cores`, and its entry.

    The two cores of a launch must follow the same control flow. So each runs the whole of a kernel for one core, in
    memory of its own, and then hands over half of the outputs.
    """
    if kernel.cores == cores:
        return kernel.text, kernel.entry
    digest = kernel.entry.rpartition("_")[2]
    tree = _Alone().visit(ast.parse(kernel.text.replace(digest, f"alone_{digest}")))
    return "\n\n\n".join(map(ast.unparse, tree.body)) + "\n", kernel.entry.replace(digest, f"alone_{digest}")


class _Alone(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = ast.unparse(node.func)
        return ast.Constant(_ON_ONE_CORE[function]) if function in _ON_ONE_CORE else self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """An argument is still in shared memory."""
        return node if "nl.shared_hbm" in ast.unparse(node) else self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_shared = ast.unparse(node) == "nl.shared_hbm"
        return ast.Attribute(node.value, "private_hbm") if is_shared else self.generic_visit(node)


def launch_text(kernel: Handwritten, name: str, entry: str, cores: int) -> str:
    parameters = ", ".join(f"in{number}" for number in range(len(kernel.operands)))
    body = "".join(f"    {line}\n" for line in _body(kernel, entry, cores))
    return f"@nki.jit\ndef {name}({parameters}):\n{body}"


def _body(kernel: Handwritten, entry: str, cores: int) -> Iterator[str]:
    is_doubled = kernel.cores < cores
    operands = [f"in{number}" for number in range(len(kernel.operands))]
    for output in kernel.outputs:
        if output.operand is not None:
            given = operands[output.operand]
            copy = operands[output.operand] = f"written{output.operand}"
            yield from _copy(copy, given, math.prod(output.shape), kernel.cores, is_shared=not is_doubled)
            if kernel.cores > 1:
                yield f"nisa.core_barrier(data={copy}, cores=(0, 1))"
    shaped = [f"{x}.reshape({shape or (1,)})" for x, (shape, _) in zip(operands, kernel.operands, strict=True)]
    yield f"returned = {entry}({', '.join(shaped)})"
    results = []
    for number, output in enumerate(kernel.outputs):
        size = math.prod(output.shape)
        flat = f"flat{number}" if output.operand is None else operands[output.operand]
        if output.operand is None:
            yield f"{flat} = returned{output.path}.reshape(({size},))"
        if is_doubled:
            yield from _copy(f"out{number}", flat, size, cores, is_shared=True)
        results.append(f"out{number}" if is_doubled else flat)
    yield f"return ({', '.join(results)},)"


def _copy(name: str, source: str, size: int, cores: int, *, is_shared: bool) -> Iterator[str]:
    """On two cores each copies half, and core 1's copy of an odd last element goes nowhere."""
    memory = f'nl.shared_hbm, name="launch_{name}"' if is_shared else "nl.private_hbm"
    yield f"{name} = nl.ndarray(({size},), dtype={source}.dtype, buffer={memory})"
    if cores == 1:
        yield f"nisa.dma_copy(dst={name}, src={source})"
        return
    if half := size // 2:
        part = f"[nl.program_id(0) * {half} : (nl.program_id(0) + 1) * {half}]"
        yield f"nisa.dma_copy(dst={name}{part}, src={source}{part})"
    if size % 2:
        yield f"discard = nl.ndarray((1,), dtype={name}.dtype, buffer=nl.private_hbm)"
        last = f"[{size - 1} :]"
        yield f"nisa.dma_copy(dst={name}{last} if nl.program_id(0) == 0 else discard, src={source}{last})"
