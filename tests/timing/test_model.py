"""Each documented cost and each kind of dependency, on a kernel small enough to work out by hand."""

from collections import Counter
from functools import partial

import pytest

from ranvier import sim, timing
from ranvier.errors import InputError
from ranvier.target import TARGETS, cycles
from ranvier.timing.launch import time_launch

with sim.simulating():
    import nki
    import nki.collectives as ncc
    import nki.isa as nisa
    import nki.language as nl

TRN2 = TARGETS["trn2"]
COSTS = TRN2.costs
LOAD_2K = 8 * 2048 / 23
ISSUE = cycles.issue_ns("gpsimd", TRN2)
FIRST_BYTE = ISSUE + TRN2.dma_latency_ns - TRN2.dma_issue_ns
EXP_512 = (512 + COSTS.scalar_start_cycles) / TRN2.scalar_ghz
SCALAR_LATENCY = COSTS.latency_cycles / TRN2.scalar_ghz


def work(body, *args, **options):
    return profile_of(body, *args, **options).work


def profile_of(body, target="trn2", lnc=1, shape=(128, 8192), dtype="float32", reorder=False):
    def kernel(x):
        body(x)
        return x

    with sim.simulating(target, device_rules=False):
        trace = sim.trace_kernel(nki.jit(kernel)[lnc], sim.Spec(shape, dtype))
    return timing.profile_traces([trace], timeline=True, reorder=reorder)


def tile(columns, dtype=nl.float32, rows=128, address=None):
    return nl.ndarray((rows, columns), dtype, buffer=nl.sbuf, address=address)


def bank(columns=512, rows=128):
    return nl.ndarray((rows, columns), nl.float32, buffer=nl.psum)


def half(columns):
    return tile(columns, nl.bfloat16)


def add(dst, left, right):
    nisa.tensor_tensor(dst=dst, data1=left, data2=right, op=nl.add)


def exp(dst, data):
    nisa.activation(dst=dst, op=nl.exp, data=data)


def copy(dst, src):
    nisa.tensor_copy(dst=dst, src=src, engine=nisa.engine.vector)


def square(dst, data):
    """An activation that needs no table."""
    nisa.activation(dst=dst, op=nl.square, data=data)


def load(dst, src, engine=None):
    options = {} if engine is None else {"dge_mode": nisa.dge_mode.hwdge, "engine": engine}
    nisa.dma_copy(dst=dst, src=src, **options)


# Cycles for the elements, on trn1 and on trn2, as published. Each instruction also has a fixed cost.
CYCLES = {
    "fp32 copy": (1024, 512, lambda n: copy(tile(n), tile(n))),
    "bf16 copy": (1024, 256, lambda n: copy(half(n), half(n))),
    "strided bf16 copy": (1024, 512, lambda n: copy(half(n), half(2 * n)[:, ::2])),
    "widely strided copy": (2048, 2048, lambda n: copy(tile(n), tile(8 * n)[:, ::8])),
    "fp32 add": (2048, 1024, lambda n: add(tile(n), tile(n), tile(n))),
    "fp32 scale and add": (
        2048,
        1024,
        lambda n: nisa.scalar_tensor_tensor(tile(n), tile(n), nl.multiply, 2.0, nl.add, tile(n)),
    ),
    "add from PSUM": (1024, 1024, lambda n: add(tile(n), tile(n), bank(n))),
    "bf16 add": (1024, 512, lambda n: add(half(n), half(n), half(n))),
    "reduce": (1024, 1024, lambda n: nisa.tensor_reduce(dst=tile(1), op=nl.add, data=tile(n), axis=1)),
    "bf16 reduce": (512, 512, lambda n: nisa.tensor_reduce(dst=half(1), op=nl.add, data=half(n), axis=1)),
    "bf16 zeros": (512, 512, lambda n: nisa.memset(dst=half(n), value=0.0, engine=nisa.engine.vector)),
    "activation": (1024, 1024, lambda n: square(tile(n), tile(n))),
    "one partition": (1024, 1024, lambda n: square(tile(n, rows=1), tile(n, rows=1))),
    "iota": (1024, 1024, lambda n: nisa.iota(dst=tile(n, nl.int32), pattern=[[1, n]])),
}


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("name", CYCLES)
def test_published_cycles(name, target):
    on_v2, on_v3, issue = CYCLES[name]
    short, long = (work(lambda x, n=n: issue(n), target) for n in (1024, 2048))
    ghz = getattr(TARGETS[target], f"{long.limiting_engine}_ghz")
    assert (long.time_ns - short.time_ns) * ghz == pytest.approx(on_v2 if target == "trn1" else on_v3)


