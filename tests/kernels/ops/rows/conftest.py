import pytest

from support import backends


@pytest.fixture(params=backends.parameters([*backends.NAMES, "emulated"]))
def backend(request):
    return backends.get(request.param)


@pytest.fixture(params=backends.parameters(["numpy", "torch-cuda", "emulated"]))
def body(request):
    return backends.get(request.param)


@pytest.fixture(params=backends.parameters(["torch-cuda", "emulated"]))
def card(request):
    """For what only a kernel could get wrong."""
    return backends.get(request.param)
