import pytest

from ranvier import sim


@pytest.fixture(autouse=True)
def _strict(request):
    """Tests are strict unless their module says otherwise."""
    with sim.simulating(strict=getattr(request.module, "STRICT", True)):
        yield
