"""Each documented cost and each kind of dependency, on a kernel small enough to work out by hand."""

import pytest

from ranvier import sim, timing
from ranvier.errors import InputError
from ranvier.target import TARGETS

with sim.simulating():
    import nki
    import nki.collectives as ncc
    import nki.isa as nisa
    import nki.language as nl

TRN2 = TARGETS["trn2"]
LOAD_2K = 8 * 2048 / 23


def work(body, target="trn2", lnc=1, shape=(128, 8192), dtype="float32"):
    return profile_of(body, target, lnc, shape, dtype).work


def profile_of(body, target="trn2", lnc=1, shape=(128, 8192), dtype="float32"):
    def kernel(x):
        body(x)
        return x

    with sim.simulating(target):
        return timing.profile_traces([sim.trace_kernel(nki.jit(kernel)[lnc], sim.Spec(shape, dtype))], timeline=True)


def tile(columns, dtype=nl.float32, rows=128, address=None):
    return nl.ndarray((rows, columns), dtype, buffer=nl.sbuf, address=address)


def bank(columns=512, rows=128):
    return nl.ndarray((rows, columns), nl.float32, buffer=nl.psum)


def half(columns):
    return tile(columns, nl.bfloat16)


def matmul(dtype, columns, dst=None, **options):
    dst = bank(columns) if dst is None else dst
    nisa.nc_matmul(dst=dst, stationary=tile(128, dtype), moving=tile(columns, dtype), accumulate=False, **options)


def add(dst, left, right):
    nisa.tensor_tensor(dst=dst, data1=left, data2=right, op=nl.add)


def exp(dst, data):
    nisa.activation(dst=dst, op=nl.exp, data=data)


def copy(dst, src):
    nisa.tensor_copy(dst=dst, src=src, engine=nisa.engine.vector)


def summing_exp():
    nisa.activation(
        dst=tile(512),
        op=nl.exp,
        data=tile(512),
        reduce_op=nl.add,
        reduce_res=tile(1),
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )


CYCLES = {
    "bf16 matmul": ("tensor", 512, 512, lambda: matmul(nl.bfloat16, 512)),
    "fp32 matmul": ("tensor", 2048, 2048, lambda: matmul(nl.float32, 512)),
    "matmul with ones": ("tensor", 1024, 1024, lambda: matmul(nl.float32, 512, is_stationary_onezero=True)),
    "narrow matmul": ("tensor", 64, 64, lambda: matmul(nl.bfloat16, 8)),
    "fp32 transpose": ("tensor", 512, 256, lambda: nisa.nc_transpose(dst=bank(128), data=tile(128))),
    "fp32 copy": ("vector", 1024, 1024, lambda: copy(tile(1024), tile(1024))),
    "bf16 copy": ("vector", 1024, 256, lambda: copy(half(1024), half(1024))),
    "strided bf16 copy": ("vector", 1024, 512, lambda: copy(half(1024), half(2048)[:, ::2])),
    "widely strided copy": ("vector", 512, 512, lambda: copy(tile(256), tile(2048)[:, ::8])),
    "casting copy": ("vector", 1024, 1024, lambda: copy(half(1024), tile(1024))),
    "fp32 add": ("vector", 1024, 1024, lambda: add(tile(512), tile(512), tile(512))),
    "add from PSUM": ("vector", 512, 512, lambda: add(tile(512), tile(512), bank())),
    "bf16 add": ("vector", 512, 256, lambda: add(half(512), half(512), half(512))),
    "reduce": ("vector", 512, 512, lambda: nisa.tensor_reduce(dst=tile(1), op=nl.add, data=tile(512), axis=1)),
    "bf16 reduce": ("vector", 256, 256, lambda: nisa.tensor_reduce(dst=half(1), op=nl.add, data=half(512), axis=1)),
    "reciprocal": ("vector", 4096, 4096, lambda: nisa.reciprocal(dst=tile(512), data=tile(512))),
    "bf16 zeros": ("vector", 256, 256, lambda: nisa.memset(dst=half(512), value=0.0, engine=nisa.engine.vector)),
    "activation": ("scalar", 512, 512, lambda: exp(tile(512), tile(512))),
    "one partition": ("scalar", 512, 512, lambda: exp(tile(512, rows=1), tile(512, rows=1))),
    "activation with a sum": ("scalar", 576, 576, summing_exp),
    "iota": ("gpsimd", 662, 662, lambda: nisa.iota(dst=tile(512, nl.int32), pattern=[[1, 512]])),
}


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("name", CYCLES)
def test_published_cycles(name, target):
    engine, on_v2, on_v3, issue = CYCLES[name]
    ghz = getattr(TARGETS[target], f"{engine}_ghz")
    result = work(lambda x: issue(), target)
    assert result.engine_busy_ns[engine] * ghz == pytest.approx(on_v2 if target == "trn1" else on_v3)
    assert result.limiting_engine == engine


