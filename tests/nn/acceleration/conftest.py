import pytest


@pytest.fixture
def device(torch_backend):
    return torch_backend.device
