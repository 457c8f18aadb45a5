"""Compiles small forms of the architectures in transformers and diffusers, and compares them with eager PyTorch."""

import argparse
import multiprocessing
import os
import random
import resource
import sys
import warnings
from collections import Counter
from functools import partial

import torch
from torch.utils import _pytree as pytree

import ranvier.torch
from ranvier import InputError
from tests.architectures import of_diffusers, of_transformers
from tests.pytorch.support import assert_same

SECONDS_EACH = 120


def with_lively_weights(model):
    """The usual small weights, and zeros in the last layers, would hide most mistakes."""
    for weight in model.parameters():
        if weight.ndim > 1 and weight.is_floating_point():
            weight.data.normal_(std=max(weight.shape[1:].numel(), 1) ** -0.5)
        elif weight.is_floating_point():
            weight.data += 0.05 * torch.randn_like(weight)
    return model


def tensors_of(result):
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def compiled(model, example):
    trace = partial(ranvier.torch.trace, model, example_kwargs=example)
    try:
        return trace(compiler_args="--no_cache"), "right"
    except InputError as error:
        if error.code != "float64":
            raise
    return trace(compiler_args="--no_cache --narrow-float64"), "right only with --narrow-float64"


def outcome(name):
    torch.manual_seed(0)
    try:
        model, draw = (of_diffusers if name in of_diffusers.MODELS else of_transformers).build(name)
    except of_transformers.NotBuilt as error:
        return "not built", str(error)
    model, example, other = with_lively_weights(model), draw(), draw()
    with torch.no_grad():
        expected, again = (tensors_of(model(**other)) for _ in range(2))
    if not expected or not all(map(torch.equal, expected, again)):
        return "not built", "its results are random, or not numbers"
    try:
        traced, kind = compiled(model, example)
        assert_same(tensors_of(traced(**other)), expected)
    except InputError as error:
        try:
            torch.export.export(model, (), example)
        except Exception:
            return "refused, as by torch.export", str(error)
        return "refused", str(error)
    except AssertionError as error:
        return "wrong", str(error)
    return kind, ""


def report(name, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_EACH, SECONDS_EACH))
    try:
        pipe.send(outcome(name))
    except Exception as error:
        pipe.send(("crashed", f"{type(error).__name__}: {error}"))


def in_a_process(name):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=report, args=(name, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return "crashed", f"it died, or took over {SECONDS_EACH} s"
    finally:
        process.join()


def children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types of transformers, or classes of diffusers")
    parser.add_argument("--count", type=int, help="stop once so many are built. The order is shuffled, but fixed")
    options = parser.parse_args()
    os.environ.update(RANVIER_DEVICE="sim", RANVIER_STRICT="1", RANVIER_CAUTIOUS="1", HF_HUB_OFFLINE="1")
    warnings.simplefilter("ignore")
    outcome("bert")  # So that each process inherits what the first model imports.
    shuffled = random.Random(0).sample(of_transformers.names(), len(of_transformers.names()))
    counts = Counter()
    for name in options.names or [*of_diffusers.names(), *shuffled]:
        start = children_seconds()
        kind, detail = in_a_process(name)
        counts[kind] += 1
        print(f"{kind}\t{name}\t{children_seconds() - start:.1f} s\t{' '.join(detail.split())[:500]}", flush=True)
        if counts.total() - counts["not built"] == options.count:
            break
    print(*(f"{count} {kind};" for kind, count in counts.most_common()), f"in {children_seconds():.0f} s of CPU time")
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