def test_a_chain_of_one_element_instructions_takes_the_measured_189_ns_each():
    def body(x):
        value = tile(1)
        for _ in range(100):
            exp(value, value)

    assert work(body, "trn1").time_ns == pytest.approx(100 * 189, rel=0.01)


def test_independent_work_hides_the_wait_between_dependent_instructions():
    def chains(count):
        def body(x):
            for _ in range(count):
                value = tile(512)
                for _ in range(20):
                    exp(value, value)

        return work(body).time_ns * TRN2.scalar_ghz / (20 * count)

    assert chains(1) == pytest.approx(512 + 100 * 19 / 20)
    assert chains(2) == pytest.approx(512, rel=0.01)


def test_four_partitions_use_one_dma_engine_as_measured():
    def body(x):
        nisa.dma_copy(dst=tile(4096, nl.bfloat16, rows=4), src=x)

    result = work(body, shape=(4, 4096), dtype="bfloat16")
    assert result.engine_busy_ns["dma"] == pytest.approx(1416, rel=0.01)
    assert result.time_ns == pytest.approx(1300 + result.engine_busy_ns["dma"])
    assert result.hbm_bytes == 32768


@pytest.mark.parametrize(("second", "expected"), [(0, 2), (64, 1)])
def test_transfers_queue_only_on_the_same_engines(second, expected):
    def body(x):
        nisa.dma_copy(dst=tile(8192)[0:64, :], src=x[0:64, :])
        nisa.dma_copy(dst=tile(8192)[second : second + 64, :], src=x[0:64, :])

    assert work(body).engine_busy_ns["dma"] == pytest.approx(expected * 16 * LOAD_2K)


def test_short_runs_cost_as_much_as_longer_ones():
    def load(step):
        return work(lambda x: nisa.dma_copy(dst=tile(512), src=x[:, : 512 * step : step])).engine_busy_ns["dma"]

    assert load(1) == pytest.approx(LOAD_2K)
    assert load(2) == pytest.approx(8 * 512 * 30)


def test_small_transfers_are_limited_by_their_issue():
    def body(x):
        for column in range(50):
            nisa.dma_copy(dst=tile(64), src=x[:, 64 * column : 64 * column + 64])

    result = work(body)
    assert result.limiting_engine == "sync"
    assert result.time_ns == pytest.approx(49 * 600 + 1300 + 8 * 30)


def stream(x, buffer):
    for column in range(0, 8192, 512):
        values = buffer()
        nisa.dma_copy(dst=values, src=x[:, column : column + 512])
        exp(values, values)


def test_fresh_tiles_overlap_and_a_reused_tile_serialises():
    def reusing(x):
        only = tile(512)
        stream(x, lambda: only)

    compute = (512 + 100) / TRN2.scalar_ghz
    assert work(lambda x: stream(x, lambda: tile(512))).time_ns == pytest.approx(1300 + 16 * LOAD_2K + compute)
    assert work(reusing).time_ns == pytest.approx(16 * (1300 + LOAD_2K + compute))
    assert work(lambda x: stream(x, lambda: tile(512, address=(0, 0)))).time_ns == work(reusing).time_ns


