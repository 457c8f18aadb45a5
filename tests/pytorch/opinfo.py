"""Runs an entry of PyTorch's OpInfo database through a compiler, and compares with eager PyTorch."""

import warnings

import torch
from torch.utils import _pytree as pytree

SAMPLES = 5


def name_of(entry):
    return f"{entry.name}.{entry.variant_test_name}" if entry.variant_test_name else entry.name


def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {name_of(entry): entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")}


def calls(entry, count=SAMPLES, offset=0):
    """The first sample, the last, and others evenly between."""
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", torch.float32))
    chosen = {(step * (len(samples) - 1) // (count - 1) + offset) % len(samples) for step in range(count) if samples}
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


def check(entry, chosen, run, values=True):
    """`run(function, tensors)` gives the compiled function's results. Without `values`, only their types count."""
    function, tensors = as_function(entry, chosen)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = pytree.tree_leaves(function(*copies(tensors)))
        actual = pytree.tree_leaves(run(function, copies(tensors)))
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
