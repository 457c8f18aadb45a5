"""What each rank runs, under `torchrun ranks.py CHECK...`. Every check compares with the one-process result."""

import copy
import os
import sys
import time

import torch
from torch import distributed, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ranvier.torch
from ranvier import InputError
from tests.pytorch.support import assert_same
from tests.training.models import perceptron, step_of

HEAD_WIDTH = 4


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        normed = self.first_norm(x)
        heads = [f(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for f in (self.query, self.key, self.value)]
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x))))


def compiled(function):
    return torch.compile(function, backend="ranvier", fullgraph=True)


def tensor_parallel(mesh):
    whole, x = Block(), torch.randn(2, 5, 16)
    plan = dict.fromkeys(("query", "key", "value", "up"), ColwiseParallel())
    block = parallelize_module(copy.deepcopy(whole), mesh, plan | dict.fromkeys(("out", "down"), RowwiseParallel()))
    with torch.no_grad():
        assert_same(compiled(block)(x), whole(x))
    for function in compiled(block), whole:
        function(x).square().sum().backward()
    gradients = [p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for p in block.parameters()]
    assert_same(gradients, [p.grad for p in whole.parameters()])


def data_parallel(mesh):
    model, batch = perceptron()
    whole = copy.deepcopy(model)
    optimizer, whole_optimizer = (torch.optim.AdamW(each.parameters(), lr=0.05) for each in (model, whole))

    def train(x, target):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), target)
        loss.backward()
        for parameter in model.parameters():
            distributed.all_reduce(parameter.grad, distributed.ReduceOp.AVG)
        optimizer.step()
        return collectives.all_reduce(loss.detach(), "avg", mesh)

    step = ranvier.torch.compile_step(train, model, optimizer)
    for _ in range(3):
        own = [part.chunk(mesh.size())[mesh.get_rank()] for part in batch]
        assert_same(step(*own), step_of(whole, whole_optimizer)(*batch))
    step.read_back()
    assert_same(dict(model.state_dict()), dict(whole.state_dict()))


def each_collective(mesh):
    rank, ranks = mesh.get_rank(), mesh.size()
    every = torch.randn(ranks, 2 * ranks, ranks)
    grid = init_device_mesh("cpu", (2, ranks // 2), mesh_dim_names=("rows", "columns"))

    def exchange(x, mesh):
        sharded = DTensor.from_local(x, mesh, [Shard(0)])
        return [
            collectives.all_reduce(x, "max", mesh),
            collectives.all_reduce(x, "product", mesh),
            collectives.all_reduce((x * 2**26).long(), "sum", mesh),
            collectives.all_reduce(x, "sum", (grid, 0)),
            collectives.all_gather_single(x, 1, mesh),
            collectives.reduce_scatter_single(x, "avg", 0, mesh),
            collectives.all_to_all_single(x, None, None, mesh),
            collectives.broadcast(x, 1, mesh),
            collectives.permute_tensor(x.flatten(), [*range(1, ranks), 0], mesh),
            sharded.redistribute(mesh, [Shard(1)]).to_local(),
            sharded.redistribute(mesh, [Replicate()]).to_local(),
        ]

    expected = [
        every.amax(0),
        every.prod(0),
        (every * 2**26).long().sum(0),
        every[rank % (ranks // 2) :: ranks // 2].sum(0),
        torch.cat(list(every), 1),
        every.mean(0).chunk(ranks)[rank],
        every.chunk(ranks, 1)[rank].flatten(0, 1),
        every[1],
        every[rank - 1].flatten(),
        every.flatten(0, 1)[:, rank : rank + 1],
        every.flatten(0, 1),
    ]
    assert_same(compiled(exchange)(every[rank].clone(), mesh), expected)
    traced = ranvier.torch.trace(lambda x: collectives.all_reduce(x, "min", mesh), every[rank])
    assert_same(traced(every[rank]), every.amin(0))


def total(x):
    return collectives.all_reduce(x, "sum", distributed.group.WORLD)


def report_failure(mesh, function, x):
    try:
        function(x)
    except InputError as error:
        print(f"rank {mesh.get_rank()} was told: {error}", flush=True)


def disagree(mesh):
    report_failure(mesh, compiled(total), torch.ones(3 + mesh.get_rank()))


def lose_a_rank(mesh, leave):
    function, x = compiled(total), torch.ones(3)
    function(x)
    if mesh.get_rank() == 1:
        leave()
    else:
        report_failure(mesh, function, x)
    os._exit(0)


def die(mesh):
    # With status 0, because on any other torchrun itself ends the rest.
    lose_a_rank(mesh, lambda: os._exit(0))


def stall(mesh):
    lose_a_rank(mesh, lambda: time.sleep(float(os.environ["RANVIER_COLLECTIVE_TIMEOUT"]) + 2))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    world = init_device_mesh("cpu", (distributed.get_world_size(),))
    for check in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[check](world)
        print(f"rank {world.get_rank()} passed {check}", flush=True)
    distributed.destroy_process_group()
