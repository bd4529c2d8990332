import pytest
import torch


@pytest.fixture(autouse=True)
def serving(shared_kernels):
    torch.compiler.reset()
    with torch.no_grad():
        yield
