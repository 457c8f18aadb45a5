import inspect
import os
from types import SimpleNamespace

from ranvier import sim
from ranvier.sim.trace import walk


def compile_to_bir(kernel_func, *, frontend, inputs, compile_opts, output_names=None, enable_cache=True):
    """Names tensors as the vendor does, and drops an input that nothing touches."""
    if os.listdir(compile_opts.artifacts_dir):
        raise RuntimeError("NCC_IDRV077: artifacts already exist")
    names = list(inspect.signature(kernel_func.func).parameters)
    with sim.configured(compile_opts.target, lnc=compile_opts.lnc, strict=True):
        trace = sim.trace_kernel(kernel_func, *(inputs[name] for name in names))
    instructions = [instruction for core in trace.cores for instruction, _ in walk(core.body)]
    written = {access.storage for instruction in instructions for access in instruction.writes}
    read = {access.storage for instruction in instructions for access in instruction.reads}
    returned = [access.storage for access in trace.results]
    if len(set(returned)) < len(returned):
        raise RuntimeError("a tensor is returned twice")
    aliased = [storage for storage in trace.arguments if storage in written or storage in returned]
    used = [storage for storage in trace.arguments if storage in read or storage in aliased]
    outputs = returned + [storage for storage in aliased if storage not in returned]

    def as_input(storage):
        name = storage.name + ".must_alias_input" * (storage in aliased)
        return SimpleNamespace(name=name, size=storage.nbytes, place=trace.arguments.index(storage))

    def as_output(place, storage):
        if storage in aliased:
            return SimpleNamespace(name=storage.name, size=storage.nbytes, argument=trace.arguments.index(storage))
        name = output_names[place] if output_names else f"output_{place}"
        return SimpleNamespace(name=name, size=storage.nbytes, place=place)

    descriptor = SimpleNamespace(
        input_specs=[as_input(storage) for storage in used],
        output_specs=[as_output(*each) for each in enumerate(outputs)],
    )
    return SimpleNamespace(
        descriptor=descriptor,
        has_collectives=any(each.op.startswith(("all_", "reduce_scatter", "collective_")) for each in instructions),
        kernel=kernel_func,
        parameters=[(inputs[name].size, inputs[name].dtype.name) for name in names],
    )
