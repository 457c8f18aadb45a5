"""The same module on XLA's CPU back end, as an independent reference."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ranvier.dtypes import DType
from ranvier.errors import InputError, require_extra
from ranvier.frontends.hlo import xla
from ranvier.frontends.hlo.loading import ModelSource, load
from ranvier.frontends.hlo.schema import Proto, local_id
from ranvier.frontends.hlo.values import DTYPES
from ranvier.graph.ir import Array

__all__ = ["Oracle"]


class Oracle:
    """Compiles once, and runs on each call. Arguments and results are flat and logical, as a package's are."""

    def __init__(self, source: ModelSource) -> None:
        require_extra("jax", "comparing with XLA")
        import jax
        from jaxlib import _jax

        module = load(source)
        self._label = module.label
        # With donation XLA would write into the caller's arrays.
        module.proto.ClearField("input_output_alias")
        module.proto.ClearField("buffer_donor")
        _widen_mixed_dots(module.proto)
        self._device = jax.devices("cpu")[0]
        with self._reporting():
            code = _jax.mlir.hlo_to_stablehlo(module.proto.SerializeToString())
            devices = _jax.DeviceList((self._device,))
            self._executable = self._device.client.compile_and_load(code, devices, _jax.CompileOptions())

    def __call__(self, *arrays: Array) -> list[Array]:
        import jax

        with self._reporting(), jax.enable_x64(True):
            results = self._executable.execute_sharded([jax.device_put(array, self._device) for array in arrays])
            return [np.asarray(shards[0]) for shards in results.disassemble_into_single_device_arrays()]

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


def _widen_mixed_dots(module: Proto) -> None:
    """XLA's CPU cannot run every dot whose f32 result is wider than its operands. Converting them first is exact."""
    taken = [local_id(each.id) for computation in module.computations for each in computation.instructions]
    numbers = itertools.count(max(taken) + 1)
    for computation in module.computations:
        shapes = {local_id(each.id): each.shape for each in computation.instructions}
        for position, dot in reversed(list(enumerate(computation.instructions))):
            if dot.opcode != "dot" or DTYPES.get(dot.shape.element_type) is not DType.F32:
                continue
            for side, operand in enumerate(dot.operand_ids):
                if DTYPES.get(shapes[local_id(operand)].element_type) in (DType.BF16, DType.F16):
                    number = next(numbers)
                    convert = type(dot)(name=f"widened.{number}", opcode="convert", shape=shapes[local_id(operand)])
                    convert.shape.element_type = dot.shape.element_type
                    convert.operand_ids.append(operand)
                    convert.id = dot.operand_ids[side] = dot.id - local_id(dot.id) + number
                    computation.instructions.insert(position, convert)
