import sys

import pytest
import torch

from common.video import choose_renderer

choose_renderer(required=False)  # before any test imports a simulator


def pytest_addoption(parser):
    parser.addoption("--inductor", action="store_true", help="generate real CPU kernels in test_compile.py (slow)")


@pytest.fixture(autouse=True, scope="session")
def cache(tmp_path_factory):
    """Recorded data stays out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOLORL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def fused_on_meta(monkeypatch):
    """Lets torch's fused optimisers step on the meta device, which has no values to read back."""
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Every test is seeded, and runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)
