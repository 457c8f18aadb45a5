import copy
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ranvier
from ranvier.base.dtypes import DType
from ranvier.runtime.program import Encoding, If, Release, Rename, Repeat, While
from tests.support.command import python
from tests.support.handmade import call, counter, package, port, ramp


def passthrough(dtype, encoding=Encoding.PLAIN, shape=(2, 3)):
    ports = [port("x", shape, dtype, encoding=encoding)]
    return package([], ports, ports)


def adder():
    return package([call("add", "x y", "z"), Release(("x", "y"))], [port("x"), port("y")], [port("z")])


def test_a_launch_in_place_leaves_the_callers_array_alone():
    steps = [Rename(("total",), ("x",)), Repeat(3, (call("accumulate", "total y", "total"),))]
    x = ramp()
    (total,) = package(steps, [port("x"), port("y")], [port("total")]).run(x, x)
    assert_array_equal(total, 4 * ramp())
    assert_array_equal(x, ramp())


def test_a_launch_in_place_leaves_a_weight_alone():
    steps = [Rename(("total",), ("w",)), call("accumulate", "total x", "total")]
    model = package(steps, [port("x")], [port("total")], weights={"w": ramp()})
    for _ in range(2):
        assert_array_equal(model.run(ramp())[0], 3 * ramp())


def test_outputs_share_memory_with_nothing():
    outputs = [port("x"), port("w"), port("z"), port("z")]
    model = package([call("add", "x w", "z")], [port("x")], outputs, weights={"w": ramp()})
    x = ramp()
    for output in model.run(x):
        output += 1
    assert_array_equal(x, ramp())
    first = model.run(x)
    assert_array_equal(first, [ramp(), 2 * ramp(), 3 * ramp(), 3 * ramp()])
    assert not np.shares_memory(first[2], first[3])


def test_rename_binds_all_its_targets_at_once():
    model = package([Rename(("x", "y"), ("y", "x"))], [port("x"), port("y")], [port("x"), port("y")])
    assert_array_equal(model.run(ramp(), ramp(1)), [ramp(1), ramp()])


@pytest.mark.parametrize(("start", "end"), [(1, 10), (10, 10), (12, 12)])
def test_while_tests_before_each_trip(start, end):
    loop = While((call("less", "x limit", "more"),), "more", (call("accumulate", "x step", "x"),))
    model = package([loop], [port(name, ()) for name in ("x", "limit", "step")], [port("x", ())])
    assert model.run(start, 10, 3) == (end,)


@pytest.mark.parametrize(("flag", "expected"), [(True, 3), (False, 1)])
def test_if_takes_one_branch(flag, expected):
    branch = If("flag", (call("add", "x y", "z"),), (Rename(("z",), ("x",)),))
    model = package([branch], [port("flag", (), DType.PRED), port("x", ()), port("y", ())], [port("z", ())])
    assert model.run(flag, 1, 2) == (expected,)


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, lambda x: np.repeat(x, 2, 1)[:, ::2], lambda x: x.astype(">f4"), np.ndarray.tolist],
    ids=["column-major", "strided", "big-endian", "list"],
)
def test_inputs_are_read_by_their_logical_shape(form):
    assert_array_equal(adder().run(form(ramp()), np.broadcast_to(np.float32(1), (2, 3)))[0], ramp(1))


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.bytes < 8], ids=str)
def test_each_type_crosses_the_boundary_unchanged(dtype):
    x = ramp().astype(dtype.numpy)
    (y,) = ranvier.Package.from_bytes(passthrough(dtype).to_bytes()).run(x)
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


@pytest.mark.parametrize(
    ("dtype", "encoding", "values"),
    [
        (DType.S64, Encoding.PAIR, [-(2**63), 2**40 + 1]),
        (DType.U64, Encoding.PAIR, [2**64 - 1, 0]),
        (DType.S64, Encoding.NARROWED, [-(2**31), 2**31 - 1]),
        (DType.U64, Encoding.NARROWED, [2**32 - 1, 0]),
        (DType.F64, Encoding.NARROWED, [0.5, np.inf]),
    ],
)
def test_wide_types_come_back_wide(dtype, encoding, values):
    (y,) = passthrough(dtype, encoding, (2,)).run(np.array(values, dtype.numpy))
    assert (y.dtype, y.tolist()) == (dtype.numpy, values)


@pytest.mark.parametrize(("dtype", "value"), [(DType.S64, 2**31), (DType.S64, -(2**31) - 1), (DType.U64, 2**32)])
def test_an_integer_is_refused_rather_than_wrapped(dtype, value):
    with pytest.raises(ranvier.InputError, match=rf"integer-range.*holds {value}"):
        passthrough(dtype, Encoding.NARROWED, (2,)).run(np.array([1, value], dtype.numpy))


def test_an_empty_tensor_never_reaches_the_device():
    model = passthrough(DType.F32, shape=(0, 3))
    assert model.run(np.zeros((0, 3), np.float32))[0].shape == (0, 3)
    assert model.traffic.uploads == 0


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([ramp()], r"takes 2 inputs \(x: float32\[2, 3\], y: float32\[2, 3\]\), but got 1"),
        ([ramp(), ramp().T], r"expected y: float32\[2, 3\], but got float32\[3, 2\]"),
        ([ramp().astype(float), ramp()], r"expected x: float32\[2, 3\], but got float64\[2, 3\].*astype"),
        ([None, ramp()], r"expected x: .* but got object\[\]"),
        ([[[1], [2, 3]], ramp()], "the value for x: .* is not such an array"),
    ],
)
def test_wrong_inputs_are_named(arrays, message):
    with pytest.raises(ranvier.InputError, match=message):
        adder().run(*arrays)


