"""Compares the gradients of a function with eager PyTorch's."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ranvier.torch import compile_step


def gradients_of(function):
    """A function that gives the gradients of a weighted sum of the results of `function`."""

    def gradients(*tensors):
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        results = [y for y in pytree.tree_leaves(function(*tensors)) if torch.is_tensor(y) and y.requires_grad]
        weights = [((torch.arange(y.numel()) % 7).view(y.shape) / 4 - 0.6).to(y.dtype) for y in results]
        return torch.autograd.grad(results, [x for x in tensors if x.requires_grad], weights, materialize_grads=True)

    return gradients


def compiled(function):
    model = nn.Linear(1, 1)
    return compile_step(function, model, torch.optim.SGD(model.parameters()))
