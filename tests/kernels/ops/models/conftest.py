import pytest

from support import backends, jax_backend


@pytest.fixture(params=backends.parameters(["numpy", "emulated", "torch-cuda"], quick=True))
def kernels(request):
    """The reference, and the kernels with or without a GPU."""
    return backends.get(request.param)


@pytest.fixture(params=[*backends.parameters(backends.NAMES), *jax_backend.PLATFORMS])
def framework(request):
    if request.param in backends.NAMES:
        yield backends.get(request.param)
    else:
        with jax_backend.running_on(request.param) as backend:
            yield backend
