import pytest

from support.attention_targets import ALL, KERNELS, parameters, target_of


@pytest.fixture(params=parameters(ALL, quick="hopper"))
def target(request):
    """The kernels share their masks and their softmax, so as a rule the emulator takes one."""
    return target_of(request.param)


@pytest.fixture(params=parameters(KERNELS))
def kernel(request):
    return target_of(request.param)
