"""Saves today's files for later releases to open: `python tests/compatibility/save.py format_N`."""

import os
import runpy
import sys
from pathlib import Path

import torch
from torch import nn

import ranvier
import ranvier.torch


def main(folder):
    models = runpy.run_path("models.py")
    filled, ramp = models["filled"], models["ramp"]
    folder.mkdir()
    ranvier.compile(models["CONTROL"], lnc=2, native_int64=True).save(folder / "control.rvr")

    tokens, partition = torch.arange(9)[None], ranvier.torch.PartitionerConfig(ops_to_partition={"aten::sort"})
    reader = filled(models["Reader"]())
    traced = ranvier.torch.trace(reader, tokens, example_kwargs={"scale": ramp(4)}, partitioner_config=partition)
    traced(tokens, scale=ramp(4))
    traced.save(folder / "reader.pt")

    config = ranvier.torch.BucketModelConfig(lambda: torch.jit.script(models["by_length"]))
    examples = [ramp(2, 5), ramp(3, 5)]
    buckets = ranvier.torch.bucket_model_trace(
        lambda: (filled(nn.Linear(5, 3)), {}), examples, config, compiler_args="--target inf2"
    )
    buckets.save(folder / "buckets.pt")
    buckets.package.save(folder / "linear.rvr")
    save_state(folder, models)

    host = ranvier.torch.PartitionerConfig(ops_to_partition={"aten::embedding"})
    ranvier.torch.trace(models["lookup"](), torch.tensor([1, 8]), partitioner_config=host).save(folder / "lookup.pt")
    ranvier.torch.dynamic_batch(ranvier.torch.trace(models["recurrent"](), ramp(2, 2, 3))).save(folder / "batched.pt")
    ranvier.torch.trace(nn.Dropout(0.5), torch.ones(64)).save(folder / "dropout.pt")
    inner = ranvier.torch.trace(filled(nn.Linear(5, 3)), ramp(2, 5))
    torch.jit.script(nn.Sequential(inner, nn.ReLU())).save(folder / "nested.pt")


def save_state(folder, models):
    """Each has run before it is saved."""
    filled, ramp = models["filled"], models["ramp"]
    config = ranvier.torch.BucketModelConfig(lambda: torch.jit.script(models["by_length"]))
    total = ranvier.torch.bucket_model_trace(lambda: (filled(models["Total"]()), {}), [ramp(2, 5), ramp(3, 5)], config)
    total(ramp(3, 5))
    total.save(folder / "total.pt")
    total.package.save(folder / "total.rvr")

    state = torch.zeros(3)
    carried = ranvier.torch.trace(models["carried"], (ramp(3), state, ramp(2)), input_output_aliases={state: 1})
    carried(ramp(3), torch.ones(3), ramp(2))
    carried.save(folder / "carried.pt")

    def cached(length):
        model = models["Cached"](length)
        return model, {model.cache: 1}

    config = ranvier.torch.BucketModelConfig(
        lambda: torch.jit.script(models["pad_to_bucket"]),
        shared_state_buffer=[torch.full((4,), 10.0)],
        shared_state_buffer_preprocessor=lambda: torch.jit.script(models["cut_state"]),
        func_kwargs=[{"length": 2}, {"length": 4}],
    )
    cut = ranvier.torch.bucket_model_trace(cached, [torch.ones(2), torch.ones(4)], config)
    cut(torch.ones(1))
    cut.save(folder / "cut.pt")


if __name__ == "__main__":
    # The files record their sources' paths, so this runs again under a relative one.
    os.chdir(Path(__file__).parent)
    runpy.run_path("save.py")["main"](Path(sys.argv[1]))
