import pytest


@pytest.fixture(autouse=True)
def isolated(fresh_compiler):
    """No test here sees what another has compiled."""
