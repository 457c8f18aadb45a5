"""Turns the errors of the shipped runner and of the simulator into Ranvier's own."""

from collections.abc import Iterator
from contextlib import contextmanager

from ranvier import device
from ranvier.errors import InputError, InternalError
from ranvier.runtime.adapters import ArgumentError
from ranvier.runtime.boundary import CheckError, IntegerRangeError
from ranvier.runtime.memory import StateError
from ranvier.runtime.own_kernels import users_line

# The simulator's complaints that the user's data or set-up can cause. The verifier should have prevented the others.
_NOT_OUR_FAULT = ("nki-nan", "nki-collective")


class FailedAssertion(InputError, RuntimeError):
    """This and its subclasses can be caught as what eager PyTorch raises."""


class FailedIndex(FailedAssertion, IndexError):
    pass


class FailedDivision(FailedAssertion, ZeroDivisionError):
    pass


_BY_KIND = {"assertion": FailedAssertion, "index": FailedIndex, "division": FailedDivision}


@contextmanager
def reporting(code: str = "wrong-inputs", source: str = "") -> Iterator[None]:
    """`code` is for an array that does not fit. `source` is the NKI that runs."""
    try:
        with device.reporting():
            yield
    except CheckError as error:
        raise _BY_KIND[error.kind]("wrong-inputs" if error.in_argument else "failed-check", str(error)) from None
    except IntegerRangeError as error:
        raise InputError("integer-range", str(error)) from None
    except StateError as error:
        raise InputError("wrong-state", str(error)) from None
    except ArgumentError as error:
        raise InputError(code, str(error)) from None
    except InputError as error:
        if not error.code.startswith("nki-") or error.code in _NOT_OUR_FAULT:
            raise
        if line := users_line(source, error.message):
            raise InputError(error.code, f"the model's own kernel fails at `{line}`: {error.message}") from None
        advice = "This is a bug in Ranvier. Please report it with the output of `ranvier inspect PACKAGE --source`."
        raise InternalError(error.code, f"a generated kernel breaks a rule: {error.message}\n{advice}") from error
