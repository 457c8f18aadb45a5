"""The same module on XLA's CPU back end, as an independent reference."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ranvier.base.dtypes import Array, DType
from ranvier.errors import InputError, Notice, require_extra
from ranvier.frontends.hlo import xla
from ranvier.frontends.hlo.loading import ModelSource, Module, load
from ranvier.frontends.hlo.ranks import Grid, infer_grid, needs_ranks
from ranvier.frontends.hlo.schema import Proto, local_id
from ranvier.frontends.hlo.values import DTYPES

__all__ = ["Oracle"]


class Oracle:
    """Compiles once, and runs on each call. Arguments and results are flat and logical, as a package's are."""

    def __init__(self, source: ModelSource, *, as_shipped: bool = False) -> None:
        """XLA's fusions for YNNPACK miscompute some dots of broadcasts. `as_shipped` keeps them, for timing XLA."""
        require_extra("jax", "comparing with XLA")
        import jax
        from jaxlib import _jax, xla_client

        module = load(source)
        self._label = module.label
        # With donation XLA would write into the caller's arrays.
        module.proto.ClearField("input_output_alias")
        module.proto.ClearField("buffer_donor")
        _avoid_cpu_faults(module.proto)
        options = _jax.CompileOptions()
        grid = _grid_of(module)
        options.num_replicas = grid.ranks
        if grid.partitions > 1:
            _as_replicas(module, grid)
        # JAX's own client has as many devices as it was started with.
        client = xla_client.make_cpu_client(num_devices=grid.ranks) if grid.ranks > 1 else jax.devices("cpu")[0].client
        self._devices = client.devices()[: grid.ranks]
        options.env_option_overrides = [] if as_shipped else [("xla_cpu_experimental_ynn_fusion_type", "")]
        with self._reporting():
            code = _jax.mlir.hlo_to_stablehlo(module.proto.SerializeToString())
            devices = _jax.DeviceList(tuple(self._devices))
            self._executable = client.compile_and_load(code, devices, options)

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.on_each_rank([arrays] * self.ranks)[0]

    @property
    def ranks(self) -> int:
        return len(self._devices)

    def on_each_rank(self, arguments: Sequence[Sequence[Array]]) -> list[list[Array]]:
        import jax

        everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(self._devices), "ranks"), jax.P())  # type: ignore[no-untyped-call]
        with self._reporting(), jax.enable_x64(True):
            placed = [list(map(jax.device_put, each, self._devices)) for each in zip(*arguments, strict=True)]
            given = [jax.make_array_from_single_device_arrays(each[0].shape, everywhere, each) for each in placed]
            results = self._executable.execute_sharded(given).disassemble_into_single_device_arrays()
            return [[np.asarray(shards[rank]) for shards in results] for rank in range(self.ranks)]

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise InputError(
                "no-reference",
                f"XLA's CPU back end cannot run {self._label}: {xla.summary(str(error))}\n"
                "To check it, export the model for the CPU device, which uses no Neuron custom calls.",
            ) from None


def _grid_of(module: Module) -> Grid:
    instructions = [each for computation in module.proto.computations for each in computation.instructions]
    with warnings.catch_warnings(action="ignore", category=Notice):  # The compiler has given them.
        return infer_grid(instructions, module.grid) if any(map(needs_ranks, instructions)) else Grid(1, 1)


def _as_replicas(module: Module, grid: Grid) -> None:
    """XLA's CPU back end runs partitions only of a module that it partitions itself."""
    ids = {"partition-id": "replica-id", "replica-id": "partition-id"}
    for each in (each for computation in module.proto.computations for each in computation.instructions):
        if each.opcode in ids and grid.replicas > 1:
            problem = f"XLA's CPU back end cannot run {module.label}, which has replicas of partitions"
            raise InputError("no-reference", f"{problem}. Check it with one replica.")
        if each.opcode in ids:
            each.opcode = ids[each.opcode]
        elif each.opcode == "collective-permute":
            pairs = grid.in_ranks(each, [[pair.source, pair.target] for pair in each.source_target_pairs])
            each.ClearField("source_target_pairs")
            for source, target in pairs:
                each.source_target_pairs.add(source=source, target=target)
            each.channel_id = 0
        elif needs_ranks(each):
            groups = grid.groups(each)
            for field in "replica_groups", "collective_device_list", "iota_collective_device_list":
                each.ClearField(field)
            for group in groups:
                each.replica_groups.add(replica_ids=group)
            each.channel_id, each.use_global_device_ids = 0, False


def _avoid_cpu_faults(module: Proto) -> None:
    """Respells, with the same meaning, the two things that XLA's CPU back end refuses or gets wrong."""
    taken = [local_id(each.id) for computation in module.computations for each in computation.instructions]
    numbers = itertools.count(max(taken, default=0) + 1)
    for computation in module.computations:
        shapes = {local_id(each.id): each.shape for each in computation.instructions}
        for position, user in reversed(list(enumerate(computation.instructions))):
            respell = {"dot": _widened, "convolution": _cropped}.get(user.opcode)
            for side, operand in enumerate(user.operand_ids):
                if respell and (step := respell(user, side, shapes[local_id(operand)])):
                    number = next(numbers)
                    step.name = f"respelled_{step.opcode}.{number}"
                    step.operand_ids.append(operand)
                    step.id = user.operand_ids[side] = user.id - local_id(user.id) + number
                    computation.instructions.insert(position, step)


def _widened(dot: Proto, side: int, operand: Proto) -> Proto:
    """It cannot run every dot whose f32 result is wider than its operands."""
    types = DTYPES.get(operand.element_type), DTYPES.get(dot.shape.element_type)
    if types not in ((DType.BF16, DType.F32), (DType.F16, DType.F32)):
        return None
    convert = type(dot)(opcode="convert", shape=operand)
    convert.shape.element_type = dot.shape.element_type
    return convert


def _cropped(convolution: Proto, side: int, operand: Proto) -> Proto:
    """It gives wrong values for negative padding when the window is as large as the input."""
    if side > 0:
        return None
    crop = type(convolution)(opcode="slice", shape=operand)
    for extent in operand.dimensions:
        crop.slice_dimensions.add(limit=extent, stride=1)
    axes = convolution.convolution_dimension_numbers.input_spatial_dimensions
    for axis, window in zip(axes, convolution.window.dimensions, strict=True):
        start, stop = -min(window.padding_low, 0), operand.dimensions[axis] + min(window.padding_high, 0)
        if window.base_dilation == 1 and start < stop:
            crop.slice_dimensions[axis].start, crop.slice_dimensions[axis].limit = start, stop
            crop.shape.dimensions[axis] = stop - start
            window.padding_low, window.padding_high = max(window.padding_low, 0), max(window.padding_high, 0)
    return None if crop.shape == operand else crop
