"""`ranvier check`: compiles a model, runs it, and compares with the framework that it came from."""

import argparse
import itertools
import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ranvier import api, flags
from ranvier import device as devices
from ranvier.base import compare
from ranvier.base.dtypes import Array, DType
from ranvier.cli import arrays
from ranvier.cli.common import add_device, add_model, add_strict
from ranvier.debug.divergence import describe_cast_errors, describe_mismatch
from ranvier.debug.divergence.search import Departure, first_misread
from ranvier.errors import UsageError, notify, printable
from ranvier.frontends.hlo.oracle import Oracle
from ranvier.graph.ir import Model
from ranvier.runtime.package import Package
from ranvier.runtime.program import Port


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    arrays.add_inputs(parser, otherwise=" (default: a .pt2 file's example, else random values)")
    parser.add_argument("--seed", type=int, default=0, help="for the random inputs")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="the error to accept, over the largest reference value (default: 0.001, more for narrow types)",
    )
    add_device(parser)
    add_strict(parser)
    flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.seed < 0 or not (args.tolerance is None or args.tolerance >= 0):
        raise UsageError("bad-option", "--seed and --tolerance cannot be negative.")
    settings = flags.settings_from(args)
    model = api.read_model(args.model)
    package = api.build(model, settings)
    given = arrays.read(args.inputs, package.inputs) if args.inputs else None
    oracle, by_rank, references = _reference(args.model, package.inputs, given, args.seed)
    if package.is_random:
        notify("the model draws random numbers, so the outputs that depend on them cannot match.")
    results = _run(package, by_rank, args)
    inputs = by_rank[0]
    actual = [_as_pairs(value) for values in results.values() for value in values]
    expected = [_as_pairs(value) for rank in results for value in references[rank]]

    own = compare.tolerance_for(node.dtype for node in model.graph.nodes)
    tolerance = own if args.tolerance is None else args.tolerance
    errors = [compare.relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    places = itertools.product(results, package.outputs)
    for (rank, port), ours, theirs, error in zip(places, actual, expected, errors, strict=True):
        name = f"{port.name} of rank {rank}" if len(by_rank) > 1 else port.name
        print(printable(f"{name}: {port.dtype.value}{list(port.shape)}: {_verdict(ours, theirs, error)}"))
    if lacking := sum(int((~np.isfinite(value)).sum()) for value in expected):
        message = f"{lacking:,} of the reference's values are NaN or infinite, and say little. Give realistic --inputs."
        notify(message)
    worst = max(errors, default=0.0)
    verb = "matches" if worst <= tolerance else "does not match"
    print(f"{args.model} {verb} {oracle}: the largest relative error is {worst:.3g}, and {tolerance:.3g} is allowed")
    if worst > tolerance:
        locate = partial(_misreading, args.model, package.inputs, inputs, tolerance)
        print(describe_mismatch(model, package, _arguments(model, inputs), expected, tolerance, locate, args.device))
    if ranking := describe_cast_errors(model, settings.options, _arguments(model, inputs)):
        print(ranking)
    return int(worst > tolerance)


def _run(package: Package, by_rank: Sequence[Sequence[Array]], args: argparse.Namespace) -> dict[int, list[Array]]:
    """The outputs of each rank that this process runs: its own under torchrun, and otherwise all."""
    run = partial(package.run, device=args.device, strict=args.strict, perturb=args.perturb)
    if len(by_rank) == 1:
        return {0: list(run(*by_rank[0]))}
    if (rank := os.environ.get("RANK", "")).isdecimal() and os.environ.get("WORLD_SIZE") == str(len(by_rank)):
        return {int(rank): list(run(*by_rank[int(rank)]))}
    if devices.choose(args.device) != "sim":
        advice = f"Start it with `torchrun --nproc-per-node {len(by_rank)} -m ranvier`, or add --device sim."
        raise UsageError("bad-option", f"on a device, each of the model's ranks needs a process. {advice}")
    from ranvier.sim.replay.threads import on_each_rank

    return dict(enumerate(on_each_rank(len(by_rank), lambda rank: list(run(*by_rank[rank], core=rank)))))


def _as_pairs(array: Array) -> Array:
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array


def _arguments(model: Model, inputs: Sequence[Array]) -> list[Array]:
    """`inputs`, with the first values of the model's state, and a seed, in their places."""
    given = iter(inputs)
    return [
        model.weights.get(getattr(node.op, "name", ""), np.zeros(node.shape, node.dtype.numpy))
        if index in model.state or index == model.seed
        else next(given)
        for index, node in enumerate(model.graph.parameters)
    ]


def _misreading(path: Path, ports: Sequence[Port], inputs: Sequence[Array], tolerance: float) -> Departure | None:
    if api.path_ending(path, api.PT2_SUFFIX):
        return None
    return first_misread(path, {port.name: x for port, x in zip(ports, inputs, strict=True)}, tolerance)


def _reference(
    path: Path, ports: Sequence[Port], given: list[Array] | None, seed: int
) -> tuple[str, list[list[Array]], list[list[Array]]]:
    """Who computed the reference, and each rank's inputs and outputs."""
    if api.path_ending(path, api.PT2_SUFFIX):
        from ranvier.torch import pt2

        inputs, outputs = pt2.reference(path, given)
        return "eager PyTorch", [inputs], [outputs]
    rng, oracle = np.random.default_rng(seed), Oracle(path)
    by_rank = [[_draw(rng, port) for port in ports] if given is None else given for _ in range(oracle.ranks)]
    own = [[_as_complex(x) if port.is_complex else x for port, x in zip(ports, each, strict=True)] for each in by_rank]
    return "XLA CPU", by_rank, oracle.on_each_rank(own)


def _as_complex(pairs: Array) -> Array:
    return np.ascontiguousarray(pairs).view(np.result_type(pairs.dtype, np.complex64))[..., 0]


def _draw(rng: np.random.Generator, port: Port) -> Array:
    """In HLO, weights are inputs too. These values keep a deep network's activations and variances in range."""
    if not port.dtype.is_float:
        return np.asarray(rng.integers(2 if port.dtype is DType.PRED else 10, size=port.shape), port.dtype.numpy)
    if len(port.shape) < 2:
        return np.asarray(rng.uniform(0.5, 1, port.shape), port.dtype.numpy)
    fan_in = max(1, math.prod(port.shape[1:])) if port.shape[0] > 1 else 1
    return (rng.standard_normal(port.shape, np.float32) / math.sqrt(fan_in)).astype(port.dtype.numpy, copy=False)


def _verdict(actual: Array, expected: Array, error: float) -> str:
    if math.isfinite(error):
        return f"error {error:.3g}"
    exact = expected.dtype.kind in "biu"
    both_nan = np.isnan(actual) & np.isnan(expected)
    wrong = (actual != expected) & (exact | ~(np.isfinite(actual) & np.isfinite(expected) | both_nan))
    first = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum():,} values differ; at {list(first)} it is {actual[first]}, and should be {expected[first]}"
