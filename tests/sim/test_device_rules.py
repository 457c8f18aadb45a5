"""Each rule reported from devices has a kernel that breaks it, and a twin that does not.

A case is one function. It is called with `True` for the risky form and `False` for the safe one.
"""

import re
import warnings
from pathlib import Path

import pytest

from ranvier import sim
from ranvier.sim.reported.catalogue import RULES
from tests.support.kernels import nisa, nki, nl, output, tile

STRICT = False
CASES = []
ncc = nki.collectives
ALONE = ncc.ReplicaGroup([[0]])


def case(rule, target, lnc=1, x=(128, 8), disputed=False, legal_on=None):
    def register(kernel):
        details = rule, kernel, target, lnc, sim.Spec(x, "float32"), disputed, legal_on
        CASES.append(pytest.param(*details, id=f"{rule}-{kernel.__name__}-{target}"))
        return kernel

    return register


def full(dtype="float32", columns=8):
    return tile(128, columns, dtype=dtype)


def psum(columns=8, dtype="float32"):
    return nl.ndarray((128, columns), dtype, nl.psum)


def product(dst, accumulate):
    nisa.nc_matmul(dst, full(columns=128), full(columns=dst.shape[1]), accumulate=accumulate)


def total(dst, explicit=True):
    for term in range(3):
        product(dst, term > 0 if explicit else None)


def loop(body, trips=2):
    nl.fori_loop(0, trips, lambda i: body(i) and None)


def index():
    return tile(1, 1, dtype="int32")


def described(offset):
    return offset.ap([[offset.shape[1], 1], [1, 1]], 0)


def row(x, offset, start=0):
    return nl.load(x.ap([[8, 1], [1, 8]], start, scalar_offset=offset))


def scratch(name, buffer=nl.private_hbm, shape=(128, 8)):
    return nl.ndarray(shape, "float32", buffer, name)


@case("R1", "trn1", legal_on="trn2")
@case("R1", "inf2")
def copy_with_bias(x, risky):
    nisa.activation(full(), nl.copy, full(), bias=full(columns=1) if risky else 1.5)
    nisa.activation(full(), nl.relu, full(), bias=full(columns=1))


def hand_over(x, shared):
    core = nl.program_id()
    nisa.dma_copy(shared[core], x[core])
    nisa.core_barrier(shared, (0, 1))
    nl.load(shared[1 - core])


@case("R2", "trn2", lnc=2)
def unnamed_scratch(x, risky):
    hand_over(x, scratch("" if risky else "halves", nl.shared_hbm))


@case("R2", "trn2", lnc=2, disputed=True)
def unnamed_result(x, risky):
    hand_over(x, result := scratch("" if risky else "halves", nl.shared_hbm))
    return result


@case("R3", "trn1")
@case("R3", "trn2")
def psum_from_outside(x, risky):
    outside = psum()
    loop(lambda i: product(outside if risky else psum(), False))


@case("R3", "trn2")
def psum_live_across(x, risky):
    product(sums := psum(), False)
    carried = sums if risky else nl.copy(sums)
    loop(lambda i: full())
    nl.copy(carried)


@case("R3", "trn2")
def psum_in_two_loops(x, risky):
    first = psum()
    second = first if risky else psum()
    loop(lambda i: nisa.memset(first, 1.0))
    loop(lambda i: nisa.memset(second, 1.0))


@case("R4", "trn1")
@case("R5", "trn2")
def sums_in_parts(x, risky):
    parts = psum(16)
    total(parts[:, :8])
    total(parts[:, 8:] if risky else psum())


@case("R4", "trn1")
def sums_in_separate_banks(x, risky):
    banks = psum(1024)
    for start in 0, 512:
        part = banks[:, start : start + 512]
        total(part) if risky else product(part, False)


@case("R4", "inf2")
@case("R27", "trn2")
def interleaved_sums(x, risky):
    parts = psum(16)
    first, second = parts[:, :8], parts[:, 8:] if risky else psum()
    product(first, False)
    product(second, False)
    product(first, True)


@case("R5", "trn2", legal_on="trn1")
def reused_accumulator(x, risky):
    total(sums := psum())
    nl.copy(sums)
    total(sums if risky else psum())


