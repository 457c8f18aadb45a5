"""Tracing a model, and comparing it with eager PyTorch."""

import importlib.util

import torch
from torch.utils import _pytree as pytree

import ranvier.torch
from ranvier.base.torch_tensors import to_array
from tests.support.run import assert_close


def assert_same(actual, expected, tolerance=1e-3):
    (results, structure), (references, expected_structure) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert structure == expected_structure
    for result, reference in zip(results, references, strict=True):
        if isinstance(reference, torch.Tensor):
            assert result.dtype == reference.dtype
            assert_close(to_array(result), to_array(reference), tolerance)
        else:
            assert result == reference


def check(model, *inputs, tolerance=1e-3, compiler_args=None, **keywords):
    """Traces `model`, and compares one call with eager PyTorch's."""
    traced = ranvier.torch.trace(model, inputs, example_kwargs=keywords, compiler_args=compiler_args)
    actual = traced(*inputs, **keywords)
    with torch.no_grad():
        assert_same(actual, model(*inputs, **keywords), tolerance)
    return traced


def perturbed(model):
    """Norm scales, biases and statistics start at exactly 1 or 0, which would hide mistakes in their use."""
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor += 0.05 * torch.randn_like(tensor)
    return model.eval()


def import_file(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
