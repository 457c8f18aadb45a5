"""Keeps in step the processes over which transformers has sharded a model."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor

from ranvier.errors import UnsupportedError
from ranvier.torch.errors import InputValueError


def count_for(model: Any) -> int:
    """How many ranks hold a part of the model."""
    plan = getattr(model.config, "distributed_config", None)
    is_split_otherwise = plan is not None and max(plan.pp_size, plan.dp_size, plan.ep_size) > 1
    if not is_split_otherwise and not any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        return 1
    if is_split_otherwise or not model.can_generate() or model.config.is_encoder_decoder:
        problem = "load takes a sharded model only if it is a decoder, and tensor parallelism alone splits it"
        raise UnsupportedError("unsupported-model", f"{problem}. Give DistributedConfig only tp_size or tp_plan.")
    return distributed.get_world_size()


def join(count: int) -> int:
    """Gives this process's place among the `count` ranks of a model."""
    if count == 1:
        return 0
    running = distributed.get_world_size() if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if running != count:
        problem = f"the model was compiled for {count} ranks, and this job has {running}"
        raise InputValueError("bad-option", f"{problem}. Start it with torchrun --nproc-per-node {count}.")
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    return distributed.get_rank()


def check_alike(*tensors: Tensor) -> None:
    """Ranks with different tokens would add up each other's parts into nonsense."""
    own = zlib.crc32(torch.cat([tensor.flatten() for tensor in tensors]).numpy().tobytes())
    extremes = torch.tensor([own, -own])
    distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
    if extremes.sum():
        problem = "the ranks of a sharded model were given different tokens"
        raise InputValueError("wrong-inputs", f"{problem}. Make the same calls, with the same inputs, on every rank.")


@contextmanager
def drawing_alike() -> Iterator[None]:
    """Every rank samples with the random numbers of the first. The others get their own back afterwards."""
    state = torch.get_rng_state()
    distributed.broadcast(state, 0)
    with torch.random.fork_rng(devices=[], enabled=distributed.get_rank() > 0):
        torch.set_rng_state(state)
        yield
