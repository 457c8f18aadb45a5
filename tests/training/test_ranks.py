"""Several ranks under `torchrun`, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ranvier import InputError
from ranvier.frontends.torch.rules.collectives import tiling


def torchrun(ranks, *checks, limit=120):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    result = subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", "-m", "tests.training.ranks", *checks],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "RANVIER_COLLECTIVE_TIMEOUT": str(limit)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_group_implies_the_others_of_its_mesh():
    assert tiling([2, 3], 4) == [[0, 1], [2, 3]]
    assert tiling([1, 3, 5], 6) == [[0, 2, 4], [1, 3, 5]]
    assert tiling([2, 3, 6, 7], 8) == [[0, 1, 4, 5], [2, 3, 6, 7]]
    for ranks in [1, 2], [0, 1, 2], [0, 3]:
        with pytest.raises(InputError, match="equal groups"):
            tiling(ranks, 4)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_match_one_process(ranks):
    assert torchrun(ranks, "tensor_parallel", "data_parallel", "each_collective").count("passed") == 3 * ranks


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["die", "stall"])
def test_a_lost_rank_is_an_error(failure):
    assert "rank 0 was told: [nki-collective]" in torchrun(2, failure, limit=15)


@pytest.mark.slow
def test_ranks_that_disagree_on_shapes_are_told():
    output = torchrun(2, "disagree")
    assert output.count("was told: [nki-collective]") == 2 and "[3]" in output and "[4]" in output
