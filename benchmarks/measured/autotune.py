"""The kernels of awslabs/nki-autotune (commit d57bcc3b) that it timed on trn2: 2048 x 2048 x 2048 in bfloat16."""

import inspect
from pathlib import Path
from typing import Any

from benchmarks.measured.case import Case
from ranvier import sim

SIZE = 2048
PEAK_US = 2 * SIZE**3 / (2 * 128 * 128 * 2.4) / 1e3
"""The project reports most times as shares of the Tensor engine's peak."""


def cases(checkout: Path) -> list[Case]:
    def case(name: str, source: str, function: str, measured_us: float) -> Case:
        scope: dict[str, Any] = {"__name__": name}
        with sim.simulating("trn2"):
            exec(compile(f"import nki\n{source}", name, "exec"), scope)
        kernel = scope[function]
        arguments = dict.fromkeys(inspect.signature(kernel.func).parameters, sim.Spec((SIZE, SIZE), "bfloat16"))
        return Case("nki-autotune", name, measured_us, kernel, arguments)

    # kernel_library/README.md gives the times of these two. NKI's scheduler was off, yet source order is far slower.
    by_hand = (checkout / "kernel_library/matmul/lhsT_rhs/kernel_hand_90.92mfu.py").read_text()
    transposing = (checkout / "kernel_library/matmul/lhs_rhs/kernel_handtuned_89.26mfu.py").read_text()
    # examples/tune_matmul_lhsT_rhs.py gives those of the ladder's last steps. One of them is kernel_15 with one buffer.
    ladder = (checkout / "kernel_transforms.py").read_text().replace("from nkigym.synthesis import simulate_fp32", "")
    one_buffer = ladder.replace("i_d1_0 % 2", "0").replace("(128, 2, 2048)", "(128, 1, 2048)")
    return [
        case("kernel_hand_90.92mfu", by_hand, "matmul_lhsT_rhs_nkigym", PEAK_US / 0.9092),
        case("kernel_handtuned_89.26mfu", transposing, "matmul_lhs_rhs_nkigym", PEAK_US / 0.8926),
        case("kernel_14", ladder, "kernel_14", PEAK_US / 0.16),
        case("kernel_15, one accumulator", one_buffer, "kernel_15", 366),
        case("kernel_15", ladder, "kernel_15", 262),
    ]
