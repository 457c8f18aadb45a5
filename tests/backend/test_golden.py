"""The text of each stage, for a few small models. After a change, `--update-golden` rewrites it for review."""

import re
from functools import partial
from pathlib import Path

import pytest

from ranvier.base.dtypes import DType
from ranvier.compiler import compile_model
from ranvier.graph import build
from ranvier.graph.ir import Graph, Model
from ranvier.graph.ops import Fn
from ranvier.options import Options
from tests.backend import cases
from tests.backend.cases import Known

GOLDEN = Path(__file__).parent / "golden"
ARCHITECTURE = Path(__file__).parents[2] / "docs" / "architecture.md"


def two_layers():
    x = build.parameter(0, (1, 256, 256), DType.BF16, "x")
    up, down = build.weight("up", (1, 256, 512), DType.BF16), build.weight("down", (1, 512, 256), DType.BF16)
    return Graph((x,), (build.dot(build.apply(Fn.TANH, build.dot(x, up)), down),))


def two_convolutions(x, first, second):
    return cases.conv(build.maximum(cases.conv(x, first), 0.0), second, padding=1)


def graph(function, *shapes):
    return partial(cases.graph_of, function, shapes, DType.BF16)


MODELS = {
    "two_layers": (two_layers, Options(target="trn2", lnc=1)),
    "two_cores": (
        graph(two_convolutions, [1, 128, 64, 32], Known([128, 128, 1, 1]), Known([128, 128, 3, 3])),
        Options(target="trn2", lnc=2),
    ),
    "pipelined_softmax": (graph(cases.softmax, [2048, 1000]), Options(target="inf2", lnc=1)),
}


def stages(name):
    texts = {}
    make, options = MODELS[name]
    compile_model(Model(make()), options, lambda stage, _, show: texts.update({stage: show()}))
    return texts


@pytest.mark.parametrize("name", MODELS)
def test_each_stage_gives_its_golden_text(name, request):
    text = "".join(f"===== {stage}\n{text.rstrip()}\n" for stage, text in stages(name).items())
    path = GOLDEN / f"{name}.txt"
    if request.config.getoption("--update-golden"):
        path.write_text(text)
    assert text == path.read_text()


def test_the_architecture_page_shows_what_the_compiler_makes():
    texts = stages("two_layers")
    shown = re.findall(r"<!-- stage: (\w+) -->\n```text\n(.*?)^```", ARCHITECTURE.read_text(), re.DOTALL | re.MULTILINE)
    assert [stage for stage, _ in shown] == ["optimize", "fuse", "place", "order", "emit"]
    for stage, excerpt in shown:
        assert excerpt in texts[stage]