def test_a_fresh_tile_waits_for_room():
    def body(x):
        ballast = tile(TRN2.sbuf_bytes // 4 - 512)
        nisa.memset(dst=ballast[:, 0:1], value=0.0)
        stream(x, lambda: tile(512))
        copy(ballast[:, 1:2], ballast[:, 0:1])

    result = work(body)
    assert result.time_ns > 16 * (1300 + LOAD_2K)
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


@pytest.mark.parametrize(("column", "waits"), [(0, True), (511, True), (512, False)])
def test_a_load_waits_only_for_a_store_to_the_same_columns(column, waits):
    def body(x):
        nisa.dma_copy(dst=x[:, 0:512], src=tile(512))
        nisa.dma_copy(dst=tile(512), src=x[:, column : column + 512])

    assert work(body).time_ns == pytest.approx(1300 + 2 * LOAD_2K + 1300 * waits)


@pytest.mark.parametrize(("target", "overlaps"), [("trn1", False), ("trn2", True)])
@pytest.mark.parametrize("rival", ["psum", "sbuf"])
def test_engines_share_ports_on_v2(rival, target, overlaps):
    def body(x):
        if rival == "psum":
            copy(tile(512), bank())
            exp(tile(512), bank())
        else:
            copy(tile(512), tile(512))
            nisa.iota(dst=tile(512, nl.int32), pattern=[[1, 512]])

    result = work(body, target)
    assert (result.time_ns < 0.99 * sum(result.engine_busy_ns.values())) == overlaps


def test_vector_and_scalar_take_turns_at_one_psum_bank():
    def body(x):
        shared = bank()
        copy(tile(512), shared)
        exp(tile(512), shared)

    result = work(body)
    assert result.time_ns >= sum(result.engine_busy_ns.values())


@pytest.mark.parametrize(("second_row", "cycles"), [(0, 1024), (64, 768)])
def test_matmuls_on_different_parts_of_the_array_overlap(second_row, cycles):
    def body(x):
        for row in 0, second_row:
            stationary, moving = half(128)[row : row + 64, :], half(512)[row : row + 64, :]
            place = {"tile_position": (row, 0), "tile_size": (64, 128)}
            nisa.nc_matmul(dst=bank(), stationary=stationary, moving=moving, accumulate=False, **place)

    assert work(body).time_ns * TRN2.tensor_ghz == pytest.approx(cycles)


def test_each_trip_of_a_device_loop_drains():
    def body(x):
        def trip(i):
            values = tile(512)
            nisa.dma_copy(dst=values, src=x[:, 0:512])
            exp(values, values)

        nl.fori_loop(0, 1000, trip)
        exp(tile(512), tile(512))

    compute = (512 + 100) / TRN2.scalar_ghz
    result = work(body)
    assert result.time_ns == pytest.approx(1000 * (1300 + LOAD_2K + compute) + compute)
    assert result.hbm_bytes == 1000 * 128 * 2048
    assert result.instructions == 2001


def test_two_cores_share_the_bandwidth_of_a_stack():
    result = work(lambda x: nisa.dma_copy(dst=tile(8192), src=x), lnc=2)
    assert result.hbm_bytes / result.engine_busy_ns["dma"] == pytest.approx(716)


def test_a_barrier_waits_for_the_other_core():
    def body(x):
        if nl.program_id(0) == 1:
            nisa.dma_copy(dst=x[:, 0:512], src=tile(512))
        nisa.core_barrier(data=x, cores=(0, 1))
        if nl.program_id(0) == 0:
            nisa.dma_copy(dst=tile(512), src=x[:, 0:512])

    assert work(body, lnc=2).time_ns == pytest.approx(2 * (1300 + 128 * 2048 / 358))


def test_collectives_are_reported_as_not_modelled():
    def body(x):
        total = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        ncc.all_reduce(srcs=[x], dsts=[total], replica_group=ncc.ReplicaGroup([[0, 1]]), op=nl.add)

    assert any("all_reduce is not modelled" in note for note in profile_of(body).notes)


def test_an_empty_launch_costs_the_constant():
    assert profile_of(lambda x: None).latency_ns == 20_000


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
