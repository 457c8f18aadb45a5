"""The dispatch mode that turns each op into reads and writes of cells."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ranvier.base.location import Source
from ranvier.frontends.torch.bounded import handler_of
from ranvier.frontends.torch.captured import has_values, is_static
from ranvier.frontends.torch.recording import special_sizes, variants, writes  # noqa: F401  (registers them)
from ranvier.frontends.torch.recording.cells import Cell, Cells, View
from ranvier.frontends.torch.recording.draws import IGNORES_VALUES, Draw, Draws, is_random
from ranvier.frontends.torch.recording.geometry import Geometry
from ranvier.frontends.torch.recording.held import Catalogue, Holdings, new_cell
from ranvier.frontends.torch.recording.layouts import Layouts
from ranvier.frontends.torch.recording.numbers import FAILED, SYMBOLS, Numbers, Symbols, expected_truth
from ranvier.frontends.torch.recording.refusals import NEEDS_VALUES, data_dependent, effect
from ranvier.frontends.torch.recording.shapes import Shapes, geometry_of, is_placed, leaves, mapped
from ranvier.frontends.torch.recording.special import SPECIAL
from ranvier.frontends.torch.recording.tape import Tape, cone, digest_of
from ranvier.frontends.torch.recording.tensor import Recorded, has_own_dispatch
from ranvier.frontends.torch.recording.values import evaluate, for_real
from ranvier.frontends.torch.recording.varying import Varying, depends_on_data
from ranvier.frontends.torch.sources import Place, op_name, source_from, user_place

aten = torch.ops.aten

_CPU = torch.device("cpu")
_BY_VALUES = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def _is_empty(view: View) -> bool:
    return view.geometry is not None and view.geometry.size == 0


class Recorder(TorchDispatchMode):
    """With `knows_all`, the example's values stand in for all others, so the graph holds for that example alone."""

    def __init__(self, catalogue: Catalogue, paths: Mapping[int, str] | None, *, knows_all: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        symbols = Symbols()
        self.tape = Tape(FakeTensorMode(shape_env=symbols, static_shapes=True), paths)
        self.cells, self.layouts, self.draws = Cells(self.tape), Layouts(), Draws()
        self.numbers = Numbers(self.tape, symbols)
        self.shapes = Shapes(self.tape, self.numbers)
        self.held = Holdings(self.tape, self.cells, catalogue, knows_all=knows_all)
        self.varying = Varying(self)
        self.knows_all = knows_all
        self.is_recording = self.is_training = False
        self.input_cells: set[Cell] = set()
        self.needed_values: list[Place] = []
        """Where the function was told values of the example."""
        self.inputs: dict[fx.Node, Tensor] = {}
        self.constants: dict[fx.Node, Tensor] = {}
        """Tensors that the function made from Python data, or that were computed while it was recorded."""
        self.consulted: dict[fx.Node, Place] = {}
        """The placeholders whose values the function was told, and where."""
        self.assigned_at: dict[Cell, Place] = {}
        """Where each cell was given to a tensor through `.data`."""
        self.in_training_mode: tuple[Source, str] | None = None
        self.arrays: Sequence[Any] = ()
        """The NumPy arrays that outlive a call."""
        self._values: dict[fx.Node, Any] = {}

    def begin_call(self) -> None:
        self.tape.assertions = []
        self.cells.call_began = self.cells.made
        self.held.begin_call()
        self.draws.begin_call()
        self.varying.begin_call()
        self.numbers.tests.made = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        self.is_recording = True
        try:
            with self, self.varying.active():
                yield
        finally:
            self.is_recording = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch would import Dynamo, to wrap each dispatch.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or func.namespace == "profiler":
            return func(*args, **kwargs)  # DTensor works out its shapes with fake tensors of its own.
        if any(map(has_own_dispatch, types)):
            return NotImplemented  # The subclass takes itself apart, and its parts come back here.
        with torch._C.DisableTorchFunction():
            self.tape.locate()
            self._note_training_mode(func, args, kwargs)
            if isinstance(kwargs.get("device"), torch.device):
                kwargs = kwargs | {"device": _CPU}
            return self.run(func, args, kwargs)

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Takes and gives tensors."""
        if op in SPECIAL and (result := SPECIAL[op](self, *args, **kwargs)) is not NotImplemented:
            return result
        if variants.is_composite(op) and not self._stays_whole(op, args, kwargs):
            with self:
                return variants.decompose(op, args, kwargs)
        if op._schema.is_mutable:
            return writes.run(self, op, args, kwargs)
        if (result := self.varying.taken_apart(op, args, kwargs)) is not NotImplemented:
            return result
        return self.tensors(self.apply(op, *self.views([args, kwargs])))

    def view_of(self, tensor: Tensor) -> View:
        if not isinstance(tensor, Recorded) and tensor._is_zerotensor():
            return self.view_of(self.run(aten.zeros.default, [list(tensor.shape)], {"dtype": tensor.dtype}))
        if not isinstance(tensor, Recorded):
            return self.held.view(tensor)
        if tensor.recorder is self:
            return tensor.seen
        if tensor.recorder.varies(tensor.seen.cell.value):
            problem = "it uses a tensor that an earlier call computed and left in a cache or a global variable"
            raise effect(problem, "Keep state in a buffer of the model, and write that in place.")
        view = self.constant(tensor.recorder.example_value(tensor))
        view.cell.unwritable = "an earlier call made"
        return view

    def views(self, value: Any) -> Any:
        return mapped(lambda x: self.view_of(x) if isinstance(x, Tensor) else x, value)

    def tensors(self, value: Any) -> Any:
        return mapped(lambda x: Recorded(self, x) if isinstance(x, View) else x, value)

    def read(self, view: View) -> fx.Node:
        self.layouts.read(view)
        return self.cells.read(view)

    def write(self, view: View, value: fx.Node) -> None:
        self.layouts.written(view)
        self.cells.write(view, value)

    def constant(self, tensor: Tensor) -> View:
        if not has_values(tensor):
            raise effect("it makes a tensor from Python data on the meta device, which loses the data", "Use the CPU.")
        view, node = new_cell(self.tape, self.cells, tensor, known=True)
        view.cell.laid_out_by = frozenset()
        with for_real():
            self.constants[node] = tensor.detach().clone()
            node.meta["digest"] = digest_of(tensor)
        return view

    def apply(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Records an op that writes nothing. It takes and gives views."""
        operands = [x for x in leaves([args, kwargs]) if isinstance(x, View)]
        if any(tag in op.tags for tag in _BY_VALUES) and self._are_known(operands) and op is not aten.index.Tensor:
            return self._computed(op, args, kwargs, self._known_value)
        draw = None
        if torch.Tag.nondeterministic_seeded in op.tags:
            given = variants.by_name(op, args, kwargs)
            if is_random(op, given) and (draw := self.draws.fresh(given.get("generator"))) is None:
                if (result := self._seeded(op, args, kwargs, operands)) is not None:
                    return result
                draw = Draw(int(torch.randint(1 << 62, (), generator=given.get("generator"))), is_seeded=True)
            args, kwargs = mapped(lambda x: None if isinstance(x, torch.Generator) else x, [args, kwargs])
        try:
            inferred = self.shapes.infer(op, args, kwargs)
        except RuntimeError:
            if not self.knows_all or variants.is_view(op):
                raise
            return self._computed(op, args, kwargs, self._known_value)  # Not every kernel has a fake one.
        node = self.tape.call(op, mapped(self._operand, args), mapped(self._operand, kwargs), inferred.results)
        if draw:
            node.meta.update(draw=draw, known=self.knows_all and node.meta["known"])
        if inferred.results is None:
            if op.namespace != "aten":
                raise effect(f"{op_name(op)} is called for its side effects", "Move it out of the model.")
            self.tape.assertions.append(node)
        return self._results(op, node, operands)

    def _operand(self, x: Any) -> Any:
        if isinstance(x, View):
            return self.read(x)
        return self.numbers.node(x) if isinstance(x, SYMBOLS) else x

    def _results(self, op: Any, node: fx.Node, operands: Sequence[View]) -> Any:
        example = node.meta["val"]
        if isinstance(example, list | tuple):
            return [self._results(op, self.tape.item(node, index), operands) for index in range(len(example))]
        if isinstance(example, SYMBOLS):
            raise data_dependent()
        if not isinstance(example, Tensor):
            return example
        geometry, is_computed = geometry_of(example), not is_placed(example)
        if geometry:
            node.meta["val"] = self.tape.example(geometry)
        elif example.layout is torch.strided:
            for each in node, *(node.all_input_nodes if node.target is operator.getitem else ()):
                each.meta["dynamic"] = True
            self.numbers.bind_sizes(node)
            self.varying.seen()
        if variants.is_view(op):
            return self._view(node, operands[0], geometry, is_computed=is_computed)
        if geometry and geometry.repeats:
            geometry = Geometry.dense(geometry.shape, geometry.dtype)
        view = self.cells.new(node, geometry and geometry._replace(offset=0))
        self.layouts.follow(op, operands, view)
        return view

    def _view(self, node: fx.Node, base: View, geometry: Geometry | None, *, is_computed: bool) -> View:
        if geometry is None or base.geometry is None or is_computed:
            return self.cells.derived(base, node, geometry and geometry._replace(offset=0))
        shift = base.geometry.offset * base.geometry.dtype.itemsize // geometry.dtype.itemsize
        view = base._replace(geometry=geometry._replace(offset=geometry.offset + shift))
        self.cells.note(view, node)
        return view

    def _stays_whole(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if not variants.may_stay_whole(op) or (depends_on_data([args, kwargs]) and handler_of(op) is None):
            return False
        try:
            inferred = self.shapes.infer(op, *self.views([args, kwargs]))
        except NEEDS_VALUES:
            return False  # Its parts may turn out to be known.
        return not inferred.is_aliased and (is_static(inferred.results) or handler_of(op) is not None)

    def _seeded(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], operands: Sequence[View]) -> Any:
        """Eager PyTorch's own numbers, where they are the same in every call."""

        def ones(view: View) -> Tensor:
            assert view.geometry
            with for_real():
                return torch.empty_strided(*view.geometry[:2], dtype=view.geometry.dtype, device=_CPU).fill_(1)

        if op is aten.native_dropout.default:
            factors, mask = self._computed(op, args, kwargs, ones)
            return [self.apply(aten.mul.Tensor, [args[0], factors], {}), mask]
        if op in IGNORES_VALUES or op.overloadpacket in IGNORES_VALUES:
            return self._computed(op, args, kwargs, ones)
        return self._computed(op, args, kwargs, self._known_value) if self._are_known(operands) else None

    def _computed(self, op: Any, args: Any, kwargs: Any, value_of: Callable[[View], Tensor]) -> Any:
        args, kwargs = mapped(lambda x: value_of(x) if isinstance(x, View) else x, [args, kwargs])
        with for_real():
            results = op(*args, **kwargs)
        return mapped(lambda x: self.constant(x) if isinstance(x, Tensor) else x, results)

    def _note_training_mode(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.in_training_mode or not (torch.Tag.nondeterministic_seeded in op.tags or "batch_norm" in op.name()):
            return
        given = variants.by_name(op, args, kwargs)
        drops = given.get("dropout_p") or (given.get("train") and (given.get("p") or given.get("dropout")))
        if drops or (given.get("training") and given.get("running_mean") is not None):
            result = "drop values at random" if drops else "use the batch's own statistics"
            self.in_training_mode = source_from(op_name(op), self.tape.credit), result

    # Values

    def varies(self, node: fx.Node) -> bool:
        """Whether it depends on an argument, on state or on chance. A weight does not vary."""
        changing = {held.node for held in self.held.by_cell.values() if held.is_state}
        return any(x in self.inputs or x in changing or "draw" in x.meta for x in cone([node]))

    def placeholders(self) -> dict[fx.Node, Tensor]:
        return {each.node: each.tensor for each in self.held.by_cell.values()} | self.inputs | self.constants

    def example_value(self, tensor: Recorded) -> Any:
        with for_real():
            return self._evaluate(self.cells.read(tensor.seen))

    def value(self, tensor: Tensor) -> Tensor | None:
        """The real tensor, if no call could change it."""
        with torch._C.DisableTorchFunction():
            view = self.view_of(tensor)
            return self._known_value(view) if self._are_known([view]) else None

    def required_value(self, tensor: Recorded) -> Any:
        value = self.value(tensor) if self.is_recording else self.example_value(tensor)
        if value is None:
            raise data_dependent()
        return value

    def _are_known(self, views: Sequence[View]) -> bool:
        return all(_is_empty(view) or self.cells.read(view).meta["known"] for view in views)

    def _known_value(self, view: View) -> Any:
        if view.geometry and _is_empty(view):
            with for_real():
                return torch.empty(view.geometry.shape, dtype=view.geometry.dtype, device=_CPU)
        node = self.read(view)
        self.tape.locate()
        for source in cone([node], self._values.__contains__):
            if source.op == "placeholder":
                self.consulted.setdefault(source, self.tape.credit["place"])
                self.needed_values += [self.tape.credit["place"]] if source in self.inputs else []
        with for_real():
            return self._evaluate(node)

    def _evaluate(self, node: fx.Node) -> Any:
        if node not in self._values:
            given = self.placeholders()
            wanted = {value for cell in self.cells.alive for value in cell.contents.views.values()}
            values = given | self._values
            evaluate([node], values, self.tape.bodies, wanted)
            self._values = {x: value for x, value in values.items() if x is node or (x in wanted and x not in given)}
        return self._values[node]

    # What a `Recorded` is asked outside dispatch

    def truth(self, tensor: Recorded, frame: FrameType) -> bool:
        if self.is_recording and tensor.numel() == 1 and self.value(tensor) is None:
            expected = expected_truth(frame)
            if expected is not None:
                torch._assert_async(tensor if expected else tensor.logical_not(), FAILED)
                return expected
            if (answer := self.numbers.tests.truth(self.cells.read(tensor.seen))) is not None:
                return answer
        return tensor.converted(bool)

    def to_list(self, tensor: Recorded) -> Any:
        if not self.is_recording or self.value(tensor) is not None:
            return tensor.converted(Tensor.tolist)
        return [part.tolist() for part in tensor.unbind()] if tensor.ndim else tensor.item()

    def assign_data(self, tensor: Tensor, value: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            view = self.view_of(value)
            self.assigned_at[view.cell] = user_place()
            if isinstance(tensor, Recorded):
                tensor.show(view)
            elif view.geometry and (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
                self.held.assigned[id(tensor)] = tensor, view
            else:
                problem = f"it gives {self.held.name_of(tensor)} another shape or type through .data"
                raise effect(problem, "Do that before tracing; for a lazy module, call it once.")
