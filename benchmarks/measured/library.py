"""The times that the tests of aws-neuron/nki-library (tag 2.29) expect on trn2, read from their tables.

The tables call them cycles, but their sizes make sense only as picoseconds. The tests do not assert them.
"""

import ast
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

from benchmarks.measured.case import Case
from ranvier import sim
from ranvier.sim import Spec

TESTS = "test/integration/nkilib/core"
BF16, FP8, F32 = "bfloat16", "float8_e4m3", "float32"

MLP_CTE_COLUMNS = (
    "cores batch tokens hidden inner time tolerance norm quantization fused_add store_add skip_gate activation "
    "gate_bias up_bias down_bias norm_bias"
)
MLP_TKG_COLUMNS = (
    "cores batch tokens hidden inner dtype weight_dtype quantization time norm fused_add store_add activation "
    "skip_gate gate_bias up_bias down_bias norm_bias tile_gate_up tile_down reorder_down"
)

SHORT_NORMS_US = {
    1: {(1, 8192): 18.7, (8, 8192): 21.9, (1, 4096): 19.3, (4, 2048): 19.4},
    2: {
        (1, 4096): 20.5,
        (1, 5120): 21.7,
        (1, 8192): 21.9,
        (1, 16384): 21.9,
        (4, 5120): 22.6,
        (16, 3072): 26.0,
        (16, 8192): 28.4,
        (16, 16384): 35.6,
        (32, 8192): 27.6,
        (128, 8192): 49.9,
        (640, 3072): 128.6,
        (1280, 3072): 246.3,
        (2016, 3072): 369.6,
    },
}
"""By cores, and then by tokens and features."""

Row = SimpleNamespace


class _Names:
    """Stands for `nl` and `np` in a table, where they only name types."""

    def __getattr__(self, name: str) -> str:
        return name


def cases(checkout: Path) -> list[Case]:
    """Rows that repeat a launch count once, with their median time."""
    found: dict[tuple[str, str], list[Case]] = {}
    for read in _attention, _mlp_cte, _mlp_tkg, _rmsnorm, _qkv:
        for case in read(_Library(checkout)):
            found.setdefault((case.family, case.name), []).append(case)
    return [same[0]._replace(measured_us=median(case.measured_us for case in same)) for same in found.values()]


def long_attention(checkout: Path) -> list[Case]:
    """Causal attention of 16 heads of 128 over 8 key heads, as "NKI lab findings" timed it with queued launches."""
    kernel = _Library(checkout).module("attention.attention_cte").attention_cte

    def case(tokens: int, measured_us: float) -> Case:
        shapes = {"q": (16, 128, tokens), "k": (8, 128, tokens), "v": (8, tokens, 128)}
        arguments = {name: Spec(shape, BF16) for name, shape in shapes.items()}
        options = {"tp_q": False, "tp_k": False, "tp_out": True, "causal_mask": True}
        name = f"{tokens} tokens"
        return Case("attention_cte, 16 heads", name, measured_us, kernel, arguments | options, cores=2, reordered=None)

    return [case(256, 73), case(1024, 250), case(4096, 1384)]


