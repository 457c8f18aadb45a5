"""The model against measured times. Whole kernels need the checkouts that benchmarks/calibration.py names."""

import os

import pytest

from benchmarks import calibration
from benchmarks.measured.probes import probes


@pytest.mark.parametrize("probe", probes(), ids=lambda probe: f"{probe.target}: {probe.name}")
def test_a_probe_is_within_a_fifth_unless_it_conflicts_with_others(probe):
    assert (abs(probe.error(probe.model())) > 0.2) == bool(probe.conflict)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["attention_cte", "mlp_cte", "mlp_tkg", "rmsnorm_quant", "nki-autotune"])
def test_the_short_kernels_of_a_family_stay_near_their_times(family):
    variable = "RANVIER_NKI_AUTOTUNE" if family == "nki-autotune" else "RANVIER_NKI_LIBRARY"
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    short = [case for case in calibration.cases() if case.family == family and case.measured_us < 400]
    # The simulator refuses one case of mlp_tkg, for a `dge_mode` that NKI no longer allows.
    results = [calibration.predict(case) for case in short if "8192 x 1560" not in case.name]
    assert calibration.summary(results)[1] < 0.15
