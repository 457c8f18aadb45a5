"""Runs entries of PyTorch's OpInfo database on the simulator, and compares with eager PyTorch.

`python -m tests.pytorch.opinfo --help` sweeps the database.
"""

import argparse
import os
import sys
import time
import warnings
from collections import Counter

import pytest
import torch
from torch.utils import _pytree as pytree

import ranvier.torch
from ranvier import InputError
from tests.training.gradients import compiled, gradients_of

SAMPLES = 5

WITHOUT_A_REFERENCE = {
    "needs CUDA": """
        jiterator_2inputs_2outputs jiterator_4inputs_with_extra_args jiterator_binary jiterator_binary_return_by_ref
        jiterator_unary
    """,
    "reads memory outside its input": "as_strided.partial_views",
}
GRADIENTS_WITHOUT_A_REFERENCE = {
    "on samples near 10,000, eager's own gradient is 1e-3 from float64's": "logcumsumexp",
    "over one element the weight's gradient is 0, and eager's is 6e-5": "native_layer_norm",
}
TIED_WITHOUT_A_REFERENCE = {
    "outside float32 the long samples have ties, among which PyTorch promises no index": "argsort mode sort",
}
INTEGERS_WITHOUT_A_REFERENCE = {
    "even the short samples have ties": "kthvalue topk",
}
ARBITRARY_VALUES = {
    "uninitialised": "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_",
    "random in some samples": """
        bernoulli cauchy exponential geometric log_normal multinomial nn.functional.alpha_dropout nn.functional.dropout
        nn.functional.dropout2d nn.functional.dropout3d nn.functional.feature_alpha_dropout.with_train
        nn.functional.multi_head_attention_forward nn.functional.rrelu nn.functional.scaled_dot_product_attention normal
        normal.in_place normal.number_mean rand_like randint randint_like randn randn_like uniform
    """,
}


class NoReference(Exception):
    """Eager PyTorch itself fails."""


def names(reasons):
    return {name for listed in reasons.values() for name in listed.split()}


def name_of(entry):
    return f"{entry.name}.{entry.variant_test_name}" if entry.variant_test_name else entry.name


def entries(dtype=torch.float32, gradients=False):
    from torch.testing._internal.common_methods_invocations import op_db

    supported = (entry.supported_backward_dtypes if gradients else entry.supported_dtypes for entry in op_db)
    return {name_of(entry): entry for entry, types in zip(op_db, supported, strict=True) if dtype in types("cpu")}


def calls(entry, dtype, count, gradients):
    """The last sample, the first, and others evenly between."""
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=gradients))
    chosen = {(len(samples) - 1) * step // max(count - 1, 1) for step in range(count) if samples}
    return [samples[-1 - index] for index in sorted(chosen, reverse=True)]


def as_function(entry, samples, gradients):
    """One function of all the samples' tensors, so that an entry is compiled once; and those tensors."""
    chosen = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    leaves, structure = pytree.tree_flatten(chosen, lambda x: isinstance(x, torch.Size))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    constant = [gradients and not x.requires_grad for x in tensors]

    def function(*given):
        supply = (x.detach() if fixed else x for x, fixed in zip(given, constant, strict=True))
        filled = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        results = [entry.op(*args, **kwargs) for args, kwargs in structure.unflatten(filled)]
        if not gradients:
            return results
        parts = pytree.tree_leaves([each.output_process_fn_grad(y) for each, y in zip(samples, results, strict=True)])
        return [torch.view_as_real(y.resolve_conj()) if torch.is_tensor(y) and y.is_complex() else y for y in parts]

    return gradients_of(function) if gradients else function, tensors


def copies(tensors):
    dense = {"memory_format": torch.contiguous_format}
    return [x.detach().clone(**dense) if x.layout is torch.strided else x for x in tensors]


def assert_near(result, reference):
    if not isinstance(reference, torch.Tensor):
        assert result == reference
        return
    finite = reference[reference.isfinite()].abs() if reference.dtype is not torch.bool else reference
    scale = max(float(finite.max()) if finite.numel() else 0, 0.1)
    tolerances = {"rtol": 1e-3, "atol": 1e-4 * min(scale, 10)}
    if reference.dtype is torch.bfloat16:
        tolerances = {"rtol": 2**-6, "atol": 2**-7 * min(scale, 10)}
    elif not (reference.is_floating_point() or reference.is_complex()):
        tolerances = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(result, reference, equal_nan=True, **tolerances)


def assert_near_in_bfloat16(result, reference, precise):
    """Eager rounds between the steps of some ops. A result may instead be near what float32 gives."""
    try:
        assert_near(result, reference)
    except AssertionError:
        if result.dtype is not torch.bfloat16:
            raise
        assert_near(result, precise().to(torch.bfloat16))


def check(entry, dtype=torch.float32, samples=SAMPLES, gradients=False):
    """A NaN may be made only if eager PyTorch returns one."""
    values = name_of(entry) not in names(ARBITRARY_VALUES)
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        function, tensors = as_function(entry, calls(entry, dtype, samples, gradients), gradients)
        try:
            expected = pytree.tree_leaves(function(*copies(tensors)))
        except (RuntimeError, ValueError) as error:
            raise NoReference(str(error)) from error
        if values and any(torch.is_tensor(each) and each.to_dense().isnan().any() for each in expected):
            patch.setenv("RANVIER_STRICT", "0")
        if gradients:
            traced = compiled(function)
        else:
            traced = ranvier.torch.trace(function, tuple(copies(tensors)), compiler_args="--no_cache")
        actual = pytree.tree_leaves(traced(*copies(tensors)))
        for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
            if not values:
                assert reference is result is None or (result.shape, result.dtype) == (reference.shape, reference.dtype)
            elif dtype is torch.bfloat16:
                wide = [x.float() if x.dtype is dtype else x for x in copies(tensors)]
                assert_near_in_bfloat16(result, reference, lambda x=wide, i=index: pytree.tree_leaves(function(*x))[i])
            else:
                assert_near(result, reference)


def outcome(entry, dtype, samples, gradients):
    lacking = WITHOUT_A_REFERENCE | (GRADIENTS_WITHOUT_A_REFERENCE if gradients else {})
    lacking |= {} if dtype.is_floating_point else INTEGERS_WITHOUT_A_REFERENCE
    if name_of(entry) in names(lacking | ({} if dtype is torch.float32 else TIED_WITHOUT_A_REFERENCE)):
        return "no reference", ""
    try:
        check(entry, dtype, samples, gradients)
    except NoReference as error:
        return "no reference", str(error)
    except InputError as error:
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    return "right in type" if name_of(entry) in names(ARBITRARY_VALUES) else "right", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the entries to run, if not all")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "int64"], default="float32")
    parser.add_argument("--samples", type=int, default=SAMPLES, help="for each entry")
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    os.environ.update(RANVIER_DEVICE="sim", RANVIER_STRICT="1", RANVIER_CAUTIOUS="1")
    dtype, counts = getattr(torch, options.dtype), Counter()
    known = entries(dtype, options.gradients)
    for name in options.names or known:
        start = time.process_time()
        kind, detail = outcome(known[name], dtype, options.samples, options.gradients)
        counts[kind] += 1
        print(f"{kind}\t{name}\t{time.process_time() - start:.1f} s\t{' '.join(detail.split())[:400]}", flush=True)
    print(*(f"{count} {kind}," for kind, count in counts.most_common()), f"in {time.process_time():.0f} s of CPU time")
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
