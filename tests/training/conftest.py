import pytest

pytest.importorskip("torch")

from tests.pytorch.conftest import _seeded  # noqa: F401
