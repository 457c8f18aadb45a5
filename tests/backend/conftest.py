import math

import pytest

from ranvier.link import pairs, relays
from ranvier.machine.lineup import Load
from ranvier.place import chains


@pytest.fixture
def eager_to_pair(monkeypatch):
    """Small kernels, which are quick to simulate, are not worth pairing."""
    monkeypatch.setattr(chains, "DOUBT", -math.inf)
    monkeypatch.setattr(pairs, "NEARLY", 1e-9)
    monkeypatch.setattr(Load, "saved_ns", lambda host, guest: 1000 * host.can_take(guest))


@pytest.fixture
def eager_to_relay(monkeypatch):
    """Nor are they worth a relay."""
    monkeypatch.setattr(relays, "WORTH_TRYING", 1e-9)
    monkeypatch.setattr(relays, "WORTH_KEEPING", 100)
    monkeypatch.setattr(relays, "WIDTH_MIN", 32)
