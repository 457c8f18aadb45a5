import pytest

from ranvier import sim


@pytest.fixture(autouse=True)
def _strict(request):
    """Tests are strict unless their module says otherwise. Their kernels are hand-written, so they are not cautious."""
    with pytest.MonkeyPatch.context() as patch, sim.simulating(strict=getattr(request.module, "STRICT", True)):
        patch.delenv("RANVIER_CAUTIOUS")
        yield