BY_OPERAND = {
    "bias": (136, lambda operand: nisa.activation(tile(512), nl.square, tile(512), bias=operand())),
    "scale": (136, lambda operand: nisa.activation(tile(512), nl.square, tile(512), scale=operand())),
    "tensor_scalar": (
        64,
        lambda operand: nisa.tensor_scalar(tile(512), tile(512), nl.add, operand(), engine=nisa.engine.vector),
    ),
    "scan": (64, lambda operand: nisa.tensor_tensor_scan(tile(512), tile(512), tile(512), operand(), nl.add, nl.add)),
}


@pytest.mark.parametrize("name", BY_OPERAND)
def test_a_column_costs_more_than_a_constant(name):
    more_cycles, issue = BY_OPERAND[name]
    constant, column = work(lambda x: issue(lambda: 2.0)), work(lambda x: issue(lambda: tile(1)))
    ghz = getattr(TRN2, f"{column.limiting_engine}_ghz")
    assert (column.time_ns - constant.time_ns) * ghz == pytest.approx(more_cycles)


def test_scalar_starts_a_copy_sooner_than_an_activation():
    copied = work(lambda x: nisa.tensor_copy(tile(512), tile(512), engine=nisa.engine.scalar))
    activated = work(lambda x: nisa.activation(tile(512), nl.copy, tile(512)))
    assert (copied.time_ns, activated.time_ns) == pytest.approx(((512 + 105) / TRN2.scalar_ghz, EXP_512))


@pytest.mark.parametrize(("rows", "columns", "noted"), [(128, 1, True), (128, 2, True), (128, 4, False), (1, 1, False)])
def test_a_store_of_many_narrow_runs_gets_a_note(rows, columns, noted):
    stored = profile_of(lambda x: nisa.dma_copy(x[:rows, :columns], tile(columns, rows=rows)))
    assert ["runs of at most 8 bytes" in note for note in stored.notes] == [True] * noted
    assert not profile_of(lambda x: load(tile(columns, rows=rows), x[:rows, :columns])).notes


def test_a_chain_of_one_element_instructions_takes_the_measured_189_ns_each():
    def body(x):
        value = tile(1)
        for _ in range(100):
            square(value, value)

    assert work(body, "trn1").time_ns == pytest.approx(100 * 189, rel=0.01)


@pytest.mark.parametrize(("target", "cycles_each"), [("trn1", 163), ("trn2", 64)])
def test_independent_short_instructions_pay_a_fixed_time_only_on_v2(target, cycles_each):
    result = work(lambda x: [copy(tile(1), tile(1)) for _ in range(100)], target)
    assert result.time_ns * TARGETS[target].vector_ghz == pytest.approx(100 * cycles_each, rel=0.01)


@pytest.mark.parametrize(("interleaved", "reorder", "waits"), [(False, False, 38), (True, False, 0), (False, True, 0)])
def test_only_interleaving_or_reordering_hides_the_wait_between_dependent_instructions(interleaved, reorder, waits):
    def body(x):
        first, second = tile(512), tile(512)
        for value in [first, second] * 20 if interleaved else [first] * 20 + [second] * 20:
            square(value, value)

    assert work(body, reorder=reorder).time_ns == pytest.approx(40 * EXP_512 + waits * SCALAR_LATENCY)


def test_four_partitions_use_one_dma_engine_as_measured():
    result = work(
        lambda x: load(tile(4096, nl.bfloat16, rows=4), x, nisa.engine.sync), shape=(4, 4096), dtype="bfloat16"
    )
    assert result.engine_busy_ns["dma"] == pytest.approx(1416, rel=0.01)
    assert result.time_ns == pytest.approx(1300 + result.engine_busy_ns["dma"])
    assert result.hbm_bytes == 32768


@pytest.mark.parametrize(
    ("second", "expected"), [(0, 32 * LOAD_2K), (64, cycles.issue_ns("gpsimd", TRN2, runs=64) + 16 * LOAD_2K)]
)
def test_transfers_queue_only_on_the_same_engines(second, expected):
    def body(x):
        load(tile(8192)[0:64, :], x[0:64, :])
        load(tile(8192)[second : second + 64, :], x[0:64, :])

    assert work(body).time_ns == pytest.approx(TRN2.dma_latency_ns + expected)


