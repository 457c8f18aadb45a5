"""What every test may count on: seeded property tests, a strict simulator, and nothing written to the user's home."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parent.parent


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the texts in tests/backend/golden")


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("NEURON_")]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        patch.setenv("RANVIER_DEVICE", "sim")
        patch.setenv("RANVIER_STRICT", "1")
        patch.setenv("RANVIER_CAUTIOUS", "1")
        patch.setenv("JAX_PLATFORMS", "cpu")
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of large reference models that lies beside the checkout."""
    folder = Path(os.environ.get("RANVIER_SHARED", ROOT.parent / "shared"))
    if not (folder / "hlo").is_dir():
        pytest.skip(f"the reference models are not in {folder}")
    return folder
