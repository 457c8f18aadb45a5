"""Kernels, and the blocks that run them, as text."""

from collections.abc import Iterator, Sequence

from ranvier.base.affine import Affine
from ranvier.graph.ops import Collective
from ranvier.kernel.ir import (
    Apply,
    Attend,
    Axes,
    Contract,
    Fold,
    Halo,
    Index,
    Kernel,
    Largest,
    Literal,
    Load,
    Op,
    Pick,
    ScaledContract,
    Scan,
)
from ranvier.kernel.steps import Block, Run, Tensor

INDENT = "  "


def kernel_lines(kernel: Kernel, names: Sequence[str] = ()) -> list[str]:
    """Operands are called by `names`, or else by their numbers."""
    names = names or [f"t{number}" for number in range(len(kernel.operands))]
    lines = [f"{kernel.kind} for {_axes(kernel.axes)}{', on both cores' if kernel.replicated else ''}:"]
    for number, (op, args, dtype) in enumerate(kernel.values):
        arguments = "".join(f" v{arg}" for arg in args)
        lines.append(f"{INDENT}v{number}: {dtype} = {_op(op, names)}{arguments}")
    for store in kernel.stores:
        row = "" if store.row is None else f" + {store.pitch} * v{store.row}"
        lines.append(f"{INDENT}{names[store.operand]}[{_index(store.index, store.core_step)}{row}] = v{store.value}")
    return lines


def block_text(block: Block) -> str:
    return "".join(f"{line}\n" for line in _block_lines(block, {}))


def _block_lines(block: Block, numbers: dict[Tensor, int]) -> Iterator[str]:
    def listed(tensors: Sequence[Tensor]) -> str:
        return ", ".join(f"%{numbers.setdefault(tensor, len(numbers))}" for tensor in tensors)

    yield f"given {listed(block.parameters)}".rstrip()
    for step in block.steps:
        if isinstance(step, Run):
            names = [listed([tensor]) for tensor in step.tensors]
            if sources := ", ".join(source.name for source in step.sources if source.name):
                yield f"# {sources!a}"
            if step.kernel.instances > 1:
                yield f"# Instance {step.instance} of {step.kernel.instances}"
            if step.strand:
                yield f"# In the {'second' if step.strand.follows else 'first'} strand"
            for name, operand in zip(names, step.kernel.operands, strict=True):
                if operand.home:
                    yield f"# {name} is in SBUF, as {operand.size // operand.home} rows of {operand.home}"
            yield from kernel_lines(step.kernel, names)
        else:
            yield f"{listed(step.results)} = {type(step.op).__name__.lower()}({listed(step.arguments)}):"
            for inner in step.blocks:
                yield from (INDENT + line for line in _block_lines(inner, numbers))
    yield f"give {listed(block.outputs)}".rstrip()


def _axes(axes: Axes) -> str:
    return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes) or "once"


def _index(index: Affine, core_step: int) -> str:
    ordered = Affine(index.constant, dict(sorted(index.terms.items(), key=lambda term: -abs(term[1]))))
    return f"{ordered} + {core_step} * core" if core_step else str(ordered)


def _op(op: Op, names: Sequence[str]) -> str:
    match op:
        case Load():
            return f"{names[op.operand]}[{_index(op.index, op.core_step)}]" + (f" + {op.pitch} *" if op.pitch else "")
        case Index():
            return f"index({_index(op.index, op.core_step)})"
        case Literal():
            return op.text
        case Apply():
            return op.fn
        case Halo():
            pairs = zip(op.positions, op.core_steps, strict=True)
            positions = [f"{_axes((inner,))} = {_index(position, step)}" for (inner, position), step in pairs]
            return f"halo({', '.join(positions)}, else {op.fill})"
        case Fold() | Scan():
            return f"{type(op).__name__.lower()}({op.fn} over {_axes(op.over)})"
        case Contract() | Attend() | Largest() | Pick() | ScaledContract():
            return f"{type(op).__name__.lower()}(over {_axes(op.over)})"
        case Collective():
            return f"{op.exchange}({op.fn}, {op.groups})"
    return "reinterpret"
