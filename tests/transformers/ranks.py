"""What each rank runs, under `torchrun -m tests.transformers.ranks FOLDER`. The folder holds a model."""

import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from ranvier import timing
from ranvier.transformers import load
from tests.transformers.support import assert_generates_alike, prompts


def main(folder):
    whole = AutoModelForCausalLM.from_pretrained(folder)
    compiled = load(folder, max_length=16, distributed_config=DistributedConfig(tp_size=2))
    assert_generates_alike(compiled, whole, prompts(5))

    decode = compiled.packages["decode_16"]
    held = sum(torch.Size(shape).numel() for shape, _ in decode.weight_types.values())
    assert 0.5 < held / whole.num_parameters() < 0.52  # Only the norms are on both.
    assert timing.profile(decode).to_json()["collective_ns"] > 0

    compiled.save_pretrained(folder / "compiled")
    loaded = load(folder / "compiled")
    torch.manual_seed(distributed.get_rank())
    sampled = loaded.generate(**prompts(3), do_sample=True, max_new_tokens=4)
    torch.manual_seed(0)
    assert sampled.equal(whole.generate(**prompts(3), do_sample=True, max_new_tokens=4))

    with pytest.raises(ValueError, match="different tokens"):
        loaded(torch.tensor([[3 + distributed.get_rank()]]))
    distributed.destroy_process_group()
    print("passed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