@case("R5", "trn2")
def exp_of_unwritten_part(x, risky):
    scores = psum(16)
    product(scores[:, :8], False)
    nl.exp(scores if risky else scores[:, :8])


@case("R6", "trn2")
def refilled_offset(x, risky):
    offset = index()
    for place in range(2):
        nisa.dma_copy(offset, x.view("int32")[place, :1], dge_mode=nisa.dge_mode.hwdge)
        nisa.register_load(register := nisa.register_alloc(), offset)
        row(x, described(offset) if risky else register)


@case("R6", "trn2", disputed=True)
def offset_in_sbuf(x, risky):
    row(x, described(index()) if risky else nisa.register_alloc(0))


@case("R7", "trn2")
def static_offset_on_chip(x, risky):
    loop(lambda i: nl.copy(full().ap([[8, 128], [1, 2]], 4 if risky else 0, scalar_offset=i, indirect_dim=1)))


@case("R7", "trn1", disputed=True)
def static_offset_in_hbm(x, risky):
    loop(lambda i: row(x, i, 8 if risky else 0))


@case("R8", "trn1")
def sliced_offset(x, risky):
    row(x, index()[0:1, :] if risky else described(index()))


@case("R8", "trn1", disputed=True)
def bare_offset(x, risky):
    row(x, index() if risky else described(index()))


@case("R8", "trn1", disputed=True)
def offset_inside_a_tile(x, risky):
    row(x, full("int32").ap([[8, 1], [1, 1]], 3 if risky else 0))


@case("R9", "trn1", legal_on="trn2")
def static_load_in_loop(x, risky):
    loop(lambda i: nl.load(x) if risky else row(x, i))


@case("R10", "trn2")
def predicated_constant(x, risky):
    nisa.tensor_copy_predicated(full(), 2.0 if risky else full(), full("uint8"))


@case("R11", "inf2", legal_on="trn2")
def integer_scaling(x, risky):
    if risky:
        nisa.tensor_scalar(full("int32"), full("int32"), nl.multiply, 3)
    else:
        nisa.tensor_tensor(full("int32"), full("int32"), full("int32"), nl.multiply, nisa.engine.gpsimd)


@case("R12", "trn2")
def many_tables(x, risky):
    fitting = "exp log tanh sigmoid erf silu sin gelu gelu_apprx_tanh sqrt rsqrt reciprocal relu square"
    for name in fitting.split() + (["mish"] if risky else []):
        nisa.activation(full(), getattr(nl, name), full())


@case("R13", "trn1")
@case("R13", "trn2", disputed=True)
def shared_source(x, risky):
    ncc.all_reduce([scratch("a", nl.shared_hbm if risky else nl.private_hbm)], [scratch("b")], ALONE, nl.add)


@case("R14", "trn2", lnc=2)
def one_core_works(x, risky):
    shared = scratch("shared", nl.shared_hbm)
    if nl.program_id() == 0 or not risky:
        nisa.dma_copy(shared[nl.program_id()], full()[0])
    nisa.core_barrier(shared, (0, 1))


@case("R14", "trn2", lnc=2, disputed=True)
def uneven_shares(x, risky):
    for _ in range(nl.program_id() if risky else 1):
        full()
    hand_over(x, scratch("shared", nl.shared_hbm))


@case("R15", "trn2", lnc=2)
def single_trip(x, risky):
    loop(lambda i: full(), 1 if risky else 2)


@case("R16", "trn2")
def different_first_partitions(x, risky):
    nl.add(full()[:32], full()[32:64] if risky else full()[:32])


@case("R16", "trn1", disputed=True)
def short_column(x, risky):
    nisa.tensor_scalar(full()[:32], full()[:32], nl.add, tile(32 if risky else 128, 1)[:32])


@case("R17", "trn2", x=(2**28 + 1, 8))
def past_two_to_the_31(x, risky):
    nl.load(x[2**28 if risky else 2**28 - 1])


@case("R18", "trn1", legal_on="trn2")
def floats_on_gpsimd(x, risky):
    nisa.tensor_tensor(full(), full(), full(), nl.add, nisa.engine.gpsimd if risky else nisa.engine.vector)


