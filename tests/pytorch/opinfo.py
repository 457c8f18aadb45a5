"""Runs an entry of PyTorch's OpInfo database on the simulator, and compares with eager PyTorch."""

import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

import ranvier.torch

SAMPLES = 5


def name_of(entry):
    return f"{entry.name}.{entry.variant_test_name}" if entry.variant_test_name else entry.name


def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {name_of(entry): entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")}


def calls(entry):
    """The first sample, the last, and others evenly between."""
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", torch.float32))
    chosen = {step * (len(samples) - 1) // (SAMPLES - 1) for step in range(SAMPLES) if samples}
    return [((samples[index].input, *samples[index].args), samples[index].kwargs) for index in sorted(chosen)]


def as_function(entry, chosen):
    """One function of all the samples' tensors, so that an entry costs one export; and those tensors."""
    leaves, structure = pytree.tree_flatten(chosen, lambda x: isinstance(x, torch.Size))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(*given):
        supply = iter(given)
        filled = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return [entry.op(*args, **kwargs) for args, kwargs in structure.unflatten(filled)]

    return function, tensors


def copies(tensors):
    return [x.clone(memory_format=torch.contiguous_format) if x.layout is torch.strided else x for x in tensors]


def check(entry, values=True):
    """Without `values`, only the results' types count. A NaN may be made only if eager PyTorch returns one."""
    function, tensors = as_function(entry, calls(entry))
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        expected = pytree.tree_leaves(function(*copies(tensors)))
        traced = ranvier.torch.trace(function, tuple(copies(tensors)), compiler_args="--no_cache")
        if values and any(isinstance(each, torch.Tensor) and each.isnan().any() for each in expected):
            patch.setenv("RANVIER_STRICT", "0")
        actual = pytree.tree_leaves(traced(*copies(tensors)))
    for result, reference in zip(actual, expected, strict=True):
        if not values:
            assert reference is result is None or (result.shape, result.dtype) == (reference.shape, reference.dtype)
        elif isinstance(reference, torch.Tensor):
            finite = reference[reference.isfinite()].abs() if reference.dtype is not torch.bool else reference
            scale = float(finite.max()) if finite.numel() else 0
            exact = not (reference.is_floating_point() or reference.is_complex())
            tolerances = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 1e-4 * min(max(scale, 0.1), 10)}
            torch.testing.assert_close(result, reference, equal_nan=True, **tolerances)
        else:
            assert result == reference
