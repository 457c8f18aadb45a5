import re
from pathlib import Path

import pytest

from tests.support import command


@pytest.mark.slow
def test_the_digits_example_learns():
    status, output, errors = command.python(Path(__file__).parents[2] / "examples" / "train_digits.py", timeout=900)
    assert status == 0, errors
    assert float(re.search(r"held-out digits: ([\d.]+)%", output)[1]) >= 95
