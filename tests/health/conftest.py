import pytest

from tests.fakes.nvml import FakeNvml, synthetic_gpu


@pytest.fixture(scope="session")
def built_nvml(tmp_path_factory):
    return FakeNvml(tmp_path_factory.mktemp("fake"))


@pytest.fixture
def nvml(built_nvml, monkeypatch):
    """One synthetic GPU, which this process's pynvml sees too."""
    built_nvml.install([synthetic_gpu()])
    built_nvml.load_here(monkeypatch)
    return built_nvml


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    for vendor in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)
