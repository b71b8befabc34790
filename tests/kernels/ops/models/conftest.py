import pytest

from support import backends


@pytest.fixture(params=backends.parameters(["numpy", "emulated", "torch-cuda"], quick=True))
def kernels(request):
    """The reference, and the kernels with or without a GPU."""
    return backends.get(request.param)
