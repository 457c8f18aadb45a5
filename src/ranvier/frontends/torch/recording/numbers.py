"""Python numbers that are read from tensors, and the model's assertions about them.

PyTorch stands for such a number with a symbol, and does arithmetic on it out of the recorder's sight. So a number
becomes nodes only when an op takes it.
"""

import dis
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce
from itertools import takewhile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ranvier.frontends.torch.bounded.padded import SIZES_DIFFER
from ranvier.frontends.torch.recording.emptiness import Tests, summarised
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.refusals import data_dependent
from ranvier.frontends.torch.recording.tape import Tape
from ranvier.frontends.torch.sources import is_users_frame

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
FAILED = "the model's own check fails"

aten = torch.ops.aten

_SYMBOL = re.compile(r"\b(u|zuf)\d{7}\b")
_FIRST_SYMBOL = 10**6

_OPERATORS: dict[str, Any] = {
    name: function
    for function, names in {
        operator.add: "Add",
        operator.mul: "Mul",
        operator.truediv: "IntTrueDiv FloatTrueDiv",
        operator.floordiv: "FloorDiv CleanDiv",
        operator.mod: "Mod PythonMod",
        operator.pow: "Pow PowByNatural FloatPow",
        operator.abs: "Abs",
        operator.eq: "Equality",
        operator.ne: "Unequality",
        operator.lt: "StrictLessThan",
        operator.le: "LessThan",
        operator.gt: "StrictGreaterThan",
        operator.ge: "GreaterThan",
        operator.and_: "And BitwiseFn_bitwise_and",
        operator.or_: "Or BitwiseFn_bitwise_or",
        torch.sym_not: "Not",
        torch.sym_max: "Max",
        torch.sym_min: "Min",
        torch.sym_float: "ToFloat",
        math.trunc: "TruncToInt",
        math.floor: "FloorToInt",
        math.ceil: "CeilToInt",
        math.sqrt: "OpaqueUnaryFn_sqrt",
    }.items()
    for name in names.split()
}
"""By the name of SymPy's class."""


