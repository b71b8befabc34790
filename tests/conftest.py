import gc
import os
from contextlib import nullcontext

import pytest

from support import backends, jax_backend, state

pytest_plugins = ["support.command_fixtures", "support.library_fixtures", "support.torch_fixtures"]


def pytest_collection_finish():
    """Otherwise each full collection walks all of PyTorch, JAX and transformers."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=backends.parameters(backends.NAMES))
def backend(request):
    return backends.get(request.param)


def _running_on(name):
    is_jax = name in ("cpu", "cuda")
    return jax_backend.running_on(name) if is_jax else nullcontext(backends.get(name))


@pytest.fixture(params=[*backends.parameters(backends.NAMES), *jax_backend.PLATFORMS])
def framework(request):
    with _running_on(request.param) as backend:
        yield backend


@pytest.fixture(
    params=[*backends.parameters([*backends.NAMES, "emulated"], quick=True), *jax_backend.PLATFORMS]
)
def anywhere(request):
    """Each framework, and the emulator."""
    with _running_on(request.param) as backend:
        yield backend


@pytest.fixture(params=backends.parameters(["numpy", "emulated", "torch-cuda"], quick=True))
def kernels(request):
    """The reference, and the kernels with or without a GPU."""
    return backends.get(request.param)


@pytest.fixture(scope="session")
def stateful(tmp_path_factory):
    return state.build(tmp_path_factory.mktemp("state") / "stateful")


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
