"""From a model to one NEFF, as `neuronx-cc` gives."""

from dataclasses import replace
from pathlib import Path

from ranvier import api, device, reproducer
from ranvier.api.weights import Weights, bind
from ranvier.device import single_neff
from ranvier.frontends.hlo import loading, neff_names
from ranvier.options import Settings
from ranvier.runtime.adapters import toolchain
from ranvier.runtime.package import Package


def compile_to_neff(source: Path | bytes, settings: Settings, weights: Weights | None = None) -> tuple[Package, bytes]:
    with device.reporting():
        toolchain.versions()
    model = api.read_model(source)
    model = model if weights is None else bind(model, weights)
    # No host stands between the framework's tensors and the kernel, to narrow them.
    package = api.build(model, replace(settings, options=replace(settings.options, native_int64=True)))
    is_hlo = isinstance(source, bytes) or not source.name.endswith((api.PT2_SUFFIX, reproducer.SUFFIX))
    module = loading.load(source).proto if is_hlo else None
    inputs, outputs = neff_names.of(module, len(package.inputs), len(package.outputs))
    with device.reporting():
        return package, single_neff.build(package, model.aliases, inputs, outputs)
