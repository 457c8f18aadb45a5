"""Partitions a legalised graph into kernels, in one walk from its outputs to its inputs.

When the walk reaches a node, every demand for its elements is known. The node is computed inside the earliest kernel
that demands it if it fits there, and otherwise gets a kernel of its own. Later kernels load it from HBM.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from ranvier.base.affine import Affine, row_major
from ranvier.errors import InternalError
from ranvier.graph import build, ops
from ranvier.graph.ir import Graph, Node, beneath_reshapes, ordered
from ranvier.kernel import ir
from ranvier.kernel.canonical import merge_axes
from ranvier.kernel.fuse.centres import can_centre, expect_rows, fuse_reduction
from ranvier.kernel.fuse.draft import Draft, Role, Use, Write
from ranvier.kernel.fuse.traits import Traits
from ranvier.kernel.ir import Kind
from ranvier.kernel.space import covers, view_walk
from ranvier.kernel.steps import Block, Control, Run, Tensor
from ranvier.target import MX_SCALES_PER_QUADRANT, QUADRANT

KERNEL_VALUES_MAX = 64
KERNEL_STORES_MAX = 8
GATHERED_ROW_BYTES_MIN = 512
INTERLEAVED_BYTES = 64
"""Parts that are joined more finely than this may be stored apart, and interleaved on chip by their reader."""
INTERLEAVED_MIN = 4096
SHARED_KERNEL_MIN = 256
"""A smaller kernel is not worth another one that only lets it be shared."""

_REDUCTIONS = (ops.Reduce, ops.ReduceWindow, ops.Dot, ops.Conv, ops.Attend)
_CONTROLS = (ops.Repeat, ops.While, ops.If, ops.Custom)
_APPLY = {(fn, any_zero): ir.Apply(fn, any_zero) for fn in ops.Chip for any_zero in (False, True)}
"""Kernels that share these objects are compared quickly."""


def fuse(graph: Graph, aliases: Mapping[int, int], *, nested: bool = False) -> Block:
    """`aliases` maps outputs to the parameters that they replace, which may be overwritten."""
    return _Fusion(graph, aliases, nested).block()


class _Fusion:
    def __init__(self, graph: Graph, aliases: Mapping[int, int], nested: bool) -> None:
        self.graph, self.aliases, self.nested = graph, aliases, nested
        self.traits = Traits(graph)
        self.demands: dict[Node, list[Use]] = defaultdict(list)
        self.tensors: dict[Node, Tensor] = {}
        self.row_major: set[Tensor] = set()
        """Tensors that the host or an indirect DMA addresses."""
        self.needed_at: dict[Tensor, int] = {}
        """The earliest position at which each of those is read."""
        self.drafts: list[Draft] = []
        self.controls: list[tuple[tuple[int, int], Control]] = []
        self.results: dict[Node, dict[int, Tensor]] = defaultdict(dict)
        self.table_copies: list[Draft] = []
        self.position = len(graph.nodes)

    def block(self) -> Block:
        outputs: list[Tensor] = []
        for number, node in enumerate(self.graph.outputs):
            tensor = self._copy(node) if _is_interleaved(node) else self._in_hbm(node)
            outputs.append(self._copy(node) if self._needs_own_tensor(number, node, tensor in outputs) else tensor)
        for node in reversed(_in_order(self.graph)):
            self.position -= 1
            if node.size:
                self._visit(node)
        parameters = tuple(self._in_hbm(parameter) for parameter in self.graph.parameters)
        self.drafts.sort(key=lambda draft: draft.position)
        donated = set(self.aliases.values())
        kept = [tensor for number, tensor in enumerate(parameters) if number not in donated]
        stand_ins = self._update_in_place({*kept, *outputs})
        canonical = cache(merge_axes)  # Equal layers get one object, which later passes then need not compare.
        steps: list[tuple[tuple[int, int], Run | Control]] = []
        steps += [(draft.position, draft.finish(stand_ins, canonical)) for draft in self.drafts]
        for position, control in self.controls:
            arguments = tuple(stand_ins.get(tensor, tensor) for tensor in control.arguments)
            steps.append((position, Control(control.op, control.blocks, arguments, control.results)))
        steps.sort(key=lambda step: step[0])
        results = tuple(stand_ins.get(tensor, tensor) for tensor in outputs)
        return Block(parameters, tuple(step for _, step in steps), results, frozenset(self.row_major))

    def _needs_own_tensor(self, number: int, node: Node, repeated: bool) -> bool:
        """The values that a loop carries, or that replace donated ones, never share a tensor."""
        if not (self.nested or self.aliases) or node.size == 0:
            return False
        source = beneath_reshapes(node)
        if isinstance(source.op, ops.Parameter):
            return repeated or source.op.index != self.aliases.get(number)
        return repeated or isinstance(source.op, ops.Prepared | ops.Constant)

    def _tensor(self, node: Node) -> Tensor:
        if node not in self.tensors:
            recipe = node.op.recipe if isinstance(node.op, ops.Prepared) else None
            recipe = node if isinstance(node.op, ops.Constant) else recipe
            nibbles = isinstance(node.op, ops.Prepared) and node.op.nibbles
            self.tensors[node] = Tensor(node.size, node.dtype, node.source, recipe, _name(node), nibbles)
        return self.tensors[node]

    def _in_hbm(self, node: Node) -> Tensor:
        """Requires `node` to be stored whole and in row-major order."""
        tensor = self._tensor(beneath_reshapes(node))
        self.row_major.add(tensor)
        self.needed_at[tensor] = self.position
        return tensor

    def _copy(self, node: Node) -> Tensor:
        tensor = Tensor(node.size, node.dtype, node.source)
        self.row_major.add(tensor)
        self._store(node, tensor, [(1, node.size)], 0)
        return tensor

    def _demand(self, user: Use | Draft, node: Node, index: Affine, role: Role) -> Use:
        use = Use(user if isinstance(user, Draft) else user.draft, index, role, node.dtype)
        self.demands[node].append(use)
        return use

    def _draft(self, size: int, origin: Node) -> Draft:
        draft = Draft((self.position, len(self.drafts)), size, sources=[origin.source])
        self.drafts.append(draft)
        return draft

    def _store(self, node: Node, tensor: Tensor, dims: Sequence[tuple[int, int]], offset: int) -> Draft:
        """A kernel that writes `node`, repeated if it is a scalar, along a strided walk through `tensor`."""
        draft = self._draft(math.prod(count for _, count in dims), node)
        index = draft.space.walk(draft.root, dims, offset)
        assert index is not None
        value = self._demand(draft, node, draft.root if node.size > 1 else Affine(), Role.BODY)
        draft.writes.append(Write(tensor, index, value))
        return draft

    def _visit(self, node: Node) -> None:
        op = node.op
        uses = _distinct(self.demands.pop(node, []))
        if node in self.traits.apart:
            self._load(node, uses)
            uses = []
            if node in self.traits.kept_whole:
                self.row_major.add(self._tensor(node))
        if node in self.traits.singled_out:
            uses = [use for use in uses if use.draft.size >= SHARED_KERNEL_MIN or not self._compute(use, node)]
        elif isinstance(op, ops.Transpose) and uses[1:] and not _all_see_through(uses, node):
            pass  # It is stored for one use, so the others need not have its operand stored too.
        elif isinstance(op, (ops.View, ops.Iota)) or node in self.traits.repeatable or _is_literal(node):
            uses = [use for use in uses if not self._compute(use, node)]
        elif uses and isinstance(op, (ops.Native, *_REDUCTIONS)) and self._fuse_into_earliest(node, uses):
            uses = [use for use in uses if use.op is None]
            self._load(node, uses)
            return
        elif isinstance(op, ops.Gather) and len(uses) == 1 and self._read_in_place(uses[0], node, op):
            return
        self._load(node, uses)
        if isinstance(op, _CONTROLS):
            self._control(node, op)
        elif node in self.tensors:
            self._materialise(node, self.tensors[node])

    def _load(self, node: Node, uses: list[Use]) -> None:
        for use in uses:
            use.tensor = self._tensor(node)
            use.draft.answered.append(use)

    def _read_in_place(self, use: Use, node: Node, op: ops.Gather) -> bool:
        """A product loads long rows straight from their table, as it does an expert's weights or a cache's pages."""
        draft, (table, index), length = use.draft, node.args, node.shape[1]
        is_operand = use.role is Role.OPERAND and draft.kind in (Kind.MATMUL, Kind.ATTENTION)
        if not is_operand or node in self.tensors or length * node.dtype.bytes < GATHERED_ROW_BYTES_MIN:
            return False
        parts = draft.space.divmod(use.index, length)
        if parts is None or min(parts[1].terms.values(), default=0) != 1:
            return False
        row = Use(draft, parts[0], Role.ADDRESS, index.dtype, tensor=self._in_hbm(index))
        use.same_as = Use(draft, parts[1], use.role, node.dtype, None, (row,), self._in_hbm(table), op.pitch)
        draft.answered += [use.same_as, row]
        draft.sources.append(node.source)
        return True

    def _fuse_into_earliest(self, node: Node, uses: list[Use]) -> bool:
        use = min(uses, key=lambda use: use.draft.position) if uses[1:] else uses[0]
        draft = use.draft
        if uses[1:] and any(other.draft is draft and other is not use for other in uses):
            return False
        if node in self.tensors and draft.position[0] >= self.needed_at.get(self.tensors[node], math.inf):
            return False
        shared = len(uses) > 1 or node in self.tensors
        if shared and node in self.traits.yielding and draft.size == node.size and draft.kind is Kind.ELEMENTWISE:
            return False
        is_summed = draft.kind is Kind.ROWS and draft.size < node.size
        if shared and is_summed and self.traits.normalised.get(node, draft.size) != draft.size:
            return False  # In a sum over other rows, it would be parted from the statistics that it needs.
        if shared and node in self.traits.normalised and draft.kind in (Kind.MATMUL, Kind.CONVOLUTION):
            return False  # Likewise, and its operand would have to be stored as well.
        if shared and node in self.traits.row_length:
            expect_rows(use, node.size, self.traits.row_length[node])
        if shared and not _can_store(use, node):
            return False
        if isinstance(node.op, ops.Native) and not self._belongs(use, node):
            return False
        if not self._compute(use, node):
            return False
        if shared:
            draft.writes.append(Write(self._tensor(node), use.index, use))
        return True

    def _belongs(self, use: Use, node: Node) -> bool:
        if use.role is Role.OPERAND:
            return node in self.traits.scaled
        if use.role is Role.HALO:
            return node in self.traits.adjusted
        if use.role is Role.POOLED:
            return node in self.traits.pooled
        return node not in self.traits.epilogue or use.role is Role.SCORES or can_centre(use, node)

    def _compute(self, use: Use, node: Node) -> bool:
        """Answers `use` with `node`'s own op, if its kernel can take that."""
        op, draft = node.op, use.draft
        if isinstance(op, ops.View):
            index = use.index if isinstance(op, ops.Reshape) else draft.space.walk(use.index, *view_walk(node))
            if index is not None:
                use.same_as = self._demand(use, node.args[0], index, use.role)
            return index is not None
        if isinstance(op, ops.Constant):
            use.op = ir.Literal(repr(build.splat_value(node)))
        elif isinstance(op, ops.Iota):
            index = draft.space.walk(use.index, [(int(axis == op.axis), n) for axis, n in enumerate(node.shape)])
            if index is None:
                return False
            use.op = ir.Index(index)
        elif len(draft.answered) >= KERNEL_VALUES_MAX:
            return False
        elif isinstance(op, (ops.Native, ops.Bitcast)):
            use.op = _APPLY[op.fn, node in self.traits.twins] if isinstance(op, ops.Native) else ir.Reinterpret()
            use.args = tuple([self._demand(draft, arg, use.index, use.role) for arg in node.args])
        elif not fuse_reduction(use, node, self._demand, self.traits.pooled):
            return False
        draft.answered += [use, *[arg for arg in use.args if arg.op]]
        if isinstance(op, (ops.Dot, ops.Conv, ops.Attend)) and op.precise:
            draft.precise = True
        if use.args:
            draft.sources.append(node.source)
        return True

    def _materialise(self, node: Node, tensor: Tensor) -> None:
        op = node.op
        if isinstance(op, ops.Result):
            self.row_major.add(tensor)
            self.results[node.args[0]][op.index] = tensor
        elif isinstance(op, ops.Concatenate):
            self._concatenate(node, tensor, row_major(node.shape), 0)
        elif isinstance(op, ops.Pad):
            self._pad(node, op, tensor)
        elif isinstance(op, (ops.Gather, ops.Scatter)):
            self._indirect(node, op, tensor)
        elif isinstance(op, (ops.Largest, ops.Pick, ops.Scan)):
            self._selection(node, tensor)
        elif isinstance(op, ops.ScaledDot):
            self._scaled_dot(node, op, tensor)
        elif isinstance(op, ops.Collective):
            self._collective(node, op, tensor)
        elif not isinstance(op, (ops.Parameter, ops.Prepared, ops.Constant)):
            draft = self._draft(node.size, node)
            use = Use(draft, draft.root, Role.BODY, node.dtype)
            draft.writes.append(Write(tensor, draft.root, use))
            known = isinstance(op, (ops.View, ops.Iota, ops.Native, ops.Bitcast, *_REDUCTIONS))
            if not (known and self._compute(use, node)):
                raise InternalError("internal", f"no kernel computes {node!r}, from {node.source}")

    def _concatenate(self, node: Node, tensor: Tensor, strides: Sequence[int], offset: int) -> None:
        """A part that is itself joined, and has no other use, needs no tensor of its own."""
        assert isinstance(node.op, ops.Concatenate)
        for part in node.args:
            if part in self.traits.nested:
                self._concatenate(part, tensor, strides, offset)
            else:
                self._store(part, tensor, list(zip(strides, part.shape, strict=True)), offset).sources = [node.source]
            offset += part.shape[node.op.axis] * strides[node.op.axis]

    def _pad(self, node: Node, op: ops.Pad, tensor: Tensor) -> None:
        """Fills the borders, or all of the tensor if they are thin or many, and writes the operand between them."""
        inside, fill = node.args
        strides = row_major(node.shape)
        padded = [axis for axis in range(node.rank) if inside.shape[axis] != node.shape[axis]]
        if any(op.interior) or strides[padded[-1]] < 128:
            self._store(fill, tensor, [(1, node.size)], 0).sources = [node.source]
        else:
            shape, offset = list(node.shape), 0
            for axis in padded:
                end = op.low[axis] + inside.shape[axis]
                for start, stop in (0, op.low[axis]), (end, node.shape[axis]):
                    if stop > start:
                        shape[axis] = stop - start
                        dims = list(zip(strides, shape, strict=True))
                        self._store(fill, tensor, dims, offset + start * strides[axis]).sources = [node.source]
                shape[axis] = inside.shape[axis]
                offset += op.low[axis] * strides[axis]
        steps = [stride * (gap + 1) for stride, gap in zip(strides, op.interior, strict=True)]
        first = sum(low * stride for low, stride in zip(op.low, strides, strict=True))
        self._store(inside, tensor, list(zip(steps, inside.shape, strict=True)), first).sources = [node.source]

    def _indirect(self, node: Node, op: ops.Gather | ops.Scatter, tensor: Tensor) -> None:
        table, index, *updates = node.args
        rows = updates[0] if updates else node
        self.row_major.add(tensor)
        if updates:
            self.table_copies.append(self._store(table, tensor, [(1, table.size)], 0))
            if places := _evenly_spaced(index, table.size // op.pitch):
                first, step = (op.pitch * place for place in places)
                self._store(rows, tensor, [(step, index.size), (1, rows.shape[1])], first).sources = [node.source]
                return
        draft = self._draft(rows.size, node)
        draft.kind = Kind.SCATTER if updates else Kind.GATHER
        parts = draft.space.divmod(draft.root, rows.shape[1])
        assert parts is not None
        row = self._demand(draft, index, parts[0], Role.ADDRESS)
        if updates:
            draft.writes.append(
                Write(tensor, parts[1], self._demand(draft, rows, draft.root, Role.ADDRESS), row, op.pitch)
            )
        else:
            load = Use(draft, parts[1], Role.BODY, node.dtype, None, (row,), self._in_hbm(table), op.pitch)
            draft.answered.append(load)
            draft.writes.append(Write(tensor, draft.root, load))

    def _selection(self, node: Node, tensor: Tensor) -> None:
        """No layout may reorder the result, or the source of a pick or a scan: their order is their meaning."""
        self.row_major.add(tensor)
        draft, source = self._draft(node.size, node), node.args[0]
        parts = draft.space.divmod(draft.root, node.shape[1])
        assert parts is not None
        draft.kind, draft.along, column = Kind.SELECTION, parts[1], draft.space.fresh(source.shape[1])
        element, over = parts[0] * source.shape[1] + column, draft.space.axes(column)
        use = Use(draft, draft.root, Role.BODY, node.dtype)
        draft.answered.append(use)
        draft.writes.append(Write(tensor, draft.root, use))
        if isinstance(node.op, ops.Largest):
            use.op, use.args = ir.Largest(over, draft.axes), (self._demand(draft, source, element, Role.ADDRESS),)
            return
        table = Use(draft, element, Role.ADDRESS, node.dtype, tensor=self._in_hbm(source))
        draft.answered.append(table)
        if isinstance(node.op, ops.Scan):
            use.op, use.args = ir.Scan(node.op.fn, over, draft.axes), (table,)
        else:
            use.op = ir.Pick(over, draft.axes)
            use.args = table, self._demand(draft, node.args[1], draft.root, Role.ADDRESS)

    def _scaled_dot(self, node: Node, op: ops.ScaledDot, tensor: Tensor) -> None:
        """The instruction fixes which rows lie on which partitions, so no layout may reorder an operand."""
        self.row_major.add(tensor)
        draft = self._draft(node.size, node)
        parts = draft.space.divmod(draft.root, node.shape[1])
        assert parts is not None
        draft.kind, draft.along = Kind.MICROSCALED, parts[0]
        group, place = draft.space.fresh(node.args[0].shape[0] // QUADRANT), draft.space.fresh(QUADRANT)
        args = []
        # A quadrant wants its four scales on its first partitions. What follows them is loaded too, and ignored.
        pitches = QUADRANT, QUADRANT, MX_SCALES_PER_QUADRANT, MX_SCALES_PER_QUADRANT
        for operand, column, pitch in zip(node.args, parts * 2, pitches, strict=True):
            index = (group * pitch + place) * operand.shape[1] + column
            args.append(Use(draft, index, Role.OPERAND, operand.dtype, tensor=self._in_hbm(operand)))
        over = draft.space.axes(group) + draft.space.axes(place)
        product = ir.ScaledContract(over, draft.axes, (op.left, op.right))
        use = Use(draft, draft.root, Role.BODY, node.dtype, product, tuple(args))
        draft.answered += [use, *args]
        draft.writes.append(Write(tensor, draft.root, use))

    def _collective(self, node: Node, op: ops.Collective, tensor: Tensor) -> None:
        self.row_major.add(tensor)
        draft = self._draft(node.size, node)
        draft.kind = Kind.COLLECTIVE
        sent = Use(draft, Affine(), Role.BODY, node.dtype, tensor=self._in_hbm(node.args[0]))
        draft.answered += [Use(draft, draft.root, Role.BODY, node.dtype, op, (sent,)), sent]
        draft.writes.append(Write(tensor, draft.root, draft.answered[0]))

    def _control(self, node: Node, op: ops.Repeat | ops.While | ops.If | ops.Custom) -> None:
        """A loop owns the values that it changes, so it starts from copies of them."""
        blocks: tuple[Block, ...]
        like: Sequence[Node]
        changed: set[int]
        if isinstance(op, ops.Custom):
            blocks, like, changed = (), build.custom(op.kernel, node.args), set()
        elif isinstance(op, ops.If):
            blocks = fuse(op.then, {}, nested=True), fuse(op.otherwise, {}, nested=True)
            like, changed = op.then.outputs, set()
        else:
            like = op.body.outputs
            changed = {number for number, x in enumerate(like) if beneath_reshapes(x) is not op.body.parameters[number]}
            body = fuse(op.body, {number: number for number in range(len(like))}, nested=True)
            blocks = (fuse(op.condition, {}), body) if isinstance(op, ops.While) else (body,)
        arguments: list[Tensor] = []
        for number, arg in enumerate(node.args):
            own = arg.size and (number in changed or self.tensors.get(beneath_reshapes(arg)) in arguments)
            arguments.append(self._copy(arg) if own else self._in_hbm(arg))
        results = [
            self.results[node].get(number) or Tensor(x.size, x.dtype, node.source) for number, x in enumerate(like)
        ]
        self.controls.append(((self.position, len(self.drafts)), Control(op, blocks, tuple(arguments), tuple(results))))

    def _update_in_place(self, preserved: set[Tensor]) -> dict[Tensor, Tensor]:
        """Drops a scatter's copy of its table where nothing reads the original afterwards."""
        last_read = {use.tensor: draft.position for draft in self.drafts for use in draft.loads()}
        for _, control in self.controls:
            preserved.update(control.arguments, control.results)
        stand_ins: dict[Tensor, Tensor] = {}
        for draft in sorted(self.table_copies, key=lambda draft: draft.position):
            use, table = draft.answered[0], draft.answered[0].tensor
            whole = len(draft.answered) == 1 and draft.space.resolve(use.index) == draft.space.resolve(draft.root)
            if not (table and whole and table.size == draft.size) or table.recipe or table in preserved:
                continue
            if last_read[table] == draft.position:
                self.row_major.add(table)
                stand_ins[draft.writes[0].tensor] = stand_ins.get(table, table)
                self.drafts.remove(draft)
        return stand_ins


def _in_order(graph: Graph) -> list[Node]:
    """Outputs that a product leads to come as soon as they can, as each weight's gradient should.

    Otherwise what they are made from would have to be kept until the deepest output is done.
    """
    if len(graph.outputs) == 1:
        return graph.nodes
    after_product: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Dot | ops.Conv) or not after_product.isdisjoint(node.args):
            after_product.add(node)
    shallowest_first = iter(sorted(filter(after_product.__contains__, graph.outputs), key=lambda node: node.depth))
    return ordered([next(shallowest_first) if node in after_product else node for node in graph.outputs])


def _name(node: Node) -> str:
    """What the model calls a parameter, or the weight from which a prepared tensor is made."""
    if isinstance(node.op, ops.Prepared):
        node = node.op.recipe
        while node.args:
            node = node.args[0]
    return node.op.name if isinstance(node.op, (ops.Parameter, ops.Weight)) else ""


def _is_interleaved(node: Node) -> bool:
    """Parts that alternate finely are stored apart, and a copy joins them on chip, so that no transfer is short."""
    joined = beneath_reshapes(node)
    if not isinstance(joined.op, ops.Concatenate):
        return False
    period = math.prod(joined.shape[joined.op.axis :])
    return period * joined.dtype.bytes <= INTERLEAVED_BYTES and joined.size >= INTERLEAVED_MIN


def _evenly_spaced(index: Node, end: int) -> tuple[int, int] | None:
    """The first of some known rows and their distance, if a plain store can write them all."""
    if not isinstance(index.op, ops.Constant):
        return None
    rows = build.constant_value(index).tolist()
    step = rows[1] - rows[0] if rows[1:] else 1
    return (rows[0], step) if step > 0 and rows[-1] < end and rows == list(range(rows[0], rows[-1] + 1, step)) else None


def _all_see_through(uses: Sequence[Use], view: Node) -> bool:
    return all(use.draft.space.walk(use.index, *view_walk(view)) is not None for use in uses)


def _is_literal(node: Node) -> bool:
    return isinstance(node.op, ops.Constant) and node.size == 1


def _distinct(uses: list[Use]) -> list[Use]:
    """Merges the demands for one element in one place."""
    if len(uses) < 2:
        return uses
    first: dict[tuple[Draft, Role, Affine], Use] = {}
    for use in uses:
        twin = first.setdefault((use.draft, use.role, use.draft.space.resolve(use.index)), use)
        if twin is not use:
            use.same_as = twin
    return list(first.values())


def _can_store(use: Use, node: Node) -> bool:
    """Whether the kernel computes each element of `node` exactly once, and so could store it for later kernels."""
    draft = use.draft
    index = draft.space.resolve(use.index)
    if use.role is not Role.BODY or len(draft.writes) >= KERNEL_STORES_MAX or not covers(index, node.size):
        return False
    axes, along = set(draft.axes), set(draft.space.axes(draft.along) if draft.along else ())
    return set(index.terms) in ((axes | along, axes - along) if draft.kind is Kind.ROWS else (axes,))
