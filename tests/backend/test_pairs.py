"""Kernels that run at the same time: their values, their order, and what the verifier holds them to."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ranvier import timing
from ranvier.base.affine import ZERO, Affine, Var
from ranvier.base.dtypes import DType
from ranvier.emit.body import body_lines
from ranvier.emit.turns import Turns
from ranvier.graph import build
from ranvier.graph.ops import Fn
from ranvier.lint import lint
from ranvier.machine import ir
from ranvier.machine.code import Function, Invoke, LaunchCode
from ranvier.machine.ir import Access, Buffer, Engine, Memory, whole
from ranvier.machine.lineup import Load, line_up
from ranvier.machine.verify import verify_launch
from ranvier.machine.weave import turns, weave
from ranvier.place import chains
from ranvier.target import TARGETS, ranges
from tests.backend import cases
from tests.backend.cases import Known, check
from tests.backend.test_homes import CHIPS, convolutions, torch_convolutions


def encoder_weights(width):
    return [Known([width]), Known([width]), Known([width, width]), Known([width, 3 * width]), Known([3 * width, width])]


def encoder(x, scale, offset, mix, up, down):
    for _ in range(2):
        heads = build.multiply(cases.matmul(cases.layer_norm(x, scale, offset), mix), 1 / 32)
        x = build.add(x, cases.attention(heads, heads, heads))
        hidden = build.apply(Fn.TANH, build.multiply(cases.matmul(cases.layer_norm(x, scale, offset), up), 1 / 16))
        x = build.add(x, build.multiply(cases.matmul(hidden, down), 1 / 32))
    return x


def torch_encoder(x, scale, offset, mix, up, down):
    for _ in range(2):
        heads = cases.torch_layer_norm(x, scale, offset) @ mix / 32
        x = x + torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        x = x + torch.tanh(cases.torch_layer_norm(x, scale, offset) @ up / 16) @ down / 32
    return x


@pytest.mark.usefixtures("eager_to_pair")
@pytest.mark.parametrize("chip", CHIPS, ids=str)
@pytest.mark.parametrize(("tokens", "width", "budget"), [(131, 200, 100_000), (64, 256, 1500)])
def test_two_halves_of_a_batch_run_beside_each_other(tokens, width, budget, chip):
    package = check(
        encoder, torch_encoder, [4, tokens, width], *encoder_weights(width), max_instructions=budget, **chip
    )
    assert "_with_matmul" in package.source


@pytest.mark.usefixtures("eager_to_pair")
@pytest.mark.parametrize("chip", CHIPS, ids=str)
def test_convolutions_run_beside_each_other(chip):
    filters = Known([130, 40, 3, 3]), Known([140, 130, 1, 1]), Known([70, 140, 3, 3])
    package = check(convolutions, torch_convolutions, [4, 40, 13, 17], *filters, **chip)
    assert "_with_convolution" in package.source


@pytest.mark.usefixtures("eager_to_pair")
@pytest.mark.parametrize("chip", CHIPS[:2], ids=str)
def test_an_odd_batch_runs_as_two_unequal_halves(chip):
    package = check(encoder, torch_encoder, [11, 37, 136], *encoder_weights(136), **chip)
    assert all(text in package.source for text in ("_with_matmul", "< 222,", "< 185,"))


def projections(x, scale, offset, queries, keys, values):
    for _ in range(2):
        rows = cases.layer_norm(x, scale, offset)
        x = build.add(
            x, cases.attention(*(build.multiply(cases.matmul(rows, each), 1 / 32) for each in (queries, keys, values)))
        )
    return x


def torch_projections(x, scale, offset, *weights):
    for _ in range(2):
        rows = cases.torch_layer_norm(x, scale, offset)
        x = x + torch.nn.functional.scaled_dot_product_attention(*(rows @ each / 32 for each in weights))
    return x


@pytest.mark.usefixtures("eager_to_pair")
@pytest.mark.parametrize("chip", CHIPS, ids=str)
def test_one_host_takes_several_guests(chip, monkeypatch):
    monkeypatch.setattr(Load, "saved_ns", lambda host, guest: round(guest.tensor_ns) * host.can_take(guest))
    package = check(
        projections, torch_projections, [4, 200, 256], *[Known([256])] * 2, *[Known([256, 256])] * 3, **chip
    )
    assert "guest[2]" in package.source
    assert not lint(package.source)


def test_products_hide_the_norms_and_the_attention_of_the_other_half(monkeypatch):
    def latency_ns():
        return timing.profile(
            cases.compiled(encoder, [8, 256, 768], *encoder_weights(768), target="trn2", lnc=1)
        ).latency_ns

    paired_ns = latency_ns()
    monkeypatch.setattr(chains, "DOUBT", 1)
    monkeypatch.setattr(chains, "DOUBT_MIN", 1)
    assert paired_ns < 0.95 * latency_ns()


PRODUCT = Load(41_000, 40_000, 5_000, 0, 0, None, can_host=False, can_be_guest=True)
SOFTMAX = Load(34_000, 0, 30_000, 20_000, 0, ranges.table_sets("exp"), can_host=True, can_be_guest=False)


def test_one_strand_lags_until_its_products_meet_the_others_rows():
    strand = [(SOFTMAX,), (PRODUCT,)] * 3
    assert line_up(strand, strand).steps == [(1, 0), *[(1, 1)] * 5, (0, 1)]


def test_kernels_that_would_reload_each_others_tables_stay_apart():
    assert SOFTMAX.saved_ns(PRODUCT._replace(tables=ranges.table_sets("tanh"))) > 0
    assert SOFTMAX.saved_ns(PRODUCT._replace(tables=ranges.table_sets("gelu"))) == 0


def test_kernels_that_share_a_result_or_outgrow_psum_stay_apart():
    assert SOFTMAX._replace(uses=1).saved_ns(PRODUCT._replace(uses=1)) > 0
    assert SOFTMAX._replace(uses=1).saved_ns(PRODUCT._replace(uses=1, writes=1)) == 0
    assert SOFTMAX._replace(psum_banks=7).saved_ns(PRODUCT._replace(psum_banks=2)) == 0


@st.composite
def bodies(draw, names, tiles=(), counters=(), depth=3):
    """Loops and pipelines of products and copies, on tiles from any enclosing body."""
    statements = []
    kinds = st.sampled_from(["copy", "product", *["loop"] * (2 * depth)])
    for kind in draw(st.lists(kinds, min_size=1, max_size=3)):
        if not tiles or draw(st.booleans()):
            tiles = (*tiles, Buffer(f"tile{next(names)}", Memory.SBUF, DType.F32, 128, 1000))
            statements.append(ir.Allocate(tiles[-1]))
        offset = Affine.combine((Affine.of(var), 3**place) for place, var in enumerate(counters))
        dst, src = (
            Access(tile, DType.F32, offset, ((1, 2),), 128) for tile in (tiles[-1], draw(st.sampled_from(tiles)))
        )
        if kind == "copy":
            statements.append(ir.Copy(Engine.VECTOR, dst, src))
        elif kind == "product":
            statements.append(ir.Matmul(Engine.TENSOR, dst, src, src, ZERO))
        else:
            var = Var(f"i{next(names)}", draw(st.integers(2, 3)))
            body = draw(bodies(names, tiles, (*counters, var), depth - 1))
            places = [place for place in range(1, len(body)) if not isinstance(body[place - 1], ir.Allocate)]
            cuts = draw(st.sets(st.sampled_from(places))) if places else ()
            statements.append(ir.Loop(var, body, cuts=tuple(sorted(cuts))))
    return tuple(statements)


class Tile:
    def __init__(self, number):
        self.number = number

    def __getitem__(self, index):
        return self.number, index


def issued(lines, each_turn=(0,), lists=()):
    """The instructions of some lines, with tiles numbered as they are allocated. Only lists outlive a turn."""
    calls, numbers = [], itertools.count()
    nl = SimpleNamespace(ndarray=lambda *_, **__: Tile(next(numbers)), ds=slice, float32=0, sbuf=0)
    nisa = SimpleNamespace(engine=Engine, tensor_copy=lambda **operands: calls.append(operands))
    nisa.nc_matmul, nisa.engine = nisa.tensor_copy, SimpleNamespace(vector=0)
    code, kept = compile("\n".join(lines), "kernel", "exec"), {name: [] for name in lists}
    for turn in each_turn:
        exec(code, {"nl": nl, "nisa": nisa, "turn": turn, **kept})
    return calls


@given(st.builds(itertools.count).flatmap(bodies).filter(turns))
def test_a_guests_turns_issue_what_it_would_alone(body):
    in_turns = Turns(body)
    assert issued(in_turns.lines, range(turns(body)), in_turns.lists) == issued(body_lines(body, ""))


def _member(name, banks):
    result = Buffer("result", Memory.SBUF, DType.F32, 128, 128)
    sums = [Buffer(f"sum{number}", Memory.PSUM, DType.F32, 128, 128) for number in range(banks)]
    products = [ir.Matmul(Engine.TENSOR, whole(each), whole(result), whole(result), ZERO) for each in sums]
    copies = [ir.Copy(Engine.VECTOR, whole(result), whole(each)) for each in sums]
    return Function(name, (result,), (ir.Loop(Var("i", 8), (*map(ir.Allocate, sums), *products, *copies)),))


def test_the_verifier_holds_a_pair_to_its_rules():
    def faults(pair, tensors=(1, 2)):
        launch = LaunchCode(((128, DType.F32),) * 3, 1, (Invoke(pair, tensors),), ())
        return {fault.rule for fault in verify_launch(launch, 1000, TARGETS["trn2"])}

    sound = weave([_member("host", 4)], [_member("guest", 4)], TARGETS["trn2"])
    assert not faults(sound)
    assert faults(sound, tensors=(1, 1)) == faults(replace(sound, paced=(sound.paced[0][:-1],))) == {"pair"}
    assert faults(weave([_member("host", 5)], [_member("guest", 4)], TARGETS["trn2"])) == {"capacity"}


def windows(x, mix, table):
    """The product with the table puts the places of a window outermost, and the windows within them."""
    heads = build.multiply(cases.matmul(x, mix), 1 / 16)
    by_place = build.apply(Fn.TANH, build.dot_general(heads, table, ([2], [2]), ([1], [0])))
    return cases.matmul(build.transpose(by_place, (1, 0, 2)), build.slice_axis(mix, 0, 0, 9))


def torch_windows(x, mix, table):
    return torch.einsum("wpc,pkc->wpk", x @ mix / 16, table).tanh() @ mix[:9]


@pytest.mark.usefixtures("eager_to_pair")
@pytest.mark.parametrize("chip", CHIPS, ids=str)
def test_slices_may_take_turns_along_an_inner_digit_and_share_their_code(chip):
    package = check(windows, torch_windows, [30, 7, 130], Known([130, 130]), Known([7, 9, 130]), **chip)
    assert "_with_" in package.source
    assert "instance" in package.source