def short_norms(checkout: Path) -> list[Case]:
    """The RMSNorm for decoding, with the times that its tests expect at tag 2.28. Most are nearly all the launch's."""
    kernel = _Library(checkout).module("subkernels.rmsnorm_tkg").rmsnorm_tkg
    with sim.simulating("trn2"):
        kernel = import_module("nki").jit(kernel)

    def case(cores: int, tokens: int, hidden: int, measured_us: float) -> Case:
        shapes = {"input": (tokens, 1, hidden), "gamma": (1, hidden), "output": (128, tokens, hidden // 128)}
        arguments = {name: Spec(shape, "float16") for name, shape in shapes.items()}
        return Case("rmsnorm_tkg", _name(f"{tokens} x {hidden}", cores), measured_us, kernel, arguments, cores)

    return [case(cores, *size, us) for cores, times in SHORT_NORMS_US.items() for size, us in times.items()]


class _Library:
    def __init__(self, checkout: Path) -> None:
        self._checkout = checkout
        if (source := str(checkout / "src/nkilib_src")) not in sys.path:
            sys.path.append(source)
        self.types = self.module("utils.common_types")

    def module(self, name: str) -> Any:
        with sim.simulating("trn2"), warnings.catch_warnings(action="ignore"):
            return import_module(f"nkilib.core.{name}")

    def rows(self, test: str, wanted: Callable[[str], bool], columns: str | None = None) -> Iterator[Row]:
        """The rows of a test's tables. Without `columns`, those are named by the string that precedes each table."""
        scope = vars(self.types) | {
            "nl": _Names(),
            "np": _Names(),
            "ceilalign": lambda size, unit: math.ceil(size / unit) * unit,
            "gaussian_tensor_generator": lambda: None,
            "duplicate_row_rmsnorm_inp_generator": lambda **options: None,
        }
        tree = ast.parse((self._checkout / TESTS / test).read_text())
        assignments = sorted((node for node in ast.walk(tree) if isinstance(node, ast.Assign)), key=lambda n: n.lineno)
        heading = ""
        for node in assignments:
            if isinstance(node.value, ast.Constant):
                heading = str(node.value.value)
            elif isinstance(node.value, ast.List) and wanted(ast.unparse(node.targets[0])):
                names = (columns or heading).replace(",", " ").split()
                if columns or any("cycles" in name.lower() for name in names):
                    table = eval(compile(ast.Expression(node.value), test, "eval"), scope)
                    yield from (Row(**dict(zip(names, row, strict=True))) for row in table)


def _name(shape: str, cores: int, **features: Any) -> str:
    """Shows the features that are on, and the value of any that is not just a switch."""
    shown = [name if value is True else f"{name} {value}" for name, value in features.items() if value]
    return ", ".join([f"{shape} [{cores}]", *shown])


def _attention(library: _Library) -> Iterator[Case]:
    kernel = library.module("attention.attention_cte").attention_cte
    # The first table names no core count. Its times are twice those of like rows that name two.
    defaults = {"vnc_degree": 1, "prior_len": None, "tp_k": False, "sink": False, "sliding_window": 0}
    for given in library.rows("attention/test_attention_cte.py", lambda name: name.endswith("_perms")):
        row = Row(**(defaults | {"bs_kv": given.bs} | vars(given)))
        time = row.tpbSgCyclesSum[0] if isinstance(row.tpbSgCyclesSum, tuple) else row.tpbSgCyclesSum
        if time is None:
            continue

        def tensor(batch: int, length: int, transposed: bool, row: Row = row) -> Spec:
            return Spec((batch, length, row.d) if transposed else (batch, row.d, length), row.dtype)

        layouts = {"tp_q": row.tp_q, "tp_k": row.tp_k, "tp_out": row.tp_out}
        arguments = layouts | {
            "q": tensor(row.bs, row.seqlen_q, row.tp_q),
            "k": tensor(row.bs_kv, row.seqlen_kv, row.tp_k),
            "v": tensor(row.bs_kv, row.seqlen_kv, True),
            "scale": row.softmax_scale,
            "causal_mask": row.causal_mask,
            "sink": Spec((row.bs, 1), F32) if row.sink else None,
            "sliding_window": row.sliding_window,
        }
        if row.prior_len:
            arguments["k_prior"] = tensor(row.bs_kv, row.prior_len, row.tp_k)
            arguments["v_prior"] = tensor(row.bs_kv, row.prior_len, True)
            arguments["prior_used_len"] = Spec((1,), "int32")
        shape = f"{row.bs}/{row.bs_kv} x {row.seqlen_q} x {row.seqlen_kv} x {row.d} {row.dtype}"
        features = {"causal": row.causal_mask, "window": row.sliding_window, "prior": row.prior_len, "sink": row.sink}
        family = "attention_cte, sliding window" if row.sliding_window else "attention_cte"
        name = _name(shape, row.vnc_degree, **features, **layouts)
        yield Case(family, name, time / 1e6, kernel, arguments, row.vnc_degree)


def _mlp_cte(library: _Library) -> Iterator[Case]:
    for row in library.rows("mlp/test_mlp_cte.py", lambda name: name.startswith("MLP_CTE_UNIT"), MLP_CTE_COLUMNS):
        if row.time:
            case = _mlp(library, "mlp_cte", row, {})
            if row.quantization.name == "ROW":  # Each row of the input ends in its float32 scale.
                hidden = Spec((row.batch, row.tokens, row.hidden + 4), FP8)
                case = case._replace(arguments={**case.arguments, "hidden_tensor": hidden})
            yield case


def _mlp_tkg(library: _Library) -> Iterator[Case]:
    for row in library.rows("mlp/test_mlp_tkg.py", lambda name: name.startswith("nki_tkg_"), MLP_TKG_COLUMNS):
        if row.time:
            options = {
                "use_tkg_gate_up_proj_column_tiling": row.tile_gate_up,
                "use_tkg_down_proj_column_tiling": row.tile_down,
                "use_tkg_down_proj_optimized_layout": row.reorder_down,
            }
            case = _mlp(library, "mlp_tkg", row, options)
            yield case._replace(name=case.name + ", tiling " + "".join(str(int(on)) for on in options.values()))


def _mlp(library: _Library, family: str, row: Row, options: dict[str, Any]) -> Case:
    quantization = row.quantization.name
    weights = BF16 if quantization == "NONE" else FP8
    tokens, wide, narrow = (row.batch, row.tokens, row.hidden), (1, row.hidden), (1, row.inner)
    has_gain = row.norm.name in ("RMS_NORM", "LAYER_NORM")
    optional = {
        "normalization_weights_tensor": (wide, has_gain),
        "normalization_bias_tensor": (wide, has_gain and row.norm_bias),
        "gate_proj_bias_tensor": (narrow, row.gate_bias),
        "up_proj_bias_tensor": (narrow, row.up_bias),
        "down_proj_bias_tensor": (wide, row.down_bias),
        "fused_add_tensor": (tokens, row.fused_add),
    }
    scales = {
        "NONE": {},
        "ROW": {"gate_w_scale": row.inner, "up_w_scale": row.inner, "down_w_scale": row.hidden},
        "STATIC": dict.fromkeys(["gate_w_scale", "up_w_scale", "down_w_scale", "gate_up_in_scale", "down_in_scale"], 1),
    }[quantization]
    arguments = {
        "hidden_tensor": Spec(tokens, BF16),
        "gate_proj_weights_tensor": Spec((row.hidden, row.inner), weights),
        "up_proj_weights_tensor": Spec((row.hidden, row.inner), weights),
        "down_proj_weights_tensor": Spec((row.inner, row.hidden), weights),
        **{name: Spec(shape, BF16) for name, (shape, present) in optional.items() if present},
        **{name: Spec((128, width), F32) for name, width in scales.items()},
        "store_fused_add_result": row.store_add,
        "activation_fn": row.activation,
        "normalization_type": row.norm,
        "quantization_type": row.quantization,
        "output_dtype": library.module("mlp.mlp").nl.bfloat16,
        "skip_gate_proj": row.skip_gate,
        **options,
    }
    switches = ("fused_add", "store_add", "skip_gate", "gate_bias", "up_bias", "down_bias", "norm_bias")
    shape = f"{row.batch} x {row.tokens} x {row.hidden} x {row.inner} {row.norm.name} {row.activation.name}"
    features = {name: getattr(row, name) for name in switches}
    name = _name(shape, row.cores, scales=bool(scales) and quantization, **features)
    kernel = library.module("mlp.mlp").mlp
    return Case(f"{family}, fp8" if scales else family, name, row.time / 1e6, kernel, arguments, row.cores)


def _rmsnorm(library: _Library) -> Iterator[Case]:
    module, norms = library.module("rmsnorm.rmsnorm_quant"), library.types.NormType
    for row in library.rows("rmsnorm/test_rmsnorm_quant.py", lambda name: name.endswith("_perms")):
        if row.tpbSgCyclesSum:
            norm = norms.NO_NORM if row.quant_only else norms.RMS_NORM
            arguments = {
                "hidden": Spec((row.batch, row.seqlen, row.hidden), BF16),
                "ln_w": Spec((1, row.hidden), BF16),
                "kargs": module.RmsNormQuantKernelArgs(
                    quantization_type=row.quant_type, lower_bound=row.lower_bound, norm_type=norm, eps=1e-6
                ),
                "input_dequant_scale": None,
            }
            name = _name(f"{row.seqlen} x {row.hidden} {norm.name}", row.lnc_degree, bound=row.lower_bound)
            time_us = row.tpbSgCyclesSum / 1e6
            yield Case("rmsnorm_quant", name, time_us, module.rmsnorm_quant_kernel, arguments, row.lnc_degree)


def _qkv(library: _Library) -> Iterator[Case]:
    kernel = library.module("qkv.qkv").qkv
    for row in library.rows("qkv/test_qkv_tkg.py", lambda name: name.endswith("_perms")):
        _, time = row.cyclesQoR
        if not time:
            continue
        tokens, scaled = (row.batch, row.seqlen, row.hidden_dim), row.quantization_type.name == "STATIC"
        optional = {
            "mlp_prev": (Spec(tokens, BF16), row.fused_add),
            "attention_prev": (Spec(tokens, BF16), row.fused_add),
            "gamma_norm_weights": (Spec((1, row.hidden_dim), BF16), row.norm_type.name != "NO_NORM"),
            "layer_norm_bias": (Spec((1, row.hidden_dim), BF16), row.norm_bias),
            "bias": (Spec((1, row.fused_qkv_dim), BF16), row.qkv_bias),
            "qkv_w_scale": (Spec((128, 3), F32), scaled),
            "qkv_in_scale": (Spec((128, 1), F32), scaled),
        }
        arguments = {
            "input": Spec(tokens, BF16),
            "fused_qkv_weights": Spec((row.hidden_dim, row.fused_qkv_dim), FP8 if scaled else BF16),
            **{name: spec for name, (spec, present) in optional.items() if present},
            "output_layout": row.output_layout,
            "quantization_type": row.quantization_type,
            "fused_residual_add": row.fused_add,
            "fused_norm_type": row.norm_type,
            "norm_eps": row.eps,
            "d_head": row.d_head,
            "num_q_heads": row.fused_qkv_dim // row.d_head - 2,
            "num_kv_heads": 1,
        }
        shape = f"{row.batch} x {row.seqlen} x {row.hidden_dim} x {row.fused_qkv_dim} {row.norm_type.name}"
        name = _name(shape, row.lnc_degree, fused_add=row.fused_add, bias=row.qkv_bias, fp8=scaled)
        yield Case("qkv_tkg", name, time / 1e6, kernel, arguments, row.lnc_degree)
