"""Packages put together by hand, so that the runner's tests choose each step and need no compiler."""

import numpy as np

from ranvier.base.dtypes import DType
from ranvier.base.location import Source
from ranvier.compiler import Compiled
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model
from ranvier.options import Options
from ranvier.runtime.code import Code
from ranvier.runtime.package import Package
from ranvier.runtime.program import Call, KernelCall, Launch, Port, Program

SOURCE = """
import nki
import nki.isa as nisa
import nki.language as nl


def combine(result, left, right, op):
    size = left.shape[0]
    first = nl.ndarray((128, size), left.dtype, buffer=nl.sbuf)[0:1]
    second = nl.ndarray((128, size), right.dtype, buffer=nl.sbuf)[0:1]
    both = nl.ndarray((1, size), result.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=first, src=left.reshape((1, size)))
    nisa.dma_copy(dst=second, src=right.reshape((1, size)))
    nisa.tensor_tensor(dst=both, data1=first, data2=second, op=op)
    nisa.dma_copy(dst=result.reshape((1, size)), src=both)


@nki.jit
def add(left, right):
    result = nl.ndarray(left.shape, left.dtype, buffer=nl.shared_hbm)
    combine(result, left, right, nl.add)
    return (result,)


@nki.jit
def accumulate(total, more):
    combine(total, total, more, nl.add)
    return (total,)


@nki.jit
def less(left, right):
    result = nl.ndarray(left.shape, nl.uint8, buffer=nl.shared_hbm)
    combine(result, left, right, nl.less)
    return (result,)
"""
SIZE = 6


def port(name, shape=(2, 3), dtype=DType.F32, **more):
    return Port(name, shape, dtype, **more)


def call(launch, arguments, results):
    kernels = (KernelCall("combine", (Source("add.1", "layer.0", "/home/someone/net.py", 7),)),)
    return Call(launch, tuple(arguments.split()), tuple(results.split()), kernels)


def package(steps, inputs, outputs, *, weights=None, aliases=None, state=None, target="trn2"):
    """Each port's tensor has the port's name. A weight's tensor is twice the weight, so that preparation shows."""
    weights, aliases = weights or {}, aliases or {}
    program = Program(
        steps=tuple(steps),
        launches=tuple(Launch(name, ((SIZE, DType.F32),) * 2, 4) for name in ("add", "accumulate", "less")),
        inputs=tuple(port.name if np.prod(port.shape) else None for port in inputs),
        outputs=tuple(port.name if np.prod(port.shape) else None for port in outputs),
        weights=tuple(weights),
        kernels=1,
        hbm_peak_bytes=1024,
    )
    nodes = [build.weight(name, value.shape, DType(value.dtype.name)) for name, value in weights.items()]
    preparation = Graph((), tuple(build.add(node, node) for node in nodes))
    compiled = Compiled(Options(target), SOURCE, program, tuple(inputs), tuple(outputs), preparation)
    model = Model(Graph((), ()), "handmade", weights, aliases, frozenset(aliases.values()))
    return Package.assemble(Code.of(model, compiled), weights, state or {})


def ramp(start=0):
    return np.arange(start, start + SIZE, dtype=np.float32).reshape(2, 3)


def counter(**more):
    """Adds its input and twice its weight to the state `total`, and returns the state plus the input."""
    steps = [
        call("accumulate", "total x", "total"),
        call("accumulate", "total w", "total"),
        call("add", "total x", "y"),
    ]
    ports = [port("x"), port("total")], [port("total"), port("y")]
    return package(steps, *ports, weights={"w": ramp(10)}, aliases={0: 1}, **more)
