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


if __name__ == "__main__":
    # The files record their sources' paths, so this runs again under a relative one.
    os.chdir(Path(__file__).parent)
    runpy.run_path("save.py")["main"](Path(sys.argv[1]))
