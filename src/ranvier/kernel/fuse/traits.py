"""What fusion wants to know of an element-wise node before it has seen that node's producers."""

from collections import Counter

from ranvier.base.dtypes import DType
from ranvier.graph import ops
from ranvier.graph.ir import Graph, Node, beneath_reshapes
from ranvier.kernel.fuse.narrow import pooled_layers, spread_features, thin_images

GENERATED_OPS_MAX = 6
REPEATS_MIN = 64
"""A tensor that is broadcast this many times costs next to nothing to load, as the rows and columns of a mask do."""
SCALE_REPEATS_MIN = 8
SINGLED_OUT_MIN = 24
SPREAD_MIN = 4096
SPREAD_STEPS_MAX = 8
"""A longer run of steps over so many elements is not repeated in every partition that reads its result."""
MASK_REPEATS_MIN = 4
MASK_MAX = 1 << 26

_POINTWISE = (ops.Native, ops.Bitcast)
_COPY = ops.Native(ops.Chip.COPY)
_ADDING = (ops.Native(ops.Chip.ADD), _COPY)
_CONTRACTIONS = (ops.Dot, ops.Conv, ops.Attend)


class Traits:
    def __init__(self, graph: Graph) -> None:
        self.repeatable: set[Node] = set()
        """Cheaper to compute in each kernel that needs it than to store."""
        self.epilogue: set[Node] = set()
        """The only way out of a contraction, so free to compute as that leaves PSUM."""
        self.scaled: set[Node] = set()
        """A function of one tensor that is in HBM anyway and of scalars, so fit to be part of a matmul's load."""
        self.adjusted: set[Node] = set()
        """The same, but of broadcast tensors too: fit to be part of a halo's load."""
        self.twins: set[Node] = set()
        """A narrow copy, for products alone, of a value that is needed wide too. One kernel stores both."""
        self.singled_out: set[Node] = set()
        """One of many elements of a vector. In a tensor of its own, it lets kernels that differ only in it be equal."""
        self.yielding: set[Node] = set()
        """The end of a contraction that is stored anyway, where another that need not be could take its kernel."""
        self.apart, self.kept_whole = thin_images(graph)
        """Cheaper to load than to compute for each of its repeats, as a mask for several heads is."""
        self.apart |= spread_features(graph)
        self._from_data: set[Node] = set()
        """Not made of positions and single numbers alone, as a band is."""
        self._twinned: set[Node] = set()
        self.normalised: dict[Node, int] = {}
        """For what is computed element-wise from statistics of its rows, how many rows there are."""
        self.row_length: dict[Node, int] = {}
        """For a statistic of some rows, or a function of one, the length of those rows."""

        self._users = Counter(arg for node in graph.nodes for arg in set(node.args))
        self._users.update(graph.outputs)
        self.pooled = pooled_layers(graph, self._users)
        """A narrow convolution, or a step after it, that only a pooling reads. The pooling's kernel computes it."""
        self.nested = self._nested_parts(graph)
        """A concatenation that is only a part of another."""
        self._wanted_otherwise = set(graph.outputs)
        """The nodes that something other than a product reads, directly or through views."""
        for node in reversed(graph.nodes):
            if isinstance(node.op, ops.View):
                self._wanted_otherwise.update(node.args if node in self._wanted_otherwise else ())
            elif not isinstance(node.op, _CONTRACTIONS):
                self._wanted_otherwise.update(node.args)
            elif isinstance(node.op, ops.Attend):
                self._wanted_otherwise.add(node.args[0])
        self._generated: dict[Node, int] = {}
        """Ops that it takes to compute a node from iotas, scalars and widely broadcast tensors."""
        self._steps: dict[Node, int] = {}
        """The longest run of element-wise steps that ends in a node."""
        self._distinct: dict[Node, int] = {}
        """How many of a node's elements are not repeats."""
        self._stored: set[Node] = set()
        self._decoded: set[Node] = set()
        """Tensors of bytes in HBM, and what is made of them and of repeated scales. Storing it would take more."""
        for node in graph.nodes:
            if not self._from_data.isdisjoint(node.args):
                self._from_data.add(node)
            if isinstance(node.op, ops.View):
                self._view(node)
            elif isinstance(node.op, _POINTWISE):
                self._pointwise(node)
            else:
                self._other(node)

    def _nested_parts(self, graph: Graph) -> set[Node]:
        """Of those that hold no others, so that a long nest is not walked to its bottom."""
        joined = {node for node in graph.nodes if isinstance(node.op, ops.Concatenate)}
        parts = (part for node in joined for part in node.args if node.args.count(part) == 1)
        return {part for part in parts if part in joined and self._users[part] == 1 and joined.isdisjoint(part.args)}

    def _other(self, node: Node) -> None:
        op = node.op
        if isinstance(op, ops.Parameter) or (node.size > 1 and isinstance(op, (ops.Prepared, ops.Constant))):
            self._from_data.add(node)
        elif isinstance(op, ops.Attend):
            self._find_masks(node.args[0], node.args[0].size)
        elif isinstance(op, ops.Reduce):
            self.row_length[node] = node.args[0].size // node.size
        self._distinct[node] = node.size
        if isinstance(op, ops.Iota) or (node.size == 1 and not node.args):
            self._generated[node] = 0
        if isinstance(op, _CONTRACTIONS):
            self.epilogue.add(node)
        elif not isinstance(op, (ops.Reduce, ops.ReduceWindow)):
            self._stored.add(node)
            if node.dtype.bytes == 1 and node.size > 1 and not isinstance(op, ops.Iota):
                self._decoded.add(node)

    def _find_masks(self, term: Node, scores: int, depth: int = 6) -> None:
        term = beneath_reshapes(term)
        if term.op == ops.Native(ops.Chip.SELECT):
            if term in self._from_data and term.size <= min(MASK_MAX, scores // MASK_REPEATS_MIN):
                self.apart.add(term)
        elif depth and (term.op in _ADDING or isinstance(term.op, ops.Broadcast)):
            for arg in term.args:
                self._find_masks(arg, scores, depth - 1)

    def _view(self, node: Node) -> None:
        source = node.args[0]
        if source in self.row_length and isinstance(node.op, ops.Reshape):
            self.row_length[node] = self.row_length[source]
        self._distinct[node] = min(node.size, self._distinct[source])
        if source in self._generated:
            self._generated[node] = self._generated[source]
        elif node.size >= REPEATS_MIN * source.size:
            self._generated[node] = 0
        is_spread = source.size >= SPREAD_MIN and node.size >= REPEATS_MIN * source.size
        if is_spread and self._steps.get(beneath_reshapes(source), 0) > SPREAD_STEPS_MAX:
            self.apart.add(beneath_reshapes(source))
        if node.size == 1 < source.size and source.rank == 1 and self._users[source] >= SINGLED_OUT_MIN:
            self.singled_out.add(node)
        if source in self.row_length and node.size == source.size * self.row_length[source]:
            self.normalised[node] = source.size
        elif source in self.normalised and isinstance(node.op, ops.Reshape):
            self.normalised[node] = self.normalised[source]
        whole = isinstance(node.op, (ops.Reshape, ops.Transpose))
        if whole and source in self.epilogue and self._users[source] == 1:
            self.epilogue.add(node)
        if not whole or self._in_hbm(source):
            self._stored.add(node)
        for trait in self.scaled, self.adjusted, self._decoded:
            if source in trait:
                trait.add(node)

    def _in_hbm(self, node: Node) -> bool:
        return node in self._stored or self._users[node] > 1

    def _is_scale(self, node: Node) -> bool:
        return SCALE_REPEATS_MIN * self._distinct[node] <= node.size

    def _is_twin(self, copy: Node) -> bool:
        (wide,) = copy.args
        computed = isinstance(wide.op, (ops.Native, ops.ReduceWindow, *_CONTRACTIONS)) and wide not in self.repeatable
        narrows = wide.dtype is DType.F32 and copy.dtype in (DType.BF16, DType.F16)
        return narrows and computed and self._users[wide] > 1 and copy not in self._wanted_otherwise

    def _pointwise(self, node: Node) -> None:
        args = set(node.args)
        for arg in node.args:
            if arg in self.row_length:
                self.row_length[node] = self.row_length[arg]
        if node.size >= SPREAD_MIN:
            self._steps[node] = 1 + max([self._steps.get(beneath_reshapes(arg), 0) for arg in args])
        self._distinct[node] = 1 if set(map(self._distinct.__getitem__, args)) == {1} else node.size
        if args <= self._generated.keys():
            cost = 1 + sum(self._generated[arg] for arg in args)
            if cost <= GENERATED_OPS_MAX:
                self._generated[node] = cost
                self.repeatable.add(node)
        copy = node.op == _COPY
        if isinstance(node.op, ops.Bitcast) or (copy and node.dtype.bytes > node.args[0].dtype.bytes):
            self.repeatable.add(node)
        has_own_product = 1 in map(self._users.__getitem__, args & self.epilogue)
        if has_own_product:
            self.epilogue.add(node)
        for arg in args:
            if arg in self.epilogue and self._users[arg] > 1 and (has_own_product or arg.dtype.bytes == 1):
                self.yielding |= {beneath_reshapes(arg)} - self._twinned
            if arg in self.normalised and arg not in self.epilogue:
                self.normalised[node] = self.normalised[arg]
        full = [arg for arg in args if self._distinct[arg] == node.size]
        if copy and self._is_twin(node):
            self.twins.add(node)
            self._twinned.add(beneath_reshapes(node.args[0]))
            return
        if full and self._decoded.issuperset(full) and all(self._is_scale(arg) for arg in args.difference(full)):
            self._decoded.add(node)
            self.scaled.add(node)
        if len(full) == 1:
            if self._in_hbm(full[0]) or full[0] in self.adjusted:
                self.adjusted.add(node)
            scalars = all(arg is full[0] or self._distinct[arg] == 1 for arg in args)
            if scalars and (self._in_hbm(full[0]) or full[0] in self.scaled):
                self.scaled.add(node)
