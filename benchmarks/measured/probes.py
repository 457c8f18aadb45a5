"""Single instructions and transfers that others have timed on devices, each as a small kernel of our own.

A rate is found as on a device: from the difference between a short and a long run of the same instruction.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ranvier import sim, timing

with sim.simulating():
    import nki
    import nki.isa as nisa
    import nki.language as nl

KILN, FZ, LAB, ESL, ES, SDK = "Kiln", "FuseZap", "Lab", "Llama engine", "EngineSmith", "AWS"
NEFF, SECOND_HAND = "NEFF study", "Second-hand"
BF16, F32 = nl.bfloat16, nl.float32
KIB = 1024
REPEATS = 64
HBM = sim.Spec((128, 1 << 20), "bfloat16")


class Probe(NamedTuple):
    target: str
    name: str
    source: str
    unit: str
    measured: tuple[float, ...]
    """One figure, or the least and the greatest."""
    model: Callable[[], float]
    conflict: str = ""
    """Why the model cannot meet it."""

    def error(self, modelled: float) -> float:
        """Against the nearest measured figure."""
        return modelled / min(max(modelled, self.measured[0]), self.measured[-1]) - 1


def tile(columns: int, dtype: Any = F32, rows: int = 128) -> Any:
    return nl.ndarray((rows, columns), dtype, buffer=nl.sbuf)


def bank(columns: int, rows: int = 128) -> Any:
    return nl.ndarray((rows, columns), F32, buffer=nl.psum)


def profile(target: str, issue: Callable[[Any], object], times: int, cores: int = 1) -> timing.Profile:
    def kernel(x: Any) -> Any:
        for _ in range(times):
            issue(x)
        return x

    with sim.simulating(target), warnings.catch_warnings(action="ignore"):
        return timing.profile_traces([sim.trace_kernel(nki.jit(kernel)[cores], HBM)])


def each_ns(target: str, issue: Callable[[Any], object], cores: int = 1) -> float:
    short, long = (profile(target, issue, times, cores).latency_ns for times in (2 * REPEATS, 3 * REPEATS))
    return (long - short) / REPEATS


def chained_ns(step: Callable[[Any], object]) -> float:
    """On trn2, for a `step` that updates one column of values."""

    def chain(count: int) -> float:
        def steps(x: Any) -> None:
            values = tile(1)
            for _ in range(count):
                step(values)

        return profile("trn2", steps, 1).latency_ns

    return (chain(2 * REPEATS) - chain(REPEATS)) / REPEATS


def matmul(columns: int, dtype: Any = BF16, depth: int = 128, rows: int = 128, moving: Any = None) -> None:
    operands = tile(rows, dtype, depth), tile(columns, moving or dtype, depth)
    nisa.nc_matmul(bank(columns, rows), *operands, accumulate=False)


def until_read_ns() -> float:
    def both(x: Any) -> None:
        product = bank(128)
        nisa.nc_matmul(product, tile(128, BF16), tile(128, BF16), accumulate=False)
        copy(product)

    work = profile("trn2", both, 1).work
    return work.time_ns - work.engine_busy_ns["vector"]


def add(left: Any, right: Any) -> None:
    nisa.tensor_tensor(tile(512, left.dtype), left, right, nl.add)


def scan() -> None:
    nisa.tensor_tensor_scan(tile(512), tile(512), tile(512), tile(1), nl.multiply, nl.add)


def scale_and_add() -> None:
    nisa.scalar_tensor_tensor(tile(1), tile(1), nl.multiply, tile(1), nl.add, tile(1))


def scale_rows(op: Any, columns: int) -> None:
    nisa.activation(tile(columns), op, tile(columns), scale=tile(1))


def reduce(data: Any) -> None:
    nisa.tensor_reduce(tile(1), nl.maximum, data, axis=1)


def copy(data: Any) -> None:
    nisa.tensor_copy(tile(data.shape[1], BF16), data, engine=nisa.engine.vector)


def activate(op: Any, data: Any, summed: bool = False) -> None:
    total = {"reduce_op": nl.add, "reduce_res": tile(1), "reduce_cmd": nisa.reduce_cmd.reset_reduce}
    nisa.activation(tile(data.shape[1], BF16), op, data, **(total if summed else {}))


def copy_with_maximum(data: Any) -> None:
    nisa.tensor_scalar_reduce(tile(512), data, nl.multiply, 1.0, nl.maximum, tile(1))


def load(x: Any, row_bytes: int, run_bytes: int = 0, storing: bool = False, rows: int = 128) -> None:
    run = (run_bytes or row_bytes) // 2
    runs = row_bytes // 2 // run
    sides = nl.ndarray((rows, runs, run), BF16, buffer=nl.sbuf), x.ap([[1 << 20, rows], [2 * run, runs], [1, run]])
    nisa.dma_copy(*(sides[::-1] if storing else sides))


def indexed(x: Any, row_bytes: int, storing: bool = False) -> None:
    rows = x.ap([[1 << 20, 128], [1, row_bytes // 2]], vector_offset=tile(1, nl.uint32), indirect_dim=0)
    sides = tile(row_bytes // 2, BF16), rows
    nisa.dma_copy(*(sides[::-1] if storing else sides))


def shifted(x: Any) -> None:
    nisa.dma_copy(tile(64, BF16), x.ap([[1 << 20, 128], [1, 64]], scalar_offset=tile(1, nl.int32, 1), indirect_dim=1))


def single_floats(x: Any) -> None:
    nisa.dma_copy(tile(1024), x.view(F32).ap([[1, 128], [128, 1024]]))


def instructions() -> Iterator[Probe]:
    def probe(target: str, name: str, source: str, measured: tuple[float, ...], issue: Any, why: str = "") -> Probe:
        return Probe(target, name, source, "ns", measured, lambda: each_ns(target, lambda x: issue()), why)

    def extra(name: str, measured: float, more: Any, less: Any) -> Probe:
        def model() -> float:
            return each_ns("trn2", lambda x: more()) - each_ns("trn2", lambda x: less())

        return Probe("trn2", name, ESL, "ns", (measured,), model)

    yield probe("trn1", "bf16 matmul, N = 128", KILN, (38, 48), lambda: matmul(128))
    off_line = "The same probe gives 48 ns at half the width and 219 at twice; no line meets all three"
    yield probe("trn1", "bf16 matmul, N = 256", KILN, (175,), lambda: matmul(256), off_line)
    yield probe("trn1", "bf16 matmul, N = 512", KILN, (219,), lambda: matmul(512))
    yield probe("trn1", "The same, K = 64", KILN, (271,), lambda: matmul(512, depth=64))
    yield probe("trn1", "The same, K = 1", KILN, (373,), lambda: matmul(512, depth=1))
    yield probe("trn1", "The same, 8 stationary columns", KILN, (421,), lambda: matmul(512, rows=8))
    yield probe("trn1", "The same, fp8 moving", KILN, (263,), lambda: matmul(512, moving=nl.float8_e4m3))
    yield probe("trn1", "fp32 matmul, N = 128", KILN, (192,), lambda: matmul(128, F32))
    yield probe("trn1", "fp32 matmul, N = 512", f"{FZ}, {KILN}", (1000, 1150), lambda: matmul(512, F32))
    yield probe("trn1", "bf16 transpose", KILN, (40,), lambda: nisa.nc_transpose(bank(128), tile(128, BF16)))
    yield probe("trn1", "fp32 transpose", KILN, (208, 232), lambda: nisa.nc_transpose(bank(128), tile(128)))
    yield probe("trn1", "Vector copy from PSUM, N = 512", KILN, (447,), lambda: copy(bank(512)))
    yield probe("trn1", "Vector reduce from PSUM, N = 512", KILN, (494,), lambda: reduce(bank(512)))
    yield probe("trn1", "Vector, PSUM and SBUF, N = 512", KILN, (494, 505), lambda: add(bank(512), tile(512)))
    yield probe("trn1", "Vector, two SBUF inputs, N = 512", KILN, (1039,), lambda: add(tile(512), tile(512)))
    scale = lambda: nisa.tensor_scalar(tile(2048), tile(2048), nl.multiply, 2.0)  # noqa: E731
    yield probe("trn1", "`tensor_scalar`, N = 2,048", KILN, (1894,), scale)
    yield probe("trn1", "Vector reduce, N = 128", KILN, (147,), lambda: reduce(tile(128)))
    yield probe("trn1", "Scalar copy, N = 128", KILN, (106,), lambda: activate(nl.copy, tile(128)))
    yield probe("trn1", "Scalar copy, N = 512", KILN, (383,), lambda: activate(nl.copy, bank(512)))
    yield probe("trn1", "`exp` with a sum, N = 512", KILN, (466,), lambda: activate(nl.exp, bank(512), True))
    yield probe("trn1", "`exp` with a sum, N = 2,048", KILN, (1574,), lambda: activate(nl.exp, tile(2048), True))

    for columns, ns in (128, 59.5), (256, 113), (512, 219):
        yield probe("trn2", f"bf16 matmul, N = {columns}", ESL, (ns,), lambda columns=columns: matmul(columns))
    yield probe("trn2", "New stationary tile, N = 1", f"{LAB}, {ESL}", (30, 39), lambda: matmul(1))
    hidden = (
        "Seen in a profile of attention. Back to back, the row above leaves no room for it, so it counts as latency"
    )
    yield probe("trn2", "The same, load not hidden", ESL, (53,), lambda: matmul(1), hidden)
    for columns in 128, 1024:
        activation = lambda columns=columns: activate(nl.exp, tile(columns))  # noqa: E731
        yield probe("trn2", f"Activation, N = {columns:,}", ESL, (170 + 0.84 * columns,), activation)
    yield extra("Reading a sum", 280, lambda: activate(nl.exp, tile(512), True), lambda: activate(nl.exp, tile(512)))
    yield extra("Reading a maximum", 84, lambda: copy_with_maximum(bank(512)), lambda: copy(bank(512)))
    yield probe("trn2", "Vector from PSUM, N = 512", ESL, (680,), lambda: copy(bank(512)))
    # The NEFF study gives durations, of which consecutive Vector instructions share 83 ns.
    for name, dtype, ns in ("fp32", F32, 672), ("bf16", BF16, 407):
        adding = lambda dtype=dtype: add(tile(512, dtype), tile(512, dtype))  # noqa: E731
        yield probe("trn2", f"Vector, two {name} inputs in SBUF, N = 512", NEFF, (ns - 83,), adding)
    yield probe("trn2", "Scan, N = 512", NEFF, (1268 - 83,), scan)
    filling = lambda: nisa.memset(tile(512), 0.0, engine=nisa.engine.vector)  # noqa: E731
    yield probe("trn2", "fp32 `memset`, N = 512", NEFF, (485,), filling)
    yield probe("trn2", "Vector copy of a few elements", NEFF, (69, 81), lambda: copy(tile(1)))
    yield probe("trn2", "A few elements on Vector, scaled by a column", NEFF, (135, 136), scale_and_add)
    yield probe("trn2", "Scalar, scaled by a column, N = 1", NEFF, (293,), partial(scale_rows, nl.copy, 1))
    yield probe("trn2", "The same, N = 128", NEFF, (384, 400), partial(scale_rows, nl.copy, 128))
    casting = lambda: nisa.tensor_copy(tile(128, BF16), tile(128), engine=nisa.engine.scalar)  # noqa: E731
    yield probe("trn2", "Scalar's `tensor_copy`, N = 128", NEFF, (188, 204), casting)
    slower = "The Llama engine's line, which the model follows, gives 171 ns"
    yield probe("trn2", "Activation, N = 1", NEFF, (109,), lambda: activate(nl.exp, tile(1)), slower)
    in_place = {
        "Vector": ((185, 190), lambda values: nisa.tensor_copy(values, values, engine=nisa.engine.vector)),
        "Scalar": ((225, 255), lambda values: nisa.activation(values, nl.copy, values)),
    }
    for engine, (measured, step) in in_place.items():
        name = f"A few elements on {engine}, each step waiting for the last"
        yield Probe("trn2", name, NEFF, "ns", measured, partial(chained_ns, step))
    yield Probe("trn2", "From a cold matmul's start to its reader's, N = 128", NEFF, "ns", (331,), until_read_ns)
    yield probe("trn2", "`reciprocal`, N = 512", ESL, (3400,), lambda: nisa.reciprocal(tile(512), tile(512)))
    gpsimd = {"engine": nisa.engine.gpsimd}
    summing = lambda: nisa.tensor_tensor(*(tile(512, nl.int32) for _ in range(3)), nl.add, **gpsimd)  # noqa: E731
    yield probe("trn2", "GpSimd add, N = 512", NEFF, (1350, 2164), summing)
    yield probe("trn2", "GpSimd copy, N = 512", NEFF, (1870,), lambda: nisa.tensor_copy(tile(512), tile(512), **gpsimd))
    power = lambda: nisa.tensor_tensor(tile(512), tile(512), tile(512), nl.power)  # noqa: E731
    yield probe("trn2", "GpSimd `power`, N = 512", ESL, (85_000,), power)
    yield extra(
        "Two table loads",
        2 * 1283,
        lambda: [activate(op, tile(128)) for op in (nl.exp, nl.silu)],
        lambda: [activate(op, tile(128)) for op in (nl.exp, nl.log)],
    )


def transfers() -> Iterator[Probe]:
    def rate(target: str, name: str, source: str, measured: tuple[float, ...], row_bytes: int, cores: int = 1) -> Probe:
        def model() -> float:
            return cores * 128 * row_bytes / each_ns(target, lambda x: load(x, row_bytes), cores)

        return Probe(target, name, source, "GB/s", measured, model)

    def each(target: str, name: str, source: str, ns: float, issue: Any, parts: int = 1, cores: int = 1) -> Probe:
        return Probe(target, name, source, "ns", (ns,), lambda: each_ns(target, issue, cores) / parts)

    def product(run_bytes: int, us: float) -> Probe:
        def slab(x: Any) -> None:
            load(x, 16 * KIB, run_bytes)

        name = f"32 MiB on two cores in runs of {run_bytes // KIB} KiB, with the launch"
        return Probe("trn2", name, ES, "us", (us,), lambda: profile("trn2", slab, 8, cores=2).latency_ns / 1e3)

    def stream_with_start() -> float:
        return 8 * KIB**2 / profile("inf2", lambda x: load(x, 16 * KIB), 4).latency_ns

    def filled_in_parts(parts: int, ms: float) -> Probe:
        def block(x: Any) -> None:
            weights, width = tile(14 * 512), 14 * 512 // parts
            for first in range(0, 14 * 512, width):
                nisa.dma_copy(weights[:, first : first + width], x.view(F32)[:, 0:width])
            for first in range(0, 14 * 512, 512):
                nisa.nc_matmul(bank(512, 1), tile(1), weights[:, first : first + 512], accumulate=False)

        blocks = 545e6 / (128 * 14 * 512 * 4)
        name = f"545 MB through a matmul, transfers to a tile: {parts}"
        return Probe("trn1", name, FZ, "ms", (ms,), lambda: blocks * each_ns("trn1", block) / 1e6)

    def turn(x: Any) -> None:
        sides = (nl.ndarray((128, 1, 16, 128), BF16, buffer=nl.sbuf) for _ in range(2))
        nisa.dma_transpose(*sides)

    def issuing(runs: int, ns: float) -> Probe:
        def model() -> float:
            return profile("trn2", lambda x: load(x, runs // 128 * 16, 16), 1).engine_busy_ns["gpsimd"]

        return Probe("trn2", f"GpSimd's time to issue {runs:,} runs", NEFF, "ns", (ns,), model)

    def lone_load_ns() -> float:
        return profile("trn2", lambda x: load(x, 256), 1).work.time_ns

    def one_engine() -> float:
        return profile("trn2", lambda x: load(x, 8 * KIB, rows=4), 1).engine_busy_ns["dma"]

    yield rate("trn1", "Long stream", FZ, (257, 276), 16 * KIB)
    yield rate("trn1", "Tiles of 1 KiB a partition", FZ, (180,), KIB)
    yield Probe("inf2", "8 MB, with the launch", SECOND_HAND, "GB/s", (175, 180), stream_with_start)
    yield from (filled_in_parts(parts, ms) for parts, ms in ((1, 2.07), (4, 2.59), (8, 3.85)))
    yield each("inf2", "Single 4-byte elements, each", FZ, 0.7, single_floats, 128 * 1024)
    yield each("trn1", "Gather of 128 rows of 2 KiB", KILN, 1419, lambda x: indexed(x, 2 * KIB))
    yield each("trn1", "Scatter of 128 rows of 4 B", KILN, 2000, lambda x: indexed(x, 4, storing=True))
    yield each("trn1", "Transfer at a run-time offset", KILN, 1000, shifted)
    yield each("trn2", "Small plain transfer", LAB, 650, lambda x: load(x, 128))
    by_sync = {"dge_mode": nisa.dge_mode.hwdge, "engine": nisa.engine.sync}
    yield each("trn2", "Small transfer by Sync", NEFF, 650, lambda x: nisa.dma_copy(tile(8, BF16), x[:, :8], **by_sync))
    prepared = lambda x: nisa.dma_copy(tile(8, BF16), x[:, :8], dge_mode=nisa.dge_mode.none)  # noqa: E731
    yield Probe("trn2", "The same with `dge_mode.none`", NEFF, "ns", (140, 210), lambda: each_ns("trn2", prepared))
    yield from (issuing(runs, ns) for runs, ns in ((128, 650), (512, 930), (1024, 1330)))
    yield Probe("trn2", "Load of 128 x 256 B, from issue to completion", NEFF, "ns", (1350, 1510), lone_load_ns)
    yield Probe("trn2", "4 x 4096 in bf16, on one engine", SDK, "ns", (1416,), one_engine)
    for size, measured in (4, 588), (8, 617), (16, 647), (32, 657):
        yield rate("trn2", f"Stream on two cores, {size} KiB a partition", ESL, (measured,), size * KIB, cores=2)
    yield rate("trn2", "Stream on one core", LAB, (360,), 16 * KIB)
    yield from (product(size * KIB, us) for size, us in ((1, 124), (4, 82), (16, 75)))
    yield each("trn2", "Reading a run of 512 B, two cores", SECOND_HAND, 53, lambda x: load(x, 8 * KIB, 512), 128, 2)
    yield each("trn2", "Writing one", SECOND_HAND, 21, lambda x: load(x, 8 * KIB, 512, storing=True), 128, 2)
    yield Probe("trn2", "`dma_transpose` in SBUF", ESL, "GB/s", (250,), lambda: 128 * 4 * KIB / each_ns("trn2", turn))


def exchanges() -> Iterator[Probe]:
    def exchange_ns(engine: Any) -> float:
        def chain(count: int) -> float:
            def exchange(x: Any) -> None:
                other, ours = 1 - nl.program_id(0), tile(8)
                for _ in range(count):
                    theirs = tile(8)
                    nisa.sendrecv(ours, theirs, other, other, 0, dma_engine=engine)
                    nisa.tensor_tensor(ours, ours, theirs, nl.add)

            return profile("trn2", exchange, 1, cores=2).latency_ns

        return (chain(1 + REPEATS) - chain(1)) / REPEATS

    for name, engine, ns in ("GpSimd's", nisa.dma_engine.gpsimd_dma, 850), ("the ordinary", nisa.dma_engine.dma, 2000):
        name = f"`sendrecv` and add, by {name} DMA"
        yield Probe("trn2", name, LAB, "ns", (ns,), lambda engine=engine: exchange_ns(engine))


def probes() -> list[Probe]:
    return [*instructions(), *transfers(), *exchanges()]
