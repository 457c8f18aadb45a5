"""A traced module as a package: how to call its entry points is one attachment, and each host tensor another."""

import io
import re
import zipfile
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ranvier import api
from ranvier.base.dtypes import Array
from ranvier.errors import InputError
from ranvier.graph.ir import Graph, Model
from ranvier.options import Settings
from ranvier.runtime import archive, package, saving
from ranvier.runtime.code import MANIFEST
from ranvier.runtime.package import Package
from ranvier.torch.batching import Batching
from ranvier.torch.calling.arguments import Arguments
from ranvier.torch.calling.outputs import without_classes
from ranvier.torch.held import bytes_of, tensor_from
from ranvier.torch.plan import DeviceStep, HostStep, Plan
from ranvier.torch.runtime import Buckets, Runtime

Data = dict[str, Any]
"""What `torch.load` reads without running code: numbers, text, containers and element types."""

_CALLS = "torch/calls.pt"
_SCRIPTS = ("kernel", "preprocessor")


def write(runtime: Runtime, stream: BinaryIO) -> None:
    attachments: dict[str, Array] = {}

    def attach(data: Array) -> str:
        attachments[name := f"torch/{len(attachments)}"] = data
        return name

    def tensor_data(tensor: Tensor) -> Data:
        stored = None if tensor.is_meta else attach(bytes_of(tensor))
        return {"attachment": stored, "shape": tuple(tensor.shape), "dtype": tensor.dtype}

    def plan_data(plan: Plan) -> Data:
        return _fields(plan) | {
            "steps": [
                _fields(x) | ({"package": x.package.entry_point} if isinstance(x, DeviceStep) else {})
                for x in plan.steps
            ],
            "host_weights": {name: tensor_data(tensor) for name, tensor in plan.host_weights.items()},
            "host_constants": {name: tensor_data(tensor) for name, tensor in plan.host_constants.items()},
            "limits": [(*limit[:3], _without_folders(limit[3])) for limit in plan.limits],
        }

    def buckets_data(buckets: Buckets) -> Data:
        scripts = {name: (script := getattr(buckets, name)) and attach(_script_bytes(script)) for name in _SCRIPTS}
        return _fields(buckets) | scripts | {"shared": list(map(tensor_data, buckets.shared))}

    def method_data(method: Runtime) -> Data:
        return {
            "arguments": _fields(method.arguments),
            "layout": without_classes(method.layout),
            "plans": list(map(plan_data, method.plans)),
            "batching": _fields(replace(method.batching, probe=None)),
            "buckets": method.buckets and buckets_data(method.buckets),
            "dtype": method.dtype,
        }

    with runtime.lock:
        first, calls = runtime.package, io.BytesIO()
        torch.save({name: method_data(method) for name, method in runtime.methods.items()}, calls)
        first.write(stream, attachments | {_CALLS: np.frombuffer(calls.getvalue(), np.uint8)})


def to_archive(runtime: Runtime) -> Tensor:
    stream = io.BytesIO()
    write(runtime, stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _fields(record: Any) -> Data:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _without_folders(source: str) -> str:
    return re.sub(r"(?<=[( ])/.*/", "", source)


def _script_bytes(script: Any) -> Array:
    """Without its debugging records, which hold the path and the text of the user's file."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(script.save_to_buffer())) as saved, zipfile.ZipFile(stream, "w") as stripped:
        for name in saved.namelist():
            if not name.endswith(".debug_pkl"):
                stripped.writestr(zipfile.ZipInfo(name), saved.read(name))
    return np.frombuffer(stream.getvalue(), np.uint8)


def read(data: Array, origin: str) -> Runtime:
    """The result keeps `data`, which nothing may write from now on."""
    with archive.opened(data, partial(saving.damaged, origin)) as reader:
        return (
            _from_package(package.read(data, origin), origin) if reader.has(MANIFEST) else _from_format_1(reader, data)
        )


def _from_package(first: Package, origin: str) -> Runtime:
    attachments, packages = dict(first.attachments), first.entry_points
    if _CALLS not in attachments:
        raise InputError("not-traced", f"{origin} is a package, and not a saved module. Open it with ranvier.load.")
    first.attachments.clear()

    def tensor(data: Data) -> Tensor:
        if data["attachment"] is None:
            return torch.empty(data["shape"], dtype=data["dtype"], device="meta")
        return tensor_from(attachments[data["attachment"]], data["shape"], data["dtype"])

    def plan(data: Data) -> Plan:
        steps = [_step(step, packages) for step in data["steps"]]
        weights, constants = (
            {n: tensor(x) for n, x in data[key].items()} for key in ("host_weights", "host_constants")
        )
        return replace(Plan(**data), steps=steps, host_weights=weights, host_constants=constants)

    def buckets(data: Data) -> Buckets:
        scripts: Data = {name: data[name] and _script(attachments[data[name]]) for name in _SCRIPTS}
        return replace(Buckets(**data | scripts), shared=list(map(tensor, data["shared"])))

    def method(name: str, data: Data) -> Runtime:
        arguments, batching = Arguments(**data["arguments"]), Batching(**data["batching"])
        plans, chooser = list(map(plan, data["plans"])), data["buckets"] and buckets(data["buckets"])
        return Runtime(arguments, data["layout"], plans, batching, chooser, data["dtype"], name)

    main, *others = (method(*pair) for pair in _load(attachments[_CALLS]).items())
    return replace(main, others={other.name: other for other in others})


def _load(data: Array) -> Any:
    return torch.load(io.BytesIO(data.data), weights_only=True)


def _script(data: Array) -> Any:
    return torch.jit.load(io.BytesIO(data.data))


def _step(data: Data, packages: Mapping[str, Package]) -> DeviceStep | HostStep:
    return replace(DeviceStep(**data), package=packages[data["package"]]) if "package" in data else HostStep(**data)


def _from_format_1(reader: archive.Reader, data: Array) -> Runtime:
    """It was an archive of PyTorch's, with a whole package for each step."""
    for name in reader.names:
        reader.check_crc(name)
    saved = _load(data)
    buckets = None
    if chooser := saved.get("buckets"):
        scripts = {name: None if chooser[name] is None else _script(chooser[name].numpy()) for name in _SCRIPTS}
        buckets = Buckets(**chooser | scripts)
    packages: dict[str, Package] = {}
    plans = []
    for number, plan in enumerate(saved["plans"]):
        for index, step in enumerate(step for step in plan["steps"] if "package" in step):
            name = f"bucket_{number}" if buckets else f"part_{index}"
            packages[name], step["package"] = package.read(step["package"].numpy(), "the module"), name
        steps = [_step(step, packages) for step in plan["steps"]]
        if not packages:
            packages["part_0"] = api.build(Model(Graph((), ())), Settings(cache=False))
            steps.append(DeviceStep(packages["part_0"], [], [], []))
        ports = [port for step in steps if isinstance(step, DeviceStep) for port in step.package.state]
        types = {port.name: (port.shape, getattr(torch, port.dtype.value)) for port in ports}
        plans.append(Plan(**plan | {"steps": steps, "state_types": types | dict(plan["aliased"].values())}))
    if len(packages) > 1:
        Package.combine(packages, share_state=not (buckets and buckets.preprocessor))
    arguments, batching = Arguments(**saved["arguments"]), Batching(**saved["batching"])
    return Runtime(arguments, saved["layout"], plans, batching, buckets, saved["dtype"])