@case("R18", "inf2")
def integer_maximum_on_gpsimd(x, risky):
    engine = nisa.engine.gpsimd if risky else nisa.engine.unknown
    nisa.tensor_tensor(full("int32"), full("int32"), full("int32"), nl.maximum, engine)


@case("R19", "trn1")
def collective_of_an_argument(x, risky):
    ncc.all_reduce([x if risky else scratch("a")], [scratch("b")], ALONE, nl.add)


@case("R19", "trn2", lnc=2)
def collective_into_a_result(x, risky):
    ncc.all_reduce([scratch("a", nl.shared_hbm)], [result := scratch("b", nl.shared_hbm)], ALONE, nl.add)
    return result if risky else None


@case("R20", "trn1")
def unnamed_buffer(x, risky):
    ncc.all_reduce([scratch("a")], [scratch("" if risky else "b")], ALONE, nl.add)


@case("R21", "trn1", legal_on="trn2")
def collective_in_sbuf(x, risky):
    ncc.all_reduce([full() if risky else scratch("a")], [full() if risky else scratch("b")], ALONE, nl.add)


@case("R21", "trn2")
def narrow_collective(x, risky):
    columns = 3 if risky else 4
    ncc.all_reduce([full(columns=columns)], [full(columns=columns)], ncc.ReplicaGroup([[0, 1, 2, 3]]), nl.add)


@case("R22", "trn2")
def matmul_at_an_offset(x, risky):
    def body(i):
        moving = full(columns=16)[:, nl.ds(i, 8)]
        nisa.nc_matmul(psum(), full(columns=128), moving if risky else nl.copy(moving), accumulate=False)

    loop(body)


@case("R22", "trn1", legal_on="trn2")
def copy_at_an_offset(x, risky):
    loop(lambda i: nl.copy(full()[:, nl.ds(i, 2)]) if risky else nl.load(x[:, nl.ds(i, 2)]))


@case("R23", "trn2")
def load_to_an_offset(x, risky):
    loop(lambda i: nisa.dma_copy(full(columns=16)[:, nl.ds(i, 8)] if risky else full(), x))


@case("R24", "trn2")
def nested_loops(x, risky):
    loop(lambda i: loop(lambda j: full()) if risky else full())


@case("R25", "trn1", legal_on="trn2")
def crowded_sbuf(x, risky):
    tiles = [full(columns=23_000 if risky else 22_000) for _ in range(2)]
    row(x, nisa.register_alloc(0))
    for each in tiles:
        nisa.memset(each, 1.0)


@case("R26", "trn1")
def inferred_on_a_reused_tile(x, risky):
    reused = psum()
    for _ in range(2):
        product(reused, None if risky else False)
        nl.copy(reused)


@case("R27", "trn2", disputed=True)
def interleaved_inferred_sums(x, risky):
    parts = psum(16)
    places = parts[:, :8], parts[:, 8:]
    for part in (0, 1, 0, 1) if risky else (0, 0, 1, 1):
        product(places[part], None)


@case("R28", "trn2")
def mixed_addresses(x, risky):
    placed = nl.ndarray((128, 8), "float32", address=(0, 0))
    nisa.dma_copy(placed, x)
    nisa.tensor_copy(nl.ndarray((128, 8), "float32", address=None if risky else (0, 32)), placed)


@case("R29", "inf2")
def reversed_rows(x, risky):
    nl.load(x.ap([[-8, 4], [1, 8]], 24) if risky else x.ap([[8, 4], [1, 8]], 0))


@case("R30", "trn1")
def narrow_transpose(x, risky):
    nisa.nc_transpose(psum(128, "bfloat16" if risky else "float32"), full("bfloat16", 128))


@case("R31", "trn2", lnc=2)
def wide_exchange(x, risky):
    other, columns = 1 - nl.program_id(), 129 if risky else 128
    nisa.sendrecv(full(columns=columns), full(columns=columns), other, other, 0, nisa.dma_engine.gpsimd_dma)


@case("R32", "trn1", x=(2**14, 128), legal_on="trn2")
def short_runs(x, risky):
    for _ in range(9):
        nl.load(x.permute((1, 0)) if risky else x.reshape((128, 2**14)))


@case("R33", "trn2")
def gather_within_hbm(x, risky):
    nisa.dma_copy(scratch("rows") if risky else full(), x.ap([[8, 128], [1, 8]], vector_offset=full("int32", 1)))


