import math

import pytest

from ranvier.link import pairs
from ranvier.machine.lineup import Load
from ranvier.place import chains


@pytest.fixture
def eager_to_pair(monkeypatch):
    """Small kernels, which are quick to simulate, are not worth pairing."""
    monkeypatch.setattr(chains, "DOUBT", -math.inf)
    monkeypatch.setattr(pairs, "NEARLY", 1e-9)
    monkeypatch.setattr(Load, "saved_ns", lambda host, guest: 1000 * host.can_take(guest))
