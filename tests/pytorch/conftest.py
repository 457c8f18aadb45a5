import pytest

pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)