@pytest.mark.parametrize(("engine", "loads_first"), [(None, 16 + 1), ("sync", 2)])
def test_a_queue_is_served_in_order_and_queues_share_the_engines(engine, loads_first):
    def body(x):
        load(tile(8192), x)
        small = tile(512)
        load(small, x[:, 0:512], engine and nisa.engine.sync)
        for _ in range(100):
            square(tile(512), small)

    computing_from = work(body).time_ns - 100 * EXP_512
    assert computing_from == pytest.approx(FIRST_BYTE + loads_first * LOAD_2K, abs=150)


def test_short_runs_cost_more_than_their_bytes():
    def busy(step):
        return work(lambda x: load(tile(512), x[:, : 512 * step : step])).engine_busy_ns["dma"]

    assert busy(1) == pytest.approx(LOAD_2K)
    assert busy(2) >= 8 * 512 * COSTS.dma_run_ns


@pytest.mark.parametrize(("engine", "each"), [("gpsimd", ISSUE), ("sync", 650)])
def test_small_transfers_are_limited_by_their_issue(engine, each):
    def body(x):
        for column in range(50):
            load(tile(64), x[:, 64 * column : 64 * column + 64], nisa.engine.sync if engine == "sync" else None)

    result = work(body)
    assert (result.limiting_engine, result.bound) == (engine, "issuing transfers")
    assert result.time_ns == pytest.approx(50 * each + 650, rel=0.01)


def test_prepared_descriptors_free_sync_sooner_but_bring_the_data_no_sooner():
    result = work(lambda x: nisa.dma_copy(dst=tile(512), src=x[:, 0:512], dge_mode=nisa.dge_mode.none))
    assert result.engine_busy_ns["sync"] == COSTS.trigger_ns < TRN2.dma_issue_ns
    assert result.time_ns == pytest.approx(TRN2.dma_latency_ns + LOAD_2K)


@pytest.mark.parametrize(("engine", "delayed"), [(None, True), ("sync", False)])
def test_a_plain_transfer_waits_behind_gpsimds_other_work(engine, delayed):
    def body(x):
        nisa.iota(dst=tile(16384, nl.int32), pattern=[[1, 16384]])
        load(tile(8192), x, engine and nisa.engine.sync)

    result = work(body)
    assert (result.time_ns > result.engine_busy_ns["gpsimd"] + 16 * LOAD_2K) == delayed


def stream(x, buffer):
    for column in range(0, 8192, 512):
        values = buffer()
        load(values, x[:, column : column + 512])
        square(values, values)


def test_fresh_tiles_overlap_and_a_reused_tile_serialises():
    def reusing(x):
        only = tile(512)
        stream(x, lambda: only)

    assert work(lambda x: stream(x, lambda: tile(512))).time_ns == pytest.approx(FIRST_BYTE + 16 * LOAD_2K + EXP_512)
    serial = work(reusing)
    assert serial.time_ns == pytest.approx(16 * (FIRST_BYTE + LOAD_2K + EXP_512) + 15 * SCALAR_LATENCY)
    assert (serial.bound, serial.limiting_engine, serial.waited_for) == ("waiting", "dma", "scalar")
    assert work(lambda x: stream(x, lambda: tile(512, address=(0, 0)))).time_ns == serial.time_ns


@pytest.mark.parametrize(("reorder", "overlaps"), [(False, False), (True, True)])
def test_slices_of_one_tile_depend_on_each_other_unless_the_back_end_reorders(reorder, overlaps):
    def body(x):
        ring, slots = tile(8192), iter(range(0, 8192, 512))
        stream(x, lambda: ring[:, nl.ds(next(slots), 512)])

    assert (work(body, reorder=reorder).time_ns < 16 * (FIRST_BYTE + LOAD_2K)) == overlaps


@pytest.mark.parametrize(("loads_on", "overlaps"), [(None, False), ("sync", True)])
def test_a_store_that_waits_holds_up_later_loads_of_its_engine(loads_on, overlaps):
    def body(x):
        result = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        for column in range(0, 8192, 512):
            values = tile(512)
            load(values, x[:, column : column + 512], loads_on and nisa.engine.sync)
            square(values, values)
            nisa.dma_copy(dst=result[:, column : column + 512], src=values)

    assert (work(body).time_ns < 16 * (FIRST_BYTE + LOAD_2K + EXP_512)) == overlaps


