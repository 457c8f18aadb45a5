"""The same module on XLA's CPU back end, as an independent reference."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ranvier.errors import InputError, require_extra
from ranvier.frontends.hlo import xla
from ranvier.frontends.hlo.loading import ModelSource, load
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
