import pytest
import torch

import opweld


@pytest.fixture
def fresh_compiler():
    import torch._inductor.config

    opweld.register_with_torch()
    torch.compiler.reset()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On tensors this small, the others only spin.
    # Probing for vector instructions takes longer than all that these tests compile.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_recompile():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


@pytest.fixture
def device(torch_backend):
    return torch_backend.device
