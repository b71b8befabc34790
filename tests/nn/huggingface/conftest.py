import importlib.util

import pytest

import opweld

if importlib.util.find_spec("transformers") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def registered():
    import torch

    opweld.register_with_transformers()
    torch.compiler.reset()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On tensors this small, the others only spin.
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def device(torch_backend):
    return torch_backend.device
