"""One of four ranks. It runs every collective, and compares with its own share of XLA's result on four CPU devices."""

import os

import jax
import numpy as np
from jaxlib import _jax

from ranvier.frontends.hlo.loading import load
from tests.support.run import assert_close
from tests.support.xla import module, numbers, scalar_computation, simulated

PAIRS = "replica_groups={{0,2},{3,1}}"
INSTRUCTIONS = [
    ("f32[4,8]", "all-reduce(p0), replica_groups={}, to_apply=sum"),
    ("f32[4,8]", "all-reduce(p0), replica_groups=[2,2]<=[2,2]T(1,0), to_apply=sum"),
    ("s32[8]", f"all-reduce(p1), {PAIRS}, to_apply=product"),
    ("f32[4,16]", f"all-gather(p0), {PAIRS}, dimensions={{1}}"),
    ("f32[4,2]", "reduce-scatter(p0), replica_groups={{0,1,2,3}}, dimensions={1}, to_apply=sum"),
    ("s32[4]", f"reduce-scatter(p1), {PAIRS}, dimensions={{0}}, to_apply=product"),
    ("f32[4,8]", "all-to-all(p0), replica_groups={{0,1,2,3}}, dimensions={1}"),
    ("(s32[8], s32[8])", f"all-to-all(p1, p2), {PAIRS}"),
    ("f32[4,8]", "collective-permute(p0), source_target_pairs={{0,1},{1,2},{3,0}}"),
    ("u32[]", "replica-id()"),
    ("u32[]", "partition-id()"),
]


def arguments(rank):
    return numbers([4, 8], seed=rank), numbers([8], "s32", rank), numbers([8], "s32", rank + 4)


def text():
    lines = [f"v{index} = {kind} {call}" for index, (kind, call) in enumerate(INSTRUCTIONS)]
    names = ", ".join(f"v{index}" for index in range(len(lines)))
    lines.append(f"r = ({', '.join(kind for kind, _ in INSTRUCTIONS)}) tuple({names})")
    add = scalar_computation("sum", ["f32"] * 2, "r = f32[] add(a, b)")
    multiply = scalar_computation("product", ["s32"] * 2, "r = s32[] multiply(a, b)")
    return module(arguments(0), "\n".join(lines), add, multiply)


def reference(rank):
    jax.config.update("jax_num_cpu_devices", 4)
    devices, options = jax.devices("cpu"), _jax.CompileOptions()
    options.num_replicas = 4
    code = _jax.mlir.hlo_to_stablehlo(load(text()).proto.SerializeToString())
    executable = devices[0].client.compile_and_load(code, _jax.DeviceList(tuple(devices)), options)
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "ranks"), jax.P())
    inputs = [
        jax.make_array_from_single_device_arrays(each[0].shape, everywhere, list(map(jax.device_put, each, devices)))
        for each in zip(*map(arguments, range(4)), strict=True)
    ]
    return [shards[rank] for shards in executable.execute_sharded(inputs).disassemble_into_single_device_arrays()]


if __name__ == "__main__":
    own = int(os.environ["RANK"])
    for actual, expected in zip(simulated(text(), *arguments(own)), reference(own), strict=True):
        assert_close(actual, expected, 1e-6)
    print("agreed")