class Symbols(ShapeEnv):
    """Reports what is asserted of a symbol, since from then on PyTorch takes it for true."""

    on_assertion: Callable[[Any], None] = staticmethod(lambda _: None)
    on_question: Callable[[Any], bool | None] = staticmethod(lambda _: None)
    """Asked about a condition that the symbols' ranges do not settle."""

    def __init__(self) -> None:
        super().__init__()
        # SymPy orders terms by name. With names of one length, every call of a model gets the same order.
        for name in "unbacked_symint_counter", "unbacked_symfloat_counter":
            setattr(self, name, type(getattr(self, name))(_FIRST_SYMBOL))

    def guard_or_defer_runtime_assert(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if _callers(torch.SymFloat.__pow__.__code__):
            return True  # PyTorch wants the base to be positive, and Python does not.
        if getattr(orig_expr, "free_symbols", None):
            self.on_assertion(orig_expr)
        return super().guard_or_defer_runtime_assert(orig_expr, *args, **kwargs)

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            asked = sys._getframe()
            while asked.f_back and asked.f_code.co_name != "__bool__":
                asked = asked.f_back
            if sym_node.pytype is not bool:
                raise
            if (expected := expected_truth(asked.f_back) if asked.f_back else None) is not None:
                self.on_assertion(sym_node.expr if expected else ~sym_node.expr)
                return expected
            if (answer := self.on_question(sym_node.expr)) is None:
                raise
            return answer


class Numbers:
    def __init__(self, tape: Tape, symbols: Symbols) -> None:
        self._tape, self._symbols = tape, symbols
        self._makers: dict[Any, Callable[[], fx.Node]] = {}
        self.deciders: dict[Any, fx.Node] = {}
        """For each symbol that is a size, the node that decides it."""
        self._masks: dict[Any, fx.Node] = {}
        """For each symbol that counts a mask, that mask."""
        self.tests = Tests()
        self.is_inferring = False
        """Whether PyTorch is working out an op's shapes, and so any assertion is that op's own."""
        symbols.on_assertion, symbols.on_question = self._assert, self._answer

    def item(self, x: fx.Node) -> Any:
        dtype = x.meta["val"].dtype
        if dtype.is_complex:
            raise data_dependent()
        if dtype is torch.bool:
            return self._item(self._as_integers(x), summarised(x)) != 0
        return self._item(x, summarised(x))

    def _item(self, x: fx.Node, mask: fx.Node | None) -> Any:
        dtype = x.meta["val"].dtype
        symbols = self._symbols
        number = symbols.create_unbacked_symfloat() if dtype.is_floating_point else symbols.create_unbacked_symint()
        node = self._tape.call(aten._local_scalar_dense.default, [x], {}, number)
        self._makers[number.node.expr] = lambda: node
        if mask:
            self._masks[number.node.expr] = mask
        return number

    def bind_sizes(self, result: fx.Node) -> None:
        """Notes the sizes of `result` that are new."""
        for axis, number in enumerate(result.meta["val"].shape):
            if isinstance(number, torch.SymInt) and number.node.expr.is_Symbol and number.node.expr not in self._makers:
                self._makers[number.node.expr] = partial(self._size, result, axis, number)
                self.deciders[number.node.expr] = result

    def _size(self, result: fx.Node, axis: int, number: torch.SymInt) -> fx.Node:
        node = self._tape.call(aten.sym_size.int, [result, axis], {}, number)
        node.meta["dynamic"] = True  # Also once it is asserted to be a constant, since that must be checked.
        return node

    def node(self, number: Any) -> Any:
        """The node for a symbolic number, or a plain number if it has no symbols left."""
        expression = number.node.expr
        return self._node(expression) if expression.free_symbols else number.node.pytype(expression)

    def _as_integers(self, x: fx.Node) -> fx.Node:
        example = self._tape.example(Geometry.dense(x.meta["val"].shape, torch.int64))
        return self._tape.call(aten._to_copy.default, [x], {"dtype": torch.int64}, example)

    def _node(self, expression: Any) -> Any:
        if not expression.free_symbols:
            return _type_of(expression)(expression)
        if expression in self._makers:
            return self._makers[expression]()
        kind, parts = type(expression).__name__, expression.args
        if kind == "Piecewise":
            result = self._node(parts[-1][0])
            for value, condition in reversed(parts[:-1]):
                result = self._call(torch.sym_ite, [self._node(condition), self._node(value), result], expression)
            return result
        if kind not in _OPERATORS:
            raise data_dependent()
        first, *others = map(self._node, parts)
        if not others:
            return self._call(_OPERATORS[kind], [first], expression)
        return reduce(lambda left, right: self._call(_OPERATORS[kind], [left, right], expression), others, first)

    def _call(self, function: Callable[..., Any], operands: list[Any], expression: Any) -> fx.Node:
        """The example only tells the number's type."""
        kind = _type_of(expression)
        symbolic: Any = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind]
        return self._tape.call(function, operands, {}, symbolic(SymNode(expression, self._symbols, kind, None)))

    def _answer(self, condition: Any) -> bool | None:
        """For a test of whether a size is 0. PyTorch's own are short cuts, as are its shape rules' tests for 1."""
        symbols, selections = condition.free_symbols, self.deciders | self._masks
        if not symbols <= selections.keys():
            return None
        ranges = {x: self._symbols.var_to_range[x] for x in symbols}

        def given_at_least(least: int) -> bool | None:
            narrowed = {x: ValueRanges(min(max(least, old.lower), old.upper), old.upper) for x, old in ranges.items()}
            found = bound_sympy(condition, narrowed)
            return bool(found.lower) if found.is_singleton() else None

        if self.is_inferring or _is_inside_an_op():
            answer = given_at_least(1)
            return given_at_least(2) if answer is None and self.is_inferring else answer
        if len(symbols) != 1 or (answer := given_at_least(1)) is None:
            return None
        (symbol,) = symbols
        return bool(condition.xreplace({symbol: 0})) if self.tests.is_empty(selections[symbol]) else answer

    def _assert(self, condition: Any) -> None:
        if not self.is_inferring:
            message = _message()
        elif condition.free_symbols <= self._makers.keys() and not self._symbols._maybe_evaluate_static(condition):
            message = FAILED if self.deciders.keys().isdisjoint(condition.free_symbols) else SIZES_DIFFER
        else:
            return  # It is about a size that this op decides, or it follows from what has been asserted.
        self._tape.locate()
        check = self._tape.call(aten._assert_scalar.default, [self._node(condition), message], {}, None)
        self._tape.assertions.append(check)


def _type_of(expression: Any) -> type:
    return bool if expression.is_Boolean or expression.is_Relational else int if expression.is_integer else float


def _library_frames() -> Iterator[FrameType]:
    """Those that run for the user's present line."""
    return takewhile(lambda frame: not is_users_frame(frame), (frame for frame, _ in walk_stack(sys._getframe())))


def _callers(code: CodeType) -> list[FrameType]:
    return [frame for frame in _library_frames() if frame.f_code is code]


def _is_inside_an_op() -> bool:
    return any(frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__") for frame in _library_frames())


def _message() -> str:
    """That of the `torch._check` which is being called."""
    messages = [frame.f_locals["message"] for frame in _callers(torch._check_with.__code__)]
    return _SYMBOL.sub("?", str(messages[0]())) if messages and callable(messages[0]) else FAILED


def expected_truth(frame: FrameType) -> bool | None:
    """The value that does not raise, if `frame` is testing the condition of an `assert` or of an `if` that raises."""
    instructions, positions = _instructions(frame.f_code)
    index = positions.get(frame.f_lasti)
    if index is None:
        return None
    index += instructions[index].opname == "TO_BOOL"
    index += instructions[index].opname == "EXTENDED_ARG"
    jump = instructions[index]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None

    def only_raises(start: int) -> bool:
        ends = (
            x.opname for x in instructions[start:] if x.opname.startswith(("RAISE", "RETURN")) or "JUMP" in x.opname
        )
        return next(ends, "") == "RAISE_VARARGS"

    falls, jumps = only_raises(index + 1), only_raises(positions[jump.argval])
    return None if falls == jumps else falls == jump.opname.endswith("_TRUE")


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], dict[int, int]]:
    instructions = list(dis.get_instructions(code))
    return instructions, {instruction.offset: index for index, instruction in enumerate(instructions)}
