import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_sharded_arguments_and_shard_map():
    command = [sys.executable, "-m", "tests.from_jax.meshes"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.stdout == "agreed\n", done.stderr
