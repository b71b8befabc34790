import pytest

from support.attention_targets import ALL, KERNELS, parameters, target_of


@pytest.fixture(params=parameters(ALL))
def target(request):
    return target_of(request.param)


@pytest.fixture(params=parameters(KERNELS))
def kernel(request):
    return target_of(request.param)
