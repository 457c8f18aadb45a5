"""The model against the times that AWS has published. Needs RANVIER_NEURON_SDK."""

import itertools
import os
from pathlib import Path

import pytest

from benchmarks.calibration import cases, held_out_cases

SDK = os.environ.get("RANVIER_NEURON_SDK")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SDK, reason="RANVIER_NEURON_SDK is not set"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.fixture(scope="module")
def predictions():
    return [(case, case.predict().latency_ns / 1e6) for case in cases(Path(SDK))]


def test_predictions_are_within_their_bounds(predictions):
    missed = [
        (case.group, case.name, modelled_ms)
        for case, modelled_ms in predictions
        if case.bound and abs(modelled_ms / case.measured_ms - 1) > case.bound
    ]
    assert not missed


def test_kernels_come_out_in_the_measured_order(predictions):
    swapped = [
        (slow.group, slow.name, fast.name)
        for (slow, slow_ms), (fast, fast_ms) in itertools.permutations(predictions, 2)
        if slow.group == fast.group and slow.measured_ms > 1.2 * fast.measured_ms and slow_ms <= fast_ms
    ]
    assert not swapped


def test_only_the_published_miss_is_beyond_a_factor_of_two_of_the_held_out_times():
    library = os.environ.get("RANVIER_NKI_LIBRARY") or pytest.skip("RANVIER_NKI_LIBRARY is not set")
    ratios = {case.group: case.predict().latency_ns / 1e6 / case.measured_ms for case in held_out_cases(Path(library))}
    assert [group for group, ratio in ratios.items() if not 0.5 < ratio < 2] == ["1 x 9216 x 9216 x 64"]
