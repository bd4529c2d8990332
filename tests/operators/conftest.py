import pytest


@pytest.fixture(autouse=True)
def _(shared_kernels, plain_programs):
    pass