@case("R34", "trn2", lnc=2)
def private_on_two_cores(x, risky):
    buffer = nl.private_hbm if risky else nl.shared_hbm
    ncc.all_reduce([scratch("a", buffer)], [scratch("b", buffer)], ALONE, nl.add)


@case("R35", "trn1")
def part_of_a_buffer(x, risky):
    first = scratch("a", shape=(256 if risky else 128, 8))[:128]
    ncc.all_reduce([first, scratch("b")], [scratch("c"), scratch("d")], ALONE, nl.add)


@case("R36", "trn1")
def gathers_in_a_row(x, risky):
    a, b, c, d = map(scratch, "abcd")
    for sources, results in [([a], [c]), ([b], [d])] if risky else [([a, b], [c, d])]:
        ncc.all_gather(sources, results, ALONE, 0)


def broken(kernel, target, *arguments, **settings):
    """The rules that a launch is warned of."""
    with warnings.catch_warnings(record=True) as caught, sim.configured(target, **settings):
        warnings.simplefilter("always")
        sim.trace_kernel(kernel, *arguments)
    return {rule for each in caught for rule in re.findall(r"^\[nki-device\] (R\d+): ", str(each.message))}


@pytest.mark.parametrize(("rule", "kernel", "target", "lnc", "x", "disputed", "legal_on"), CASES)
def test_rule(rule, kernel, target, lnc, x, disputed, legal_on):
    kernel = nki.jit(kernel)[lnc]
    assert broken(kernel, target, x, True) == (set() if disputed else {rule})
    assert broken(kernel, target, x, True, device_rules=False) == set()
    if legal_on:
        assert broken(kernel, legal_on, x, True) == set()
    with sim.configured(target, strict=True, cautious=disputed):
        with pytest.raises(sim.KernelError, match=rf"tests/\S+\.py:\d+: {rule}: .*{re.escape(RULES[rule].cure)}"):
            sim.trace_kernel(kernel, x, True)
        with sim.configured(target, cautious=True):
            sim.trace_kernel(kernel, x, False)


def test_every_rule_has_a_case_and_a_row_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/device-rules.md").read_text()
    assert {each.values[0] for each in CASES} == set(RULES) == set(re.findall(r"^\| (R\d+) \|", manual, re.MULTILINE))


def test_a_warning_names_the_line_and_the_kernel_still_gives_its_values():
    def kernel():
        result = full()
        nisa.activation(result, nl.copy, full(), bias=nl.ones((128, 1), "float32"))
        return output(result)

    with sim.configured("trn1"), pytest.warns(sim.KernelWarning, match="R1: .*`tensor_scalar` on Vector") as caught:
        assert (nki.jit(kernel)() == 1).all()
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, kernel.__code__.co_firstlineno + 2)]


@pytest.mark.parametrize(("kernel", "target", "lnc"), [(unnamed_scratch, "trn2", 2), (sums_in_parts, "trn1", 1)])
def test_a_silent_fault_is_called_that(kernel, target, lnc):
    with sim.configured(target, strict=True), pytest.raises(sim.KernelError, match="wrong values without an error"):
        sim.trace_kernel(nki.jit(kernel)[lnc], sim.Spec((128, 8), "float32"), True)


def test_an_unnamed_tensor_whose_parts_stay_with_their_cores_is_fine():
    def kernel(x):
        core, shared = nl.program_id(), scratch("", nl.shared_hbm)
        nisa.dma_copy(shared[core], x[core])
        nisa.core_barrier(shared, (0, 1))
        nl.load(shared[core])

    assert broken(nki.jit(kernel)[2], "trn2", sim.Spec((128, 8), "float32"), cautious=True) == set()


def test_an_offset_refilled_on_the_same_queue_is_fine_as_in_the_vendors_kernels():
    def kernel(x):
        offset = index()
        for place in range(2):
            nisa.dma_copy(offset, x.view("int32")[place, :1])
            row(x, offset)

    assert broken(nki.jit(kernel), "trn2", sim.Spec((128, 8), "float32")) == set()


def test_caution_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("RANVIER_CAUTIOUS", "1")
    assert broken(nki.jit(short_column), "trn2", None, True) == {"R16"}
