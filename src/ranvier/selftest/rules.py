"""Checks of the rules that others have reported from devices: each risky form, and its safe twin."""

from collections.abc import Iterator

import numpy as np

from ranvier.selftest.check import SINCE_V3, Check, integers

UNTESTED_RULES = {
    "R17, R25, R32": "they need large kernels",
    "R19, R20, R21, R24": "the vendor or several reports agree on them",
}
_V2 = (2,)


def rules() -> Iterator[tuple[str, Check]]:
    for check in _twins():
        for kind, risky in ("safe", False), ("risky", True):
            yield kind, check._replace(source="twins", arguments=(*check.arguments, risky))


def _twins() -> Iterator[Check]:
    # Small whole numbers make every sum and product exact.
    x, y = (integers(seed, 4, (128, 128), np.float32) for seed in (0, 1))
    product, indices = x.T @ x, integers(2, 128, (16, 1))
    yield Check("R1: a tile as the bias of copy", "copy_with_bias", (x,), x + 3, generations=_V2)
    yield Check("R2: unnamed scratch that two cores share", "unnamed_scratch", (x,), x, cores=2)
    yield Check("R3: PSUM from outside a device loop", "psum_from_outside", (x,), 3 * product)
    for rule, generations in ("R4", _V2), ("R5", SINCE_V3):
        yield Check(f"{rule}: two sums in one bank", "sums_in_parts", (x, 128), 6 * product, 0, generations)
        yield Check(f"{rule}: sums in two banks of a tensor", "sums_in_parts", (x, 512), 6 * product, 0, generations)
    yield Check("R5: reused accumulators", "reused_accumulators", (x,), 24 * product, generations=SINCE_V3)
    yield Check("R6: an offset that a DMA refills", "refilled_offset", (x, indices), x[indices].sum(0), 0, SINCE_V3)
    yield Check("R7: a static offset too, in HBM", "static_offset_in_hbm", (x,), x[5:6])
    yield Check("R7: a static offset too, in SBUF", "static_offset_on_chip", (x,), x[:, 5:13], generations=SINCE_V3)
    yield Check("R8: a bare tile as an offset", "spelled_offset", (x, False), x[5:6])
    yield Check("R8: a slice as an offset", "spelled_offset", (x, True), x[5:6])
    yield Check("R9: a static load in a device loop", "static_load_in_loop", (x,), 3 * x, generations=_V2)
    yield Check("R10: a predicated copy of a constant", "predicated_constant", (x,), np.where(x, 9, x))
    yield Check("R11: scaling int32, no engine named", "integer_scaling", (x, False), 3 * x, generations=_V2)
    yield Check("R11: scaling int32 on Vector", "integer_scaling", (x, True), 3 * x, generations=_V2)
    yield Check("R12: nine activation tables", "many_tables", (x,), x + 9)
    yield Check("R13: shared collective buffers", "collective_in_other_memory", (x,), x, cores=1)
    yield Check("R14: only one core works before a barrier", "one_core_works", (x,), x, cores=2)
    yield Check("R15: a device loop of one trip", "single_trip", (x,), x, cores=2)
    yield Check("R16: inputs of 32 partitions", "short_tiles", (x,), x.reshape(4, 32, 128).sum(0))
    yield Check("R18: floats on GpSimd", "floats_on_gpsimd", (x,), 2 * x, generations=_V2)
    yield Check("R22: a copy from a run-time offset", "copy_at_an_offset", (x,), x[:, 5:13], generations=_V2)
    yield Check("R23: a load to a run-time offset", "load_to_an_offset", (x,), x)
    yield Check("R26: accumulate=None on a reused tile", "inferred_on_a_reused_tile", (x,), 3 * product)
    yield Check("R27: interleaved sums", "interleaved_sums", (x,), 6 * product, generations=SINCE_V3)
    yield Check("R28: tiles with and without addresses", "mixed_addresses", (x,), x + 3)
    yield Check("R29: a negative stride between rows", "reversed_rows", (x,), x[3::-1])
    yield Check("R30: a transpose into bfloat16", "narrow_transpose", (x,), x.T, generations=_V2)
    yield Check("R31: 1 KiB a partition through GpSimd", "wide_exchange", (x,), x, cores=2)
    yield Check("R33: a gather from HBM to HBM", "gather_within_hbm", (x,), x[[5] * 128])
    yield Check("R34: private collective buffers", "collective_in_other_memory", (x,), x, cores=2)
    yield Check("R35: a collective into part of a buffer", "part_of_a_buffer", (x,), x)
    yield Check("R36: two all_gathers in a row", "gathers_in_a_row", (x, y), x + y)
