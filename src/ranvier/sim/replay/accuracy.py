"""How far the Scalar engine's functions are from the true ones, as measured on devices."""

import numpy as np

from ranvier.sim.dtypes import FLOAT32, Array
from ranvier.sim.replay.convert import lowest
from ranvier.sim.replay.functions import ACTIVATIONS, Function

EXP_FLUSHES_BELOW = -87.0
EXACT = frozenset({"copy", "relu", "abs", "sign", "square"})
_REPORTED = {"exp": 1.5e-5, "sqrt": 3.5e-6, "rsqrt": 4.4e-5}
RELATIVE_ERRORS = {name: _REPORTED.get(name, _REPORTED["exp"]) for name in ACTIVATIONS if name not in EXACT}
"""The worst that was reported. A function that nobody has measured is given the error of `exp`."""
_BOUNDED = frozenset({"sigmoid", "tanh", "erf"})
_SCRAMBLER = np.uint32(2654435761)


def _flushing_exp(x: Array, out: Array) -> Array:
    flushed = None if lowest(x, None) >= EXP_FLUSHES_BELOW else x < EXP_FLUSHES_BELOW
    np.exp(x, out=out)
    if flushed is not None:
        np.copyto(out, 0, where=flushed)
    return out


def _perturbed(name: str, function: Function) -> Function:
    factors = np.array([1 - RELATIVE_ERRORS[name], 1 + RELATIVE_ERRORS[name]], FLOAT32)

    def perturbed(x: Array, out: Array) -> Array:
        """Up or down by the whole error. As with a table, equal inputs give equal results."""
        function(x, out)
        out *= factors[out.view(np.uint32) * _SCRAMBLER >> 31]
        return np.clip(out, -1, 1, out=out) if name in _BOUNDED else out

    return perturbed


_MEASURED = ACTIVATIONS | {"exp": _flushing_exp}
_PERTURBED = _MEASURED | {name: _perturbed(name, _MEASURED[name]) for name in RELATIVE_ERRORS}


def activations(device_rules: bool, perturb: bool) -> dict[str, Function]:
    if perturb:
        return _PERTURBED
    return _MEASURED if device_rules else ACTIVATIONS
