import pytest
import torch
from hypothesis import HealthCheck, settings
from support import DEVICE, host_only, use_test_device

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
use_test_device()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "test_simulated" not in item.nodeid)  # the longest starts first
    for item in items:
        if isinstance(item, pytest.DoctestItem):  # they print tensors, and so their device
            item.add_marker(host_only)


@pytest.fixture(autouse=True)
def seeded_and_no_level_left():
    torch.manual_seed(0)
    yield
    assert torch._C._functorch.maybe_current_level() is None
    assert torch.get_default_device().type == DEVICE


@pytest.fixture(params=[None, 1, 2, 100], ids="chunk={}".format)
def chunk_size(request):
    return request.param


@pytest.fixture(params=["strict", "auto", "loop"])
def mode(request):
    return request.param


@pytest.fixture
def small_factors(monkeypatch):
    """Keeps factors even where a batch is too small to gain from them."""
    monkeypatch.setattr("treevmap.rules.products._LEAST_SAVED", 0)
