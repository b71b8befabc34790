import os

import pytest

from support import backends, jax_backend

pytest_plugins = ["support.command_fixtures", "support.library_fixtures", "support.torch_fixtures"]


@pytest.fixture(params=backends.parameters(backends.NAMES))
def backend(request):
    return backends.get(request.param)


@pytest.fixture(params=[*backends.parameters(backends.NAMES), *jax_backend.PLATFORMS])
def framework(request):
    if request.param in backends.NAMES:
        yield backends.get(request.param)
    else:
        with jax_backend.running_on(request.param) as backend:
            yield backend


@pytest.fixture(params=backends.parameters(backends.GPU_NAMES))
def gpu(request):
    return backends.get(request.param)


@pytest.fixture(params=backends.parameters(["torch-cpu", "torch-cuda"]))
def torch_backend(request):
    return backends.get(request.param)


@pytest.fixture(params=backends.parameters(["numpy", "torch-cuda"]))
def body(request):
    """One backend for the references and one for the kernels, where the framework is no matter."""
    return backends.get(request.param)


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(request):
    """Keeps the tests' kernels out of the user's cache."""
    os.environ.setdefault("OPWELD_CACHE_DIR", str(request.config.rootpath / "build" / "kernels"))
