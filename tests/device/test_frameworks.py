"""The routes through the vendor's frameworks, with the simulator in the place of the vendor's `nki`.

The stand-in takes only tensors that were uploaded, never changes one, and counts what a real stack would pay for.
"""

import os
import sys
import types
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ranvier
from ranvier import sim
from ranvier.base.dtypes import DType
from ranvier.runtime import adapters, cores
from ranvier.runtime.program import Rename, While
from tests.support.handmade import call, counter, package, port, ramp


class Chip:
    def __init__(self):
        self.uploads = 0
        self.pending = 0
        self.neffs = []
        """How many launches each NEFF held."""
        self.settings = set()

    def sync(self):
        self.neffs += [self.pending] * bool(self.pending)
        self.pending = 0

    def jit(self, kernel):
        def launcher(lnc):
            def launch(*tensors):
                chip = os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"], os.environ["NEURON_LOGICAL_NC_CONFIG"]
                self.settings.add((*chip, lnc))
                self.pending += 1
                return self.launch(lambda *arrays: kernel[lnc](*map(np.array, arrays)), tensors)

            return launch

        return {lnc: launcher(lnc) for lnc in (1, 2)}


class TorchChip(Chip):
    def __init__(self, stack, patch, lazy):
        super().__init__()
        self.torch = torch = pytest.importorskip("torch")
        self.lazy = lazy
        chip, name = self, "xla:0" if lazy else "neuron"

        class Uploads(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, kinds, args=(), kwargs=None):
                if function is torch.Tensor.to and args[1] == name:
                    chip.uploads += 1
                    return OnDevice(args[0].clone())
                return function(*args, **kwargs or {})

        stack.enter_context(Uploads())
        if lazy:
            patch.setitem(sys.modules, "torch_xla", types.SimpleNamespace(device=lambda: name, sync=self.sync))
        patch.setenv("RANVIER_ADAPTER", "torch_xla" if lazy else "torch")

    def launch(self, kernel, tensors):
        results = kernel(*(tensor.value.numpy() for tensor in tensors))
        if not self.lazy:
            self.sync()
        return tuple(OnDevice(self.torch.from_numpy(result)) for result in results)


class OnDevice:
    def __init__(self, value):
        self.value, self.dtype = value, value.dtype

    def clone(self):
        return OnDevice(self.value)

    def to(self, device, copy):
        assert device == "cpu"
        return self.value.clone()


class JaxChip(Chip):
    """Real JAX arrays, so that a donated one is really gone. Launches are counted as they are traced."""

    def __init__(self, patch):
        super().__init__()
        self.jax = jax = pytest.importorskip("jax")
        put, jit = jax.device_put, jax.jit

        def counted_put(array, device, **more):
            self.uploads += 1
            return put(array, device, **more)

        def counted_jit(function, **more):
            return jit(lambda *tensors: (function(*tensors), self.sync())[0], **more)

        def connect(adapter, core):
            real(adapter, core)
            adapter.jax = types.SimpleNamespace(device_put=counted_put, jit=counted_jit)

        real = adapters.Jax.__init__
        patch.setattr(adapters.Jax, "__init__", connect)
        patch.setenv("RANVIER_ADAPTER", "jax")

    def launch(self, kernel, tensors):
        assert all(isinstance(tensor, self.jax.core.Tracer) for tensor in tensors)
        like = kernel(*(np.zeros(tensor.shape, tensor.dtype) for tensor in tensors))
        return self.jax.pure_callback(kernel, like, *tensors)


@pytest.fixture(params=["torch_xla", "torch", "jax"])
def chip(request, monkeypatch):
    os.environ["RANVIER_DEVICE"] = "neuron"
    with ExitStack() as stack:
        stack.enter_context(sim.simulating(strict=True))
        lazy = request.param == "torch_xla"
        chip = JaxChip(monkeypatch) if request.param == "jax" else TorchChip(stack, monkeypatch, lazy)
        jit = sys.modules["nki"].jit
        monkeypatch.setattr(sys.modules["nki"], "jit", lambda function: chip.jit(jit(function)))
        yield chip


def test_weights_and_state_are_uploaded_once_and_no_launches_merge(chip):
    model = counter(target="trn1n")
    for _ in range(3):
        (y,) = model.run(ramp())
    assert_array_equal(y, 4 * ramp() + 6 * ramp(10))
    assert chip.uploads == model.traffic.uploads == 2 + 3
    assert model.traffic.downloads == 3
    assert set(chip.neffs) == {1} and not chip.pending
    assert chip.settings == {("trn1", "1", 1)}


def test_a_weight_outlives_a_launch_that_takes_its_storage(chip):
    loop = While((call("less", "total x", "more"),), "more", (call("accumulate", "total w", "total"),))
    weights = {"w": np.array(1, np.float32)}
    model = package([Rename(("total",), ("w",)), loop], [port("x", ())], [port("total", ())], weights=weights)
    assert [model.run(7)[0], model.run(3)[0]] == [8, 4]


def test_state_on_the_device_is_saved(chip):
    model = counter()
    model.run(ramp())
    (y,) = model.run(ramp())
    assert_array_equal(y, 3 * ramp() + 4 * ramp(10))
    assert_array_equal(ranvier.Package.from_bytes(model.to_bytes()).read_state()["total"], y - ramp())


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F8E5M2, DType.U32, DType.PRED], ids=str)
def test_types_that_numpy_and_the_framework_spell_differently(chip, dtype):
    ports = [port("x", dtype=dtype)]
    x = ramp().astype(dtype.numpy)
    (y,) = package([], ports, ports).run(x)
    assert (y.dtype, y.tobytes(), chip.uploads) == (x.dtype, x.tobytes(), 1)


def test_a_type_that_pytorch_lacks_is_refused():
    pytest.importorskip("torch")
    with pytest.raises(ValueError, match="PyTorch has no type float8_e4m3"):
        adapters.Torch("cpu").put(np.zeros(4, ml_dtypes.float8_e4m3))


@pytest.mark.parametrize("chip", ["torch_xla"], indirect=True)
def test_what_torch_xla_would_store_as_another_type_is_refused(chip):
    ports = [port("x", dtype=DType.S16)]
    with pytest.raises(ranvier.InputError, match="stores int16 in 32 bits"):
        package([], ports, ports).run(ramp().astype(np.int16))
    cores.forget()
    os.environ["XLA_USE_BF16"] = "1"
    with pytest.raises(ranvier.InputError, match="XLA_USE_BF16"):
        counter().run(ramp())


@pytest.mark.parametrize("chip", ["torch_xla"], indirect=True)
def test_an_unsigned_result_gets_its_label_back_before_the_next_launch(chip):
    seen, adapter = [], adapters.TorchXla()
    kernel = {1: lambda tensor: seen.append(tensor.value) or ()}
    launch = adapters.Launch("k", "trn1", 1, ((1, np.dtype(np.uint32)),), (), "", lambda: kernel)
    adapter.launch(launch, [adapter.put(np.int32([-1]))])
    assert seen[0].numpy().tolist() == [2**32 - 1]


def test_without_the_vendors_packages_it_says_what_to_install():
    os.environ["RANVIER_ADAPTER"] = "numpy"
    with pytest.raises(ranvier.InputError, match=r"no-device.*install nki and neuronx-cc"):
        counter().run(ramp(), device="neuron")


def test_a_simulated_run_leaves_the_process_as_it_was():
    before = dict(os.environ)
    counter().run(ramp())
    assert dict(os.environ) == before and "nki" not in sys.modules
