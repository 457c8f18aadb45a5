"""Compiles and profiles a language model's shapes from the meta device.

    python benchmarks/language.py [NAME [MAX_LENGTH [fp8 | int8 | int4]]]

It prints each entry point's modelled time on one logical trn2 core, and what all of that cost this machine.
"""

import resource
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ranvier.transformers
from ranvier import timing

GROUPED = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 32768}
MODELS = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "vocab_size": 128256,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
}


def main(name: str = "llama-3.1-8b", max_length: str = "4608", quantize: str | None = None) -> None:
    start = time.process_time()
    with torch.device("meta"):
        config = AutoConfig.for_model(**MODELS[name], **GROUPED)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    compiled = ranvier.transformers.load(
        model, max_length=int(max_length), compiler_args="--target trn2 --lnc 2", quantize=quantize
    )
    loaded = time.process_time()
    for entry_point, package in compiled.packages.items():
        print(f"{entry_point:14}{timing.profile(package).latency_ns / 1e6:9.2f} ms modelled", flush=True)
    print(f"Processor time: {loaded - start:.0f} s to compile, {time.process_time() - loaded:.0f} s to profile")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")  # Linux counts KiB.


if __name__ == "__main__":
    main(*sys.argv[1:])
