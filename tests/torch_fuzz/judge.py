"""Traces a program, and compares several calls with eager PyTorch's: the results, the arguments and the state."""

import os
import traceback
import warnings
from typing import NamedTuple
from unittest.mock import patch

import torch

import ranvier.torch
from ranvier import InputError, UnsupportedError
from ranvier.sim.faults import KernelWarning
from tests.torch_fuzz.program import CALLS, held_by, load

FLAGS = ["--target trn2", "--target trn2 --lnc 1", "--target inf2", "--target trn3"]


class Outcome(NamedTuple):
    verdict: str
    """One of: right, refused, wrong, crash, and invalid for a program that eager PyTorch does not run."""
    detail: str = ""

    @property
    def is_fault(self):
        return self.verdict in ("wrong", "crash")


def flags_for(seed):
    return FLAGS[seed % len(FLAGS)]


def _difference(actual, expected):
    for name, value in actual.items():
        try:
            # Only the last result may be inexact, and this is finer than the steps between exact values.
            torch.testing.assert_close(value, expected[name], rtol=2e-4 * (name == "last"), atol=1e-5, equal_nan=True)
        except AssertionError:
            return f"{name} is\n{value}\nand not\n{expected[name]}"
    return None


def _seen(results, arguments, state):
    named = {"last" if index == len(results) - 1 else f"result {index}": x for index, x in enumerate(results)}
    named |= {f"x{index}": x for index, x in enumerate(arguments)} | state
    return {name: x.clone() for name, x in named.items()}


def _eager_calls(text):
    model, inputs = load(text)
    for call in range(CALLS):
        arguments = inputs(call)
        yield _seen(model(*arguments), arguments, held_by(model))


def _compare(text, flags, expected):
    model, inputs = load(text, is_traced=True)
    example = inputs(CALLS)
    try:
        traced = ranvier.torch.trace(model, example, compiler_args=f"{flags} --no_cache")
    except UnsupportedError as error:
        return Outcome("refused", str(error))
    if found := _difference(_seen([], example, held_by(model)), _seen([], inputs(CALLS), held_by(load(text)[0]))):
        return Outcome("wrong", f"after tracing, {found}")
    for call, wanted in enumerate(expected):
        arguments = inputs(call)
        try:
            results = traced(*arguments)
        except InputError as error:
            if "only by chance" in str(error):  # The rank of a result, or what broadcasts, may not depend on data.
                return Outcome("refused", str(error))
            raise
        state = {name: x for name, x in traced.named_buffers() if name in wanted}
        if found := _difference(_seen(results, arguments, state), wanted):
            return Outcome("wrong", f"in call {call}, {found}")
    return Outcome("right")


@torch.no_grad()
def judge(text, flags):
    with warnings.catch_warnings(action="ignore"), patch.dict(os.environ, RANVIER_STRICT="0"):
        # The simulator's doubts are faults, but these programs make NaN on purpose.
        warnings.filterwarnings("error", r"(?!\[nki-nan\])", KernelWarning)
        try:
            expected = list(_eager_calls(text))
        except Exception as error:
            return Outcome("invalid", repr(error))
        try:
            return _compare(text, flags, expected)
        except InputError as error:  # Eager PyTorch takes these inputs, so they are not to blame.
            return Outcome("crash", f"{error}\n{''.join(traceback.format_exception(error.__cause__ or error)[-4:])}")
        except Exception as error:
            return Outcome("crash", "".join(traceback.format_exception(error)[-4:]))


def shrunk(program, flags, verdict):
    while smaller := next((x for x in program.smaller() if judge(x.text, flags).verdict == verdict), None):
        program = smaller
    return program