@pytest.mark.parametrize(
    ("functions", "loads"),
    [
        (["exp", "silu"] * 4, 8),
        (["exp"] * 4 + ["silu"] * 4, 2),
        (["exp", "log", "square", "exp"], 1),
        (["tanh", "silu", "tanh", "sin"], 1),
        (["relu", "copy"], 0),
    ],
)
def test_changing_the_table_set_costs_a_load(functions, loads):
    def body(x):
        for function in functions:
            nisa.activation(dst=tile(512), op=getattr(nl, function), data=tile(512))

    assert work(body).time_ns == pytest.approx(len(functions) * EXP_512 + loads * 1283)


def test_reordering_loads_a_table_set_only_after_the_last_use_of_the_one_before():
    def body(x):
        values = tile(8192)
        load(values, x)
        exp(tile(512), values[:, 0:512])
        nisa.activation(dst=tile(512), op=nl.silu, data=tile(512))

    assert work(body, reorder=True).time_ns == pytest.approx(FIRST_BYTE + 16 * LOAD_2K + 2 * EXP_512 + 1283)


def test_a_fresh_tile_waits_for_room():
    def body(x):
        ballast = tile(TRN2.sbuf_bytes // 4 - 512)
        nisa.memset(dst=ballast[:, 0:1], value=0.0)
        stream(x, lambda: tile(512))
        copy(ballast[:, 1:2], ballast[:, 0:1])

    result = work(body)
    assert result.time_ns > 16 * (FIRST_BYTE + LOAD_2K)
    assert result.spilled_bytes == 0


@pytest.mark.filterwarnings("ignore")
def test_tiles_that_do_not_fit_are_spilled():
    def body(x):
        tiles = [tile(8192) for _ in range(8)]
        for each in tiles:
            nisa.memset(dst=each, value=0.0)
        for each in tiles:
            exp(each, each)

    profile = profile_of(body)
    assert profile.hbm_bytes == profile.work.spilled_bytes == 2 * 2 * 128 * 8192 * 4
    assert "spilling" in profile.notes[0]


@pytest.mark.parametrize(
    ("column", "reorder", "waits"), [(512, False, True), (0, True, True), (511, True, True), (512, True, False)]
)
def test_a_load_waits_for_a_store_to_its_tensor_or_with_reordering_to_its_bytes(column, reorder, waits):
    def body(x):
        nisa.dma_copy(dst=x[:, 0:512], src=tile(512))
        nisa.dma_copy(dst=tile(512), src=x[:, column : column + 512])

    assert work(body, reorder=reorder).time_ns == pytest.approx(FIRST_BYTE * (1 + waits) + 2 * LOAD_2K)


def test_stores_to_one_tensor_overlap_but_loads_into_one_tile_do_not():
    def moving(storing):
        def body(x):
            values = tile(8192)
            for column in range(0, 8192, 512):
                sides = x[:, column : column + 512], values[:, column : column + 512]
                nisa.dma_copy(*(sides if storing else sides[::-1]))

        return work(body).time_ns

    assert moving(storing=True) == pytest.approx(FIRST_BYTE + 16 * LOAD_2K)
    assert moving(storing=False) == pytest.approx(16 * (FIRST_BYTE + LOAD_2K))


@pytest.mark.parametrize(("target", "overlaps"), [("trn1", False), ("trn2", True)])
@pytest.mark.parametrize("rival", ["psum", "sbuf"])
def test_engines_share_ports_on_v2(rival, target, overlaps):
    def body(x):
        if rival == "psum":
            copy(tile(512), bank())
            square(tile(512), bank())
        else:
            copy(tile(512), tile(512))
            nisa.iota(dst=tile(512, nl.int32), pattern=[[1, 512]])

    result = work(body, target)
    assert (result.time_ns < 0.99 * sum(result.engine_busy_ns.values())) == overlaps


def test_vector_and_scalar_take_turns_at_one_psum_bank():
    def body(x):
        shared = bank()
        copy(tile(512), shared)
        square(tile(512), shared)

    result = work(body)
    assert result.time_ns == pytest.approx(sum(result.engine_busy_ns.values()))


def test_matmuls_on_different_parts_of_the_array_overlap():
    def time_ns(second_row):
        def body(x):
            for row in (0, second_row) * 200:
                stationary, moving = half(128)[row : row + 64, :], half(512)[row : row + 64, :]
                place = {"tile_position": (row, 0), "tile_size": (64, 128)}
                nisa.nc_matmul(dst=bank(), stationary=stationary, moving=moving, accumulate=False, **place)

        return work(body).time_ns

    assert time_ns(64) == pytest.approx(time_ns(0) / 2, rel=0.1)


def test_tensor_runs_at_half_rate_after_a_long_pause():
    def time_ns(pause_elements):
        def body(x):
            moving = half(8192)
            for _ in range(10):
                square(moving[:, 0:pause_elements], moving[:, 0:pause_elements])
                for _ in range(64):
                    nisa.nc_matmul(dst=bank(), stationary=half(128), moving=moving[:, 0:512], accumulate=False)

        return work(body).time_ns - 10 * pause_elements / TRN2.scalar_ghz

    assert time_ns(8192) - time_ns(512) == pytest.approx(9 * COSTS.tensor_warming_ns / 2, rel=0.01)


def test_the_time_lost_at_half_rate_is_named():
    def body(x):
        for _ in range(64):
            nisa.nc_matmul(dst=bank(), stationary=half(128), moving=half(512), accumulate=False)

    assert work(body).waited_for_ns["its throttle"] == pytest.approx(COSTS.tensor_warming_ns / 2)


@pytest.mark.parametrize(("pause_elements", "few", "slowdown"), [(2400, 2, 2), (256, 6, 1)])
def test_tensor_stays_at_half_rate_while_it_is_mostly_idle(pause_elements, few, slowdown):
    def time_ns(rounds, matmuls):
        def body(x):
            moving = half(4096)
            for _ in range(rounds):
                square(moving[:, 0:pause_elements], moving[:, 0:pause_elements])
                for _ in range(matmuls):
                    nisa.nc_matmul(dst=bank(), stationary=half(128), moving=moving[:, 0:512], accumulate=False)

        return work(body).time_ns

    def round_ns(matmuls):
        return (time_ns(60, matmuls) - time_ns(40, matmuls)) / 20

    full_rate_ns = cycles.product_ns(cycles.Product(128, 128, 512), TRN2)
    assert round_ns(few + 1) - round_ns(few) == pytest.approx(full_rate_ns * slowdown)


def test_each_trip_of_a_device_loop_drains_and_costs_its_own_time():
    def body(x):
        def trip(i):
            values = tile(512)
            load(values, x[:, 0:512])
            square(values, values)

        nl.fori_loop(0, 1000, trip)
        square(tile(512), tile(512))

    trip_ns = FIRST_BYTE + LOAD_2K + EXP_512 + SCALAR_LATENCY + COSTS.loop_trip_ns
    result = work(body)
    assert result.time_ns == pytest.approx(COSTS.loop_entry_ns + 1000 * trip_ns + EXP_512)
    assert (result.hbm_bytes, result.instructions) == (1000 * 128 * 2048, 2001)
    assert result.waited_for == "a device loop"
    assert sum(result.waited_for_ns.values()) == pytest.approx(result.time_ns - max(result.engine_busy_ns.values()))


def test_two_cores_share_the_bandwidth_of_a_stack_only_while_both_use_it():
    def rate(cores):
        result = work(lambda x: load(tile(8192), x) if nl.program_id(0) in cores else None, lnc=2)
        return result.hbm_bytes / (result.time_ns - FIRST_BYTE)

    assert rate([0]) == pytest.approx(16 * 23)
    assert rate([0, 1]) == pytest.approx(657, rel=0.03)


def test_a_barrier_waits_for_the_other_core():
    def body(x):
        if nl.program_id(0) == 1:
            nisa.dma_copy(dst=x[:, 0:512], src=tile(512))
        nisa.core_barrier(data=x, cores=(0, 1))
        if nl.program_id(0) == 0:
            nisa.dma_copy(dst=tile(512), src=x[:, 0:512])

    result = work(body, lnc=2)
    assert result.time_ns == pytest.approx(2 * (FIRST_BYTE + LOAD_2K) + COSTS.core_barrier_ns)
    assert result.waited_for == "the other core"


def test_an_exchange_by_the_ordinary_dma_starts_with_a_handshake():
    def body(x):
        other = 1 - nl.program_id(0)
        nisa.sendrecv(src=tile(512), dst=tile(512), send_to_rank=other, recv_from_rank=other, pipe_id=0)

    assert work(body, lnc=2).time_ns == pytest.approx(COSTS.exchange_handshake_ns + FIRST_BYTE + LOAD_2K)


def test_a_collective_takes_its_measured_time_and_its_launch_pays_the_barrier_once():
    def body(x):
        for _ in range(3):
            part, total = (nl.ndarray((128, 32), x.dtype, buffer=nl.private_hbm) for _ in range(2))
            ncc.all_reduce(srcs=[part], dsts=[total], replica_group=ncc.ReplicaGroup([[0, 1, 2, 3]]), op=nl.add)

    profile = profile_of(body)
    assert profile.work.time_ns == profile.work.collective_ns == pytest.approx(3 * 11_300, rel=0.02)
    assert profile.launch_overhead_ns == TRN2.launch_ns + 1e6


def test_a_very_long_sum_into_one_psum_tile_slows_down():
    def body(x):
        total, stationary, moving = bank(1), half(128), half(1)
        for step in range(cycles.PSUM_SUMS_MAX + 100):
            nisa.nc_matmul(dst=total, stationary=stationary, moving=moving, accumulate=step > 0)

    each = cycles.product_ns(cycles.Product(128, 128, 1), TRN2)
    assert work(body).engine_busy_ns["tensor"] == pytest.approx(8292 * each + 100 * cycles.DEEP_SUM_NS)


def test_a_kernel_that_places_its_own_tiles_is_reordered_unless_told_otherwise():
    def body(x, addresses):
        first, second = (tile(512, address=address) for address in addresses)
        for value in [first] * 20 + [second] * 20:
            square(value, value)

    placed, free = (
        profile_of(partial(body, addresses=each), reorder=None) for each in ([(0, 0), (0, 2048)], [None] * 2)
    )
    assert placed.work.time_ns == pytest.approx(40 * EXP_512) and "reordered" in placed.notes[0]
    assert free.work.time_ns == work(partial(body, addresses=[(0, 0), (0, 2048)])).time_ns > placed.work.time_ns
    assert not free.notes


def test_a_call_counts_once_even_if_one_core_makes_calls_that_the_other_skips():
    def alone():
        square(tile(512), tile(512))

    def shared():
        copy(tile(512), tile(512))

    def layers(x):
        for _ in range(12):
            if nl.program_id(0) == 0:
                alone()
            shared()
        return x

    with sim.simulating("trn2"):
        launch = time_launch(sim.trace_kernel(nki.jit(layers)[2], sim.Spec((1,), "float32")))
    assert Counter(call.function for call in launch.calls) == {"alone": 12, "shared": 12}


@pytest.mark.parametrize(("columns", "runs"), [(512, False), (256, True)])
def test_zeroing_that_a_matmul_overwrites_is_removed(columns, runs):
    def body(x):
        total = bank()
        nisa.memset(dst=total, value=0.0)
        nisa.nc_matmul(dst=total[:, 0:columns], stationary=half(128), moving=half(columns))

    assert bool(work(body).engine_busy_ns["vector"]) == runs


def test_loading_ahead_is_charged_only_to_the_call_that_waits_for_it():
    def fetch(weights, x):
        load(weights, x)

    def meanwhile():
        square(tile(512), tile(512))

    def use(weights):
        square(tile(512), weights[:, 0:512])

    def launch(x):
        weights = tile(8192)
        fetch(weights, x)
        meanwhile()
        use(weights)
        return x

    with sim.simulating("trn2"):
        timed = time_launch(sim.trace_kernel(nki.jit(launch), sim.Spec((128, 8192), "float32")))
    times = {call.function: work.time_ns for call, work in timed.calls.items()}
    assert times == pytest.approx({"fetch": 0, "meanwhile": EXP_512, "use": FIRST_BYTE + 16 * LOAD_2K})
    assert sum(timed.work.waited_for_ns.values()) == pytest.approx(FIRST_BYTE + EXP_512)


def test_a_matmul_that_partly_starts_a_sum_costs_as_any_other():
    def body(x):
        total = bank()
        for columns in 256, 512:
            nisa.nc_matmul(dst=total[:, 0:columns], stationary=half(128), moving=half(columns))

    assert work(body).engine_busy_ns["tensor"] * TRN2.tensor_ghz == pytest.approx(768 + 2 * COSTS.matmul_start_cycles)


def test_an_empty_launch_costs_the_constant():
    assert profile_of(lambda x: None).latency_ns == TRN2.launch_ns


def test_cores_that_wait_for_each_other_get_no_time():
    def body(x):
        values, other = tile(512), 1 - nl.program_id(0)
        steps = [
            lambda: nisa.sendrecv(src=values, dst=values, send_to_rank=other, recv_from_rank=other, pipe_id=0),
            lambda: nisa.dma_copy(dst=x[:, 0:512], src=values),
            lambda: nisa.core_barrier(data=x, cores=(0, 1)),
        ]
        for step in steps if other else steps[::-1]:
            step()

    with pytest.raises(InputError, match="wait for each other"):
        work(body, lnc=2)