@pytest.mark.parametrize("value", [1.5, 300])
def test_a_python_number_is_never_changed_to_fit(value):
    with pytest.raises(ranvier.InputError, match="wrong-inputs"):
        passthrough(DType.S8, shape=()).run(value)


def test_state_and_weights_cross_once():
    model = counter(state={"total": ramp(100)})
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "y"]
    model.run(ramp())
    model.traffic.reset()
    (y,) = model.run(ramp())
    assert (model.traffic.uploaded_bytes, model.traffic.downloaded_bytes, model.traffic.launches) == (24, 24, 3)
    total = ramp(100) + 2 * (ramp() + 2 * ramp(10))
    assert_array_equal(y, total + ramp())
    assert_array_equal(model.read_state()["total"], total)


def test_state_is_shared_saved_and_overwritten():
    first, second = counter(), counter()
    second.share_state(first)
    first.run(ramp())
    second.run(ramp())
    total = 2 * (ramp() + 2 * ramp(10))
    saved = copy.deepcopy(first)
    given = ramp()
    second.write_state({"total": given})
    first.run(ramp())
    assert_array_equal(saved.read_state()["total"], total)
    assert_array_equal(second.read_state()["total"], ramp() + total / 2)
    assert_array_equal(given, ramp())


def test_state_that_becomes_an_input_does_not_follow_the_callers_array():
    model = package([], [port("x"), port("last")], [port("last"), port("x")], aliases={1: 1})
    x = ramp()
    model.run(x)
    x += 1
    assert_array_equal(model.run(x)[0], ramp())


def test_state_is_converted_between_packages_that_encode_it_differently():
    def holder(encoding):
        ports = [port("steps", (2,), DType.S64, encoding=encoding)]
        return package([], ports, ports * 2, aliases={0: 0}, state={"steps": np.array([-5, 7])})

    wide, narrow = holder(Encoding.PAIR), holder(Encoding.NARROWED)
    narrow.share_state(wide)
    assert wide.run()[0].tolist() == narrow.run()[0].tolist() == [-5, 7]


def test_wrong_state_is_refused():
    ports = [port("total", (6,))]
    with pytest.raises(ranvier.InputError, match=r"wrong-state.*cannot share float32\[6\]"):
        counter().share_state(package([], ports, ports, aliases={0: 0}))
    with pytest.raises(ranvier.InputError, match="no state named 'sum'"):
        counter().write_state({"sum": ramp()})


def test_weights_are_replaced_by_replaying_their_preparation():
    weight = ramp()
    model = package([call("add", "x w", "y")], [port("x")], [port("y")], weights={"w": weight})
    weight += 1
    model = ranvier.Package.from_bytes(model.to_bytes())
    assert_array_equal(model.run(ramp())[0], 3 * ramp())
    with pytest.raises(ranvier.InputError, match="no value was given for w"):
        model.replace_weights({})
    with pytest.raises(ranvier.InputError, match=r"wrong-weights.*float32\[3, 2\]"):
        model.replace_weights({"w": ramp().T})
    model.replace_weights({"w": ramp(5)})
    assert_array_equal(model.run(ramp())[0], ramp() + 2 * ramp(5))


def test_a_kernel_that_breaks_a_rule_is_our_fault_but_a_nan_is_not():
    with pytest.raises(ranvier.InternalError, match=r"kernels.py:\d+"):
        package([call("add", "x y", "z")], [port("x"), port("y", (7,))], [port("z")]).run(ramp(), np.ones(7, "f"))
    infinite = np.full((2, 3), np.inf, np.float32)
    with pytest.raises(ranvier.InputError, match="nki-nan"):
        adder().run(infinite, -infinite)
    with pytest.warns(UserWarning, match="nki-nan"):
        assert np.isnan(adder().run(infinite, -infinite, strict=False)[0]).all()


def test_threads_may_share_a_package():
    model = adder()
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda start: model.run(ramp(start), ramp())[0], range(8)))
    assert_array_equal(sums, [ramp(start) + ramp() for start in range(8)])


def test_the_unzipped_package_runs_by_itself(tmp_path):
    counter().save(tmp_path / "counter.rvr")
    zipfile.ZipFile(tmp_path / "counter.rvr").extractall(tmp_path)
    script = """
import sys, numpy as np
from ranvier import sim
with sim.simulating(strict=True):
    sys.modules["ranvier.runtime"] = sys.modules["ranvier.runtime.runner"] = None
    import model
    for _ in range(2):
        print(model.run(np.ones((2, 3), np.float32))[0][0, 0])
"""
    assert python("-c", script, cwd=tmp_path) == (0, "22.0\n43.0\n", "")
    assert "import ranvier" not in (tmp_path / "model.py").read_text()
    assert "from ranvier" not in (tmp_path / "model.py").read_text()
