"""The recurrent layers of aws-neuron/nki-library that OswaldHe/neuron-neff-doc timed on trn2, under NKI 0.6.

They leave their tiles and their transfers to the compiler, and the profile there shows that it reordered them.
The sizes and times are those of `figs/data/kernels.csv`, and the times leave out the launch.
"""

import sys
import warnings
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from benchmarks.measured.case import Case
from ranvier import sim
from ranvier.sim import Spec

FAMILY = "Recurrent layers, NKI 0.6"
BF16, F32 = "bfloat16", "float32"
HEAD = 128
_PACKAGE = "later_nkilib"
"""The other families import an older `nkilib`."""


def cases(checkout: Path) -> list[Case]:
    def case(module: str, shape: str, measured_us: float, arguments: dict[str, Any], cores: int = 1) -> Case:
        kernel = _kernel(checkout, module)
        name = f"{module.partition('.')[2]}, {shape} [{cores}]"
        return Case(FAMILY, name, measured_us, kernel, arguments, cores, with_launch=False)

    prefills = {(1, 128): 48.5, (1, 256): 67.5, (32, 64): 1185.0, (32, 128): 1351.4, (32, 2304): 14779.0}
    scans = {(768, 1024): 602.6, (2560, 4096): 7920.0}
    return [
        case("gdn.gdn_block_tkg", "4 heads", 218.2, _block()),
        case("gdn.gdn_tkg", "24 heads", 153.5, _step()),
        case("gdn.gdn_tkg", "24 heads", 76.1, _step(), cores=2),
        *(case("gdn.gdn_cte", "{} x {}".format(*size), us, _prefill(*size)) for size, us in prefills.items()),
        *(case("scan.selective_scan", "{} x {}".format(*size), us, _scan(*size)) for size, us in scans.items()),
    ]


def _kernel(checkout: Path, module: str) -> Any:
    if _PACKAGE not in sys.modules:
        package = module_from_spec(ModuleSpec(_PACKAGE, None, is_package=True))
        package.__path__ = [str(checkout / "src/nkilib_src/nkilib")]
        sys.modules[_PACKAGE] = package
    with sim.simulating("trn2"), warnings.catch_warnings(action="ignore"):
        return getattr(import_module(f"{_PACKAGE}.experimental.{module}"), module.partition(".")[2])


def _gates(heads: int) -> dict[str, Spec]:
    return {"A_log": Spec((heads,), F32), "dt_bias": Spec((heads,), F32), "norm_weight": Spec((HEAD,), F32)}


def _block() -> dict[str, Any]:
    widths = {"W_in_qkv": 1024, "W_in_z": 512, "W_in_a": 4, "W_in_b": 4}
    return {
        "hidden": Spec((1, 1, 128), BF16),
        **{name: Spec((128, width), BF16) for name, width in widths.items()},
        "conv_weight": Spec((1024, 4), F32),
        "conv_state": Spec((1, 1024, 4), BF16),
        **_gates(4),
        "recurrent_state": Spec((1, 4, HEAD, HEAD), F32),
    }


def _step() -> dict[str, Any]:
    return {
        **dict.fromkeys(["q", "k", "v", "z"], Spec((24, HEAD), BF16)),
        **dict.fromkeys(["a", "b"], Spec((24,), F32)),
        **_gates(12),
        "state_in": Spec((24, HEAD, HEAD), F32),
    }


def _prefill(batch: int, tokens: int) -> dict[str, Any]:
    return {
        **dict.fromkeys(["q", "k", "v"], Spec((batch, tokens, HEAD), BF16)),
        "beta": Spec((batch, tokens), F32),
        "gate": Spec((batch, tokens), BF16),
        "scale": HEAD**-0.5,
    }


def _scan(channels: int, tokens: int) -> dict[str, Any]:
    return {
        **dict.fromkeys(["x", "dt"], Spec((1, channels, tokens), BF16)),
        "A": Spec((channels, 16), BF16),
        **dict.fromkeys(["B", "C"], Spec((1, 16, tokens), BF16)),
        "D": Spec((channels,), BF16),
    }
