"""One pass over a core's program, which sorts out what the rules look at."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from ranvier.sim.trace import Access, CoreTrace, Instruction, Loop, Storage, Trace

DMAS = ("dma_copy", "dma_transpose", "dma_compute")


class Survey:
    def __init__(self, trace: Trace, core: CoreTrace, cautious: bool) -> None:
        self.trace, self.core, self.target = trace, core, trace.target
        self.cautious = cautious
        """Without it, a check need not spend time on disputed breaches."""
        self.instructions: list[Instruction] = []
        self.loops: list[Loop] = []
        self.shifted: list[tuple[Instruction, Access]] = []
        """Each operand that has a run-time offset."""
        self.uses: defaultdict[Storage, list[Instruction]] = defaultdict(list)
        """The instructions that name each tensor in PSUM or HBM, in order."""
        self._by_op: defaultdict[str, list[Instruction]] = defaultdict(list)
        self._visit(core.body)

    def _visit(self, body: list[Instruction | Loop]) -> None:
        uses, by_op = self.uses, self._by_op
        for item in body:
            if isinstance(item, Loop):
                self.loops.append(item)
                self._visit(item.body)
                continue
            self.instructions.append(item)
            by_op[item.op].append(item)
            for operand in item.inputs + item.outputs:
                if isinstance(operand, Access):
                    if operand.storage.memory != "sbuf":
                        uses[operand.storage].append(item)
                    if operand.shift:
                        self.shifted.append((item, operand))

    def each(self, *ops: str) -> Iterator[Instruction]:
        return chain.from_iterable(self._by_op.get(op, ()) for op in ops)
